"""With parts of a few rows, small tables take the paths that fourteen million rows do."""

import numpy as np
import pyarrow as pa
import pytest
import xxhash
from made_sources import picture, tar_of

from sst_ray.data import large
from sst_ray.data.options import DEFAULTS
from sst_ray.data.rows import fingerprint, make_rows
from sst_ray.data.sources import contents
from sst_ray.data.sources.source import list_source
from sst_ray.data.streaming.slices import shuffled
from sst_ray.data.streaming.stream import open_stream


@pytest.fixture(params=[3, 16])
def short_parts(request, monkeypatch):
    return lambda: monkeypatch.setattr(large, "PART_ROWS", request.param)


@pytest.mark.parametrize("count", [1, 16, 47, 48])
def test_taking_keeping_shuffling_and_storing_agree_with_arrow(tmp_path, short_parts, count):
    random = np.random.default_rng(count)
    files = [f"{number}.tar" for number in random.integers(9, size=count)]
    rows = make_rows([f"é{number}" for number in range(count)], file=files, size=random.integers(99, size=count))
    numbers, wanted, mark = random.integers(count, size=70), random.random(count) < 0.6, fingerprint(rows)
    short_parts()
    long = large.gathered(large.parts(rows, 5))
    assert fingerprint(long) == mark
    assert large.take(long, numbers).to_pylist() == rows.take(numbers).to_pylist()
    assert large.keep(long, wanted).to_pylist() == rows.filter(pa.array(wanted)).to_pylist()
    by_hash = sorted(rows.to_pylist(), key=lambda row: xxhash.xxh3_64_intdigest(row["key"].encode(), 7))
    assert shuffled(long, 7).to_pylist() == by_hash
    large.write(str(tmp_path / "rows.parquet"), long)
    assert large.read(str(tmp_path / "rows.parquet")).to_pylist() == rows.to_pylist()


def write_shard(path, count=5):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(tar_of({f"{number}.png": picture(number) for number in range(count)}))


def test_a_long_source_is_listed_as_a_short_one_is(tmp_path, short_parts):
    for name in ("train/cat", "train/dog", "train/eel", "train/fox", "val/cat", "val/dog"):
        write_shard(tmp_path / f"{name}.tar")
    expected = list_source(str(tmp_path), role="labeled").rows.to_pylist()
    short_parts()
    assert list_source(str(tmp_path), role="labeled").rows.to_pylist() == expected
    assert len(expected) == 20 and {row["label"] for row in expected} == {"cat", "dog", "eel", "fox"}


def test_a_long_stream_keeps_its_segments_as_shards_come_and_go(tmp_path, short_parts):
    short_parts()

    def segments():
        found, _ = open_stream(str(tmp_path / "shards"), str(tmp_path / "run"), DEFAULTS, 0, list_source)
        for segment in found:
            segment.freeze()
        return [(segment.fingerprint, len(segment.rows), segment.deleted) for segment in found]

    for number in range(8):
        write_shard(tmp_path / f"shards/part-{number:04}.tar")
    ((mark, *_),) = first = segments()
    assert segments() == first == [(mark, 40, 0)]
    write_shard(tmp_path / "shards/part-0008.tar", 19)
    (tmp_path / "shards/part-0002.tar").unlink()
    second = segments()
    assert second == segments() == [(mark, 40, 5), (second[1][0], 19, 0)]


def test_a_new_shard_among_many_changes_few_indexes(tmp_path):
    for number in range(600):
        write_shard(tmp_path / f"shards/{2 * number:04}.tar", 1)
    listed = lambda: len(list_source(str(tmp_path / "shards"), str(tmp_path / "index")).rows)  # noqa: E731
    assert listed() == 600
    before = set((tmp_path / "index").glob("*.json"))
    write_shard(tmp_path / "shards/0601.tar", 1)
    assert listed() == 601
    assert 2 < len(before) < 600 / contents._GROUP_SHARDS * 4
    assert 1 <= len(set((tmp_path / "index").glob("*.json")) - before) <= 2
