import shutil

import numpy as np
import pytest
from PIL import Image

import sst_ray
from sst_ray.api import pack
from sst_ray.data.images.load import load
from sst_ray.data.sources.readers import archive
from sst_ray.data.sources.source import list_source

SHADES = {"dark": 30, "=light.1": 220}


@pytest.fixture
def source(tmp_path):
    for part, count in (("train", 20), ("test", 3)):
        for name, shade in SHADES.items():
            (tmp_path / "loose" / part / name).mkdir(parents=True)
            for number in range(count):
                path = tmp_path / "loose" / part / name / f"scan 2.{number}.{('jpg', 'png', 'bmp')[number % 3]}"
                Image.new("RGB", (90, 60) if number % 2 else (20, 30), (shade,) * 3).save(path)
    (tmp_path / "loose/train/dark/broken.jpg").write_bytes(b"no image")
    return tmp_path / "loose"


@pytest.mark.xdist_group("ray")
def test_shards_are_mixed_resized_and_indexed_and_packing_resumes(source, tmp_path, monkeypatch):
    monkeypatch.setattr(pack, "_MOST_IN_A_SHARD", 16)
    out = tmp_path / "packed"
    result = sst_ray.pack(source, out, size=40)
    assert (result["images"], result["shards"], [entry["key"] for entry in result["skipped"]]) == (
        46,
        4,
        ["train/dark/broken.jpg"],
    )
    found = sst_ray.check(out)
    assert found["parts"] == {"train": 40, "test": 6} and found["classes"] == dict.fromkeys(SHADES, 23)
    assert set(found["sizes"]["commonest"]) == {"60x40", "20x30"}

    bare = shutil.copytree(out, tmp_path / "bare", ignore=shutil.ignore_patterns(".*"))
    scanned = list_source(str(bare)).rows
    monkeypatch.setattr(archive, "index", lambda *_: pytest.fail("a packed shard was scanned"))
    rows = list_source(str(out)).rows
    columns = ["key", "label", "offset", "size"]
    assert rows.select(columns).to_pylist() == scanned.select(columns).to_pylist()
    assert set(rows["label"].to_pylist()[6:16]) == set(SHADES)
    np.testing.assert_allclose(
        load(rows, 8).pixels.mean((1, 2, 3)), [SHADES[name] for name in rows["label"].to_pylist()], atol=2
    )

    kept, lost = out / "train/packed-000000.tar", out / "train/packed-000001.tar"
    written, content = kept.stat().st_mtime_ns, lost.read_bytes()
    lost.unlink()
    assert sst_ray.pack(source, out, size=40) == result
    assert (kept.stat().st_mtime_ns, lost.read_bytes()) == (written, content)
    with pytest.raises(sst_ray.InputError, match="another size"):
        sst_ray.pack(source, out, size=32)
