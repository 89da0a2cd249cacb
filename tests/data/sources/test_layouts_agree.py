"""The same images give the same labels and pixels, however they are stored."""

import bz2
import csv
import io
import json
import lzma
import pickle
import tarfile
import zipfile

import numpy as np
import pytest
from made_sources import build, encoded, noise, parquet_of, tar_of, zip_of

from sst_ray.data.images.load import load
from sst_ray.data.options import ReadOptions
from sst_ray.data.rows import fingerprint, split
from sst_ray.data.sources.source import list_source
from sst_ray.data.streaming import shots

CLASSES = ["cat", "sea lion", "Bär", "007", "a,b", "猫", "train", "x.y", "long " * 20 + "name"]
STEMS = ["{:05d}", "scan 2.{}", "é[{}]", "IMG_{}"]


def folders(images, root=""):
    return {f"{root}{label}/{name}": content for name, label, content in images}


def flat(images, root=""):
    return {root + name: content for name, _, content in images}


def table(rows, delimiter=","):
    text = io.StringIO()
    csv.writer(text, delimiter=delimiter).writerows(rows)
    return text.getvalue()


def stem(name):
    return name.rpartition(".")[0]


def classes(images):
    return sorted({label for _, label, _ in images})


def webdataset(images, ending, sidecar):
    files = {}
    for number, (name, label, content) in enumerate(images):
        shard = f"shard-{number % 2:04d}.tar"
        files |= {f"{shard}/{name}": content, f"{shard}/{stem(name)}.{ending}": sidecar(label)}
    return files


def hugging_face(images):
    columns = {
        "image": [{"bytes": content, "path": name} for name, _, content in images],
        "label": [classes(images).index(label) for _, label, _ in images],
    }
    return parquet_of(columns, classes(images), row_group_size=5)


LAYOUTS = {
    "class folders": folders,
    "nested class folders": lambda images: folders(images, "set/images/"),
    "tar": lambda images: folders(images, "all.tar/"),
    "GNU tar": lambda images: {"all.tar": tar_of(folders(images), tarfile.GNU_FORMAT)},
    "ustar": lambda images: {"all.tar": tar_of(folders(images), tarfile.USTAR_FORMAT)},
    "tar.gz": lambda images: folders(images, "all.tar.gz/root/"),
    "tar.bz2": lambda images: {"all.tar.bz2": bz2.compress(tar_of(folders(images)))},
    "tar.xz": lambda images: {"all.tar.xz": lzma.compress(tar_of(folders(images)), preset=0)},
    "zip": lambda images: folders(images, "all.zip/"),
    "stored zip": lambda images: {"all.zip": zip_of(folders(images), zipfile.ZIP_STORED)},
    "a tar a class": lambda images: {f"{label}.tar/{name}": content for name, label, content in images},
    "tars in a tar.gz": lambda images: {f"all.tar.gz/w/{label}.tar/{name}": c for name, label, c in images},
    "zips in a zip": lambda images: {f"all.zip/{label}.zip/{name}": c for name, label, c in images},
    "WebDataset cls": lambda images: webdataset(images, "cls", str),
    "WebDataset json": lambda images: webdataset(images, "json", lambda label: json.dumps({"label": label})),
    "Hugging Face Parquet": lambda images: {"data.parquet": hugging_face(images), "_SUCCESS": ""},
    "Parquet in a tar": lambda images: {"all.tar/data.parquet": hugging_face(images)},
    "bare Parquet": lambda images: {
        "data.parquet": parquet_of({"jpg": [c for *_, c in images], "class": [label for _, label, _ in images]})
    },
    "CSV": lambda images: (
        flat(images, "img/") | {"a.csv": table([("id", "label")] + [(stem(n), k) for n, k, _ in images])}
    ),
    "headerless TSV": lambda images: flat(images) | {"a.tsv": table([(n, label) for n, label, _ in images], "\t")},
    "CSV in a zip": lambda images: (
        flat(images, "all.zip/img/")
        | {"all.zip/a.csv": table([("class", "path")] + [(label, f"img/{n}") for n, label, _ in images], ";")}
    ),
    "one-hot CSV": lambda images: (
        flat(images)
        | {
            "a.csv": table(
                [("image", *classes(images))] + [(n, *(float(k == c) for c in classes(images))) for n, k, _ in images]
            )
        }
    ),
    "JSON Lines": lambda images: (
        flat(images)
        | {"metadata.jsonl": "\n".join(json.dumps({"file_name": n, "label": label}) for n, label, _ in images)}
    ),
}


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("layout", LAYOUTS)
def test_any_layout_gives_the_same_labels_and_pixels(tmp_path, layout, seed):
    random = np.random.default_rng(seed)
    names = random.choice(CLASSES, random.integers(2, 5), replace=False).tolist()
    truth = [(names[n % len(names)], noise((seed, n))) for n in range(random.integers(8, 16))]
    images = [(STEMS[seed].format(n) + ".png", label, encoded(pixels)) for n, (label, pixels) in enumerate(truth)]
    source = build(tmp_path / "data", files=LAYOUTS[layout](images))

    first, cached = (list_source(source, str(tmp_path / "index"), role="labeled") for _ in range(2))
    assert first.skipped == cached.skipped == []
    assert first.rows.to_pylist() == cached.rows.to_pylist()
    assert len(set(first.rows["key"].to_pylist())) == len(truth)

    found = []
    for piece in split(cached.rows.take(random.permutation(len(truth))), 3):
        pixels, causes = load(pickle.loads(pickle.dumps(piece)), 8)
        assert not causes
        found += zip(piece["label"].to_pylist(), (image.tobytes() for image in pixels), strict=True)
    assert sorted(found) == sorted((label, pixels.tobytes()) for label, pixels in truth)


def test_the_fingerprint_follows_decoding_and_not_the_folder(tmp_path):
    source = build(tmp_path / "here", "cat/1.png", "dog/2.png")
    before = fingerprint(list_source(source).rows)
    moved = str((tmp_path / "here").rename(tmp_path / "there"))
    assert fingerprint(list_source(moved).rows) == before
    assert fingerprint(list_source(moved, options=ReadOptions(bands=(3, 2, 1))).rows) != before


def test_shots_depend_on_the_seed_alone(tmp_path):
    paths = [f"{label}/{n}.png" for label, count in (("cat", 20), ("dog", 20), ("rare", 2)) for n in range(count)]
    rows, elsewhere = (list_source(build(tmp_path / name, *paths)).rows for name in "ab")

    def keys(rows, count, seed):
        return set(shots.draw(rows, count, seed)[0]["key"].to_pylist())

    chosen, others = shots.draw(rows, 3, seed=0)
    assert chosen["label"].to_pylist() == ["cat"] * 3 + ["dog"] * 3 + ["rare"] * 2
    assert sorted(chosen["key"].to_pylist() + others["key"].to_pylist()) == sorted(paths)
    assert keys(elsewhere.take(np.arange(len(rows))[::-1]), 3, 0) == keys(rows, 3, 0) != keys(rows, 3, 1)
    assert keys(rows, 3, 0) < keys(rows, 5, 0)
