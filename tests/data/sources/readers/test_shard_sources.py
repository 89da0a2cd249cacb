import gzip
import io
import json
import os
import shutil
import subprocess
import sys
import tarfile
import time
import tracemalloc

import numpy as np
import pyarrow as pa
import pytest
from made_sources import build, labels, listed, noise, parquet_of, picture, tar_of, zip_of

from sst_ray.data import limits
from sst_ray.data.fetching import scratch
from sst_ray.data.fetching.fetch import fetch
from sst_ray.data.images.load import load, typical_side
from sst_ray.data.rows import skipped_rows, split
from sst_ray.data.sources.readers import parquet
from sst_ray.data.sources.source import list_source, own_split
from sst_ray.errors import InputError

SIX = {f"{n}.png": picture(n) for n in range(6)}


def test_names_with_dots_are_separate_images(tmp_path):
    sidecars = {"s.tar/scan 2.0.cls": "a", "s.tar/scan 2.1.cls": "b"}
    source = build(tmp_path, "s.tar/scan 2.0.jpg", "s.tar/scan 2.1.jpg", files=sidecars)
    assert labels(source) == {"s.tar/scan 2.0.jpg": "a", "s.tar/scan 2.1.jpg": "b"}


def test_an_undecodable_image_is_named_and_the_rest_are_read(tmp_path):
    rows = listed(
        build(tmp_path, "n01.tar/n01_1.JPEG", files={"n01.tar/n01_2.JPEG": "<html>", "n01.tar/n01_3.JPEG": ""})
    ).rows
    pixels, causes = load(rows, 8)
    assert (pixels[0] == noise("n01.tar/n01_1.JPEG")).all()
    assert [entry[1:] for entry in skipped_rows(rows, causes)] == [
        ("n01.tar/n01_2.JPEG", "not an image in a known format"),
        ("n01.tar/n01_3.JPEG", "the file is empty"),
    ]
    with pytest.raises(InputError, match=r"mostly unreadable \(2 of 3"):
        typical_side(rows)


@pytest.mark.parametrize(
    ("name", "content", "left"),
    [
        ("cut.tar", tar_of(SIX)[:3700], 3),
        ("cut between members.tar", tar_of(SIX)[:3072], 3),
        ("overwritten.tar", tar_of(SIX)[:2048] + b"x" + tar_of(SIX)[2049:], 2),
        ("empty.tar", b"", 0),
        ("cut.tar.gz", gzip.compress(tar_of(SIX), 0)[:3700], 3),
        ("scrambled.tar.gz", gzip.compress(tar_of(SIX))[:-8] + bytes(8), 0),
        ("cut.zip", zip_of(SIX)[:900], 0),
        ("cut.parquet", parquet_of({"image": list(SIX.values())})[:900], 0),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_damaged_shard_is_never_passed_over(tmp_path, name, content, left):
    source = build(tmp_path / "data", "sound.tar/1.png", files={name: content})
    for _ in range(2):
        listing = list_source(source, str(tmp_path / "index"))
        assert [(entry.key, "damaged" in entry.cause) for entry in listing.skipped] == [(name, True)]
        assert len(listing.rows) == left + 1
        assert not load(listing.rows, 8).causes


def test_joined_tars_repeated_names_and_links(tmp_path):
    links = io.BytesIO()
    with tarfile.open(fileobj=links, mode="w") as archive:
        first = tarfile.TarInfo("0.png")
        first.size = len(SIX["1.png"])
        archive.addfile(first, io.BytesIO(SIX["1.png"]))
        for name, kind in (("hard.png", tarfile.LNKTYPE), ("soft.png", tarfile.SYMTYPE)):
            link = tarfile.TarInfo(name)
            link.type, link.linkname = kind, "0.png"
            archive.addfile(link)
    listing = listed(build(tmp_path, files={"s.tar": tar_of({"0.png": SIX["0.png"]}) + links.getvalue()}))
    assert listing.rows["key"].to_pylist() == ["s.tar/0.png", "s.tar/0#2.png", "s.tar/hard.png"]
    assert (load(listing.rows, 8).pixels == [noise(0), noise(1), noise(1)]).all()
    assert [entry.key for entry in listing.skipped] == ["s.tar/soft.png"]


@pytest.mark.parametrize("pack", [tar_of, zip_of])
def test_no_key_leads_out_of_a_folder(tmp_path, pack):
    names = ["../../a.png", "/etc/b.png", "x/../../c.png", "..\\..\\d.png"]
    source = build(tmp_path, files={"s.zip": pack(dict.fromkeys(names, SIX["0.png"]))})
    assert list(labels(source, None)) == ["s.zip/a.png", "s.zip/etc/b.png", "s.zip/x/c.png", "s.zip/d.png"]


def test_numbered_shards_are_not_classes(tmp_path):
    source = build(tmp_path, "pool-0000.tar/1.png", "pool-0001.tar/1.png")
    assert set(labels(source).values()) == {None}
    assert set(labels(source, class_level=1).values()) == {"pool-0000", "pool-0001"}


def test_webdataset_shards_are_held_to_their_stated_lengths(tmp_path):
    shards = ["w21-train-0000.tar", "w21-train-0001.tar"]
    files = {"_info.json": json.dumps({"splits": {"train": {"filenames": shards, "shard_lengths": [1, 2]}}})}
    for number, shard in enumerate(shards):
        files |= {f"{shard}/k.json": '{"label": 9}', f"{shard}/k.cls": str(number)}
    source = build(tmp_path, f"{shards[0]}/k.jpg", f"{shards[1]}/k.webp", files=files)
    assert list(labels(source).values()) == ["0", "1"]
    assert [entry[1:] for entry in listed(source).skipped] == [
        (shards[1], "the shard has 1 images, and _info.json says 2")
    ]


def test_img2dataset_tables(tmp_path):
    beside = {"00000.parquet": parquet_of({"key": ["000000000", "000000001"], "status": ["success", "failed"]})}
    listing = listed(build(tmp_path / "tars", "00000.tar/000000000.jpg", files=beside))
    assert (listing.rows["label"].to_pylist(), listing.skipped, listing.problems) == ([None], [], [])
    rows = listed(build(tmp_path / "tables", files={"00000.parquet": parquet_of({"jpg": [picture(0), None]})})).rows
    assert load(rows, 8).causes == {1: "the row has no image"}


def test_parquet_columns(tmp_path):
    images = list(SIX.values())[:2]
    columns = {"left": images, "right": images[::-1], "class": ["a", "b"], "category": ["x", "y"]}
    source = build(tmp_path, files={"a.parquet": parquet_of(columns)})
    with pytest.raises(InputError, match=r"left, right.*read\.image_column"):
        listed(source)
    with pytest.raises(InputError, match=r"read\.label_column"):
        listed(source, "labeled", image_column="right")
    rows = listed(source, "labeled", image_column="right", label_column="category").rows
    assert rows["label"].to_pylist() == ["x", "y"]
    assert (load(rows, 8).pixels == [noise(1), noise(0)]).all()


def test_parquet_with_withheld_labels_and_a_split_column(tmp_path):
    columns = {"image": list(SIX.values())[:3], "label": [1, -1, 0], "split": ["train", "train", "test"]}
    source = build(tmp_path, files={"a.parquet": parquet_of(columns, ["cat", "dog"])})
    assert labels(source) == {"a.parquet/0": "dog", "a.parquet/1": None}


def test_a_pass_reads_one_huge_row_group_once_in_bounded_memory(tmp_path, monkeypatch):
    random = np.random.default_rng(0)
    blobs = [random.bytes(8000) for _ in range(4000)]
    content = parquet_of({"image": blobs}, use_dictionary=False, write_batch_size=64, compression="none")
    rows = listed(build(tmp_path, files={"a.parquet": content})).rows
    held, images = [], parquet._images

    def watched(*arguments):
        for image in images(*arguments):
            held.append(pa.total_allocated_bytes())
            yield image

    monkeypatch.setattr(parquet, "_images", watched)
    before = pa.total_allocated_bytes()
    tracemalloc.start()
    for piece in split(rows.take(random.permutation(len(rows))), 256):
        offsets = piece["offset"].to_pylist()
        assert sum(content == blobs[offsets[at]] for at, content in fetch(piece)) == len(piece)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert len(held) == len(blobs)
    assert peak + max(held) - before < len(content) / 2


def test_a_listing_keeps_no_python_object_for_each_image(tmp_path):
    shard = tar_of({f"{n}.png": b"x" for n in range(1000)})
    source = build(tmp_path, files={f"s-{n:04d}.tar": shard for n in range(20)})
    listed(f"{source}/s-0000.tar")
    tracemalloc.start()
    rows = listed(source).rows
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert len(rows) == 20_000
    assert peak / len(rows) < 100 and rows.nbytes / len(rows) < 100


def test_rows_are_all_that_another_machine_needs(tmp_path):
    rows = listed(build(tmp_path, "all.tar.gz/n01.tar/1.png", "all.tar.gz/n02.tar/2.png")).rows
    shutil.rmtree(scratch.home())
    assert (load(rows, 8).pixels == [noise(key) for key in rows["key"].to_pylist()]).all()


def test_old_copies_make_room_for_new_ones(monkeypatch):
    for name in ("_SHARE_OF_DISK", "_TRIM_EVERY_BYTES"):
        monkeypatch.setattr(scratch, name, 0)
    scratch.copy("first", lambda: [b"1"])
    scratch.copy("second", lambda: [b"2"])
    assert scratch.existing("first")  # it may be in use
    monkeypatch.setattr(scratch, "_IN_USE_SECONDS", -1)
    scratch.copy("third", lambda: [b"3"])
    assert scratch.existing("third") and not scratch.existing("first")


def test_a_copy_is_kept_for_about_as_long_as_it_takes_to_make(monkeypatch):
    for name, value in {"_SHARE_OF_DISK": 0, "_TRIM_EVERY_BYTES": 0, "_COPY_BYTES_A_SECOND": 1}.items():
        monkeypatch.setattr(scratch, name, value)
    for name, size in (("large", 7200), ("small", 60)):
        os.utime(scratch.copy(name, lambda size=size: [bytes(size)]), (time.time() - 3600,) * 2)
    scratch.copy("new", lambda: [b"1"])
    assert scratch.existing("large") and not scratch.existing("small")


def test_limits_on_nesting_and_member_size(tmp_path):
    source = build(
        tmp_path,
        "a.zip/b.tar/c.zip/d.tar/1.png",
        "a.zip/b.tar/c.zip/d.tar/e.tar/2.png",
        "3.png",
        files={"f.zip/big.png": bytes(9000)},
    )
    listing = listed(source, max_file_bytes=8000)
    assert listing.rows["key"].to_pylist() == ["a.zip/b.tar/c.zip/d.tar/1.png", "3.png"]
    assert "nested" in listing.skipped[0].cause and "read.max_file_bytes" in listing.skipped[1].cause


@pytest.mark.parametrize("name", ["a.zip/1.png", "a.tar.gz/1.png", "a.zip/b.tar/1.png"])
def test_an_archive_that_expands_too_far_is_refused(tmp_path, monkeypatch, name):
    monkeypatch.setattr(limits, "_EXPANSION_GRANTED_BYTES", 0)
    with pytest.raises(InputError, match="200 times"):
        listed(build(tmp_path, files={name: bytes(8 << 20)}))
    assert sum(path.stat().st_size for path in scratch.home().rglob("*")) < 1 << 20


def test_torchvision_by_name(tmp_path):
    lists = {"dtd/dtd/labels/train1.txt": "woven/1.jpg\ndotted/2.jpg\n", "dtd/dtd/labels/test1.txt": "woven/3.jpg\n"}
    paths = [f"dtd/dtd/images/{name}.jpg" for name in ("woven/1", "dotted/2", "woven/3")]
    source = f"torchvision://DTD?root={build(tmp_path, *paths, files=lists)}"
    assert (
        labels(source) == labels(f"{source}&split=train", "test") == {"DTD/train/0": "woven", "DTD/train/1": "dotted"}
    )
    assert own_split(source, "test") and not own_split(f"{source}&split=train", "test")
    rows = listed(source, "test").rows
    shutil.rmtree(scratch.home())
    assert (load(rows, 8).pixels == [noise(paths[2])]).all()


def test_torchvision_sets_that_are_held_in_memory(tmp_path):
    pixels = np.arange(128, dtype=np.uint8).reshape(2, 8, 8)
    files = {}
    for part, classes in (("train", [3, 7]), ("t10k", [1, 2])):
        files[f"MNIST/raw/{part}-images-idx3-ubyte"] = np.array([0x803, 2, 8, 8], ">i4").tobytes() + pixels.tobytes()
        files[f"MNIST/raw/{part}-labels-idx1-ubyte"] = np.array([0x801, 2], ">i4").tobytes() + bytes(classes)
    source = f"torchvision://MNIST?root={build(tmp_path, files=files)}"
    rows = listed(source, "test").rows
    assert rows["label"].to_pylist() == ["1 - one", "2 - two"]
    assert (load(rows, 8).pixels[..., 0] == pixels).all()
    assert not own_split(source, "val")


@pytest.mark.parametrize(
    ("name", "message"), [("Flours", "no data set"), ("LSUN", "pickles"), ("Flowers102", "root=FOLDER")]
)
def test_torchvision_refusals(tmp_path, name, message):
    with pytest.raises(InputError, match=message):
        listed(f"torchvision://{name}?root={tmp_path}")


def test_reading_imports_neither_torch_nor_ray():
    code = "import sys, sst_ray.api.check, sst_ray.data.streaming.shots; print({'torch', 'ray'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "set()"
