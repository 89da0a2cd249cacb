import os

import pytest
from made_sources import build, labels, listed, parquet_of, picture

from sst_ray.data.images.load import load
from sst_ray.data.sources.source import own_split
from sst_ray.errors import InputError


def test_litter_is_neither_a_class_nor_an_image(tmp_path):
    litter = [".ipynb_checkpoints/1.png", "cat/.ipynb_checkpoints/1.png", "__MACOSX/cat/1.png", "cat/._1.png"]
    for root in ("", "all.zip/"):
        source = build(tmp_path / f"in{len(root)}", *(root + path for path in [*litter, "cat/1.png", "dog/2.png"]))
        assert labels(source) == {f"{root}cat/1.png": "cat", f"{root}dog/2.png": "dog"}


def test_a_set_that_lacks_classes_keeps_the_names_of_the_rest(tmp_path):
    assert labels(build(tmp_path, "dog/1.png", "dog/2.png"), "test") == {"dog/1.png": "dog", "dog/2.png": "dog"}


@pytest.mark.parametrize(
    ("train", "val", "test"),
    [
        ("train/{}", "val/{}", "test/{}"),
        ("Training/{}", "Validation/{}", "Testing/{}"),
        ("data/train2017/{}", "data/valid/{}", "data/test_set/{}"),
        ("seg_train/seg_train/{}", "seg_val/seg_val/{}", "seg_test/seg_test/{}"),
        ("{}/train", "{}/val", "{}/test"),
        ("train.zip/train/{}", "val.zip/{}", "test.tar/{}"),
        ("all.tar.gz/set/train/{}", "all.tar.gz/set/val/{}", "all.tar.gz/set/test/{}"),
    ],
)
def test_each_flag_reads_its_own_part(tmp_path, train, val, test):
    train, val, test = ({f"{part.format(k)}/1.png": k for k in ("cat", "dog")} for part in (train, val, test))
    source = build(tmp_path, *train, *val, *test)
    assert labels(source, "labeled") == labels(source, "unlabeled") == train
    assert (labels(source, "val"), labels(source, "test")) == (val, test)
    assert labels(source, None) == labels(f"{source}?split=all") == train | val | test
    assert labels(f"{source}?split=train,val") == train | val
    assert own_split(source, "val") and own_split(source, "test")
    assert not own_split(f"{source}?split=train", "test")
    assert "Only train" in listed(source, "labeled").notes[0]


def test_shards_are_divided_by_their_names(tmp_path):
    shard = parquet_of({"image": [picture(1)], "label": ["cat"]})
    names = ["train-00000-of-00002-9fa1.parquet", "train-00001-of-00002-c0de.parquet", "test-00000-of-00001.parquet"]
    source = build(tmp_path, files={f"data/{name}": shard for name in names})
    assert list(labels(source, "unlabeled")) == [f"data/{name}/0" for name in names[:2]]


def test_test_images_do_not_stand_in_for_missing_validation_images(tmp_path):
    source = build(tmp_path, "train/cat/1.png", "train/dog/1.png", "test/cat/2.png")
    assert not own_split(source, "val")
    with pytest.raises(InputError, match=r"test \(1 images\), train \(2 images\).*\?split="):
        listed(source, "val")
    with pytest.raises(InputError, match="Correct or remove"):
        listed(f"{source}?split=val")


def test_an_unlabelled_test_part_is_not_used_for_scoring(tmp_path):
    source = build(tmp_path, "train/cat/1.png", "train/dog/1.png", "test/unknown/2.png", "unlabeled/monday/3.png")
    assert not own_split(source, "test")
    assert labels(source, "unlabeled") == {"unlabeled/monday/3.png": None}


@pytest.mark.parametrize(
    "classes", [("train", "car"), ("bullet_train", "test_tube", "cat"), ("images", "tables"), ("valid", "invalid")]
)
def test_classes_may_have_names_like_those_of_parts(tmp_path, classes):
    assert labels(build(tmp_path, *(f"{k}/1.png" for k in classes))) == {f"{k}/1.png": k for k in classes}


def test_a_test_folder_among_classes_is_for_the_user_to_explain(tmp_path):
    source = build(tmp_path, "cat/1.png", "dog/1.png", "test/1.png")
    for role in ("labeled", "unlabeled"):
        with pytest.raises(InputError, match="split=none"):
            listed(source, role)
    assert list(labels(f"{source}?split=none").values()) == ["cat", "dog", "test"]
    assert list(labels(f"{source}?split=other").values()) == ["cat", "dog"]


def test_two_levels_of_folders_are_for_the_user_to_choose_between(tmp_path):
    source = build(tmp_path, *(f"{site}/{k}/1.png" for site in ("north", "south") for k in ("cat", "dog")))
    with pytest.raises(InputError, match=r"north, south.*cat, dog.*read\.class_level"):
        listed(source, "labeled")
    assert list(labels(source, class_level=2).values()) == ["cat", "dog"] * 2
    assert set(labels(source, "unlabeled").values()) == {None}


def test_folders_within_a_class_belong_to_it(tmp_path):
    assert list(labels(build(tmp_path, "cat/may/1.png", "cat/2.png", "dog/june/1.png")).values()) == [
        "cat",
        "cat",
        "dog",
    ]


@pytest.mark.parametrize(
    "folders", [("images", "masks"), ("img_dir", "ann_dir"), ("JPEGImages", "SegmentationClassPNG")]
)
def test_images_and_masks_are_not_two_classes(tmp_path, folders):
    source = build(tmp_path, *(f"{folder}/a.png" for folder in folders), files={"train.txt": "a"})
    with pytest.raises(InputError, match="per-pixel"):
        listed(source, "labeled")


def test_classes_may_have_names_like_those_of_images_and_masks(tmp_path):
    images = {f"{name}/1.png": name for name in ("face images", "mask images", "normal images")}
    assert labels(build(tmp_path, *images)) == images


def test_img2dataset_folders_are_not_classes(tmp_path):
    paths = ["00000/000000000.jpg", "00001/000010000.jpg"]
    source = build(tmp_path, *paths, files={"00000/000000000.txt": "a caption", "00000_stats.json": "{}"})
    assert labels(source) == dict.fromkeys(paths)
    tables = {f"0000{n}.parquet": parquet_of({"key": [f"0000{n}0000"], "label": [k]}) for n, k in enumerate("ab")}
    assert list(labels(build(tmp_path, files=tables)).values()) == ["a", "b"]


def test_numbered_class_folders_are_classes(tmp_path):
    assert list(labels(build(tmp_path, "00000/00000_01.ppm", "00001/00000_01.ppm")).values()) == ["00000", "00001"]


def test_tiny_imagenet(tmp_path):
    train = {f"train/{k}/images/{k}_0.JPEG": k for k in ("n01", "n02")}
    val = {"val/images/val_0.JPEG": "n02", "val/images/val_1.JPEG": "n01"}
    texts = {
        "train/n01/n01_boxes.txt": "n01_0.JPEG\t0\t10\t63\t58\n",
        "val/val_annotations.txt": "val_0.JPEG\tn02\t0\t32\t44\t62\nval_1.JPEG\tn01\t52\t55\t57\t59\n",
        "wnids.txt": "n01\nn02\n",
    }
    source = build(tmp_path, *train, *val, "test/images/test_0.JPEG", files=texts)
    assert labels(source) == train
    assert labels(source, "val") == labels(source, "test") == val
    assert own_split(source, "val") and not own_split(source, "test")
    assert list(labels(f"{source}/val", "test").values()) == ["n02", "n01"]
    assert list(labels(f"{source}/train").values()) == ["n01", "n02"]


@pytest.mark.parametrize("root", ["", "cub.tar.gz/CUB_200_2011/"])
def test_cub(tmp_path, root):
    paths = ["001.Auk/a.jpg", "001.Auk/b.jpg", "002.Tern/c.jpg", "002.Tern/d.jpg"]
    texts = {
        f"{root}images.txt": "".join(f"{n} {path}\n" for n, path in enumerate(paths, 1)),
        f"{root}train_test_split.txt": "1 1\n2 0\n3 0\n4 1\n",
    }
    source = build(tmp_path, *(f"{root}images/{path}" for path in paths), files=texts)
    assert labels(source) == {f"{root}images/{paths[0]}": "001.Auk", f"{root}images/{paths[3]}": "002.Tern"}
    assert labels(source, "test") == {f"{root}images/{paths[1]}": "001.Auk", f"{root}images/{paths[2]}": "002.Tern"}
    assert own_split(source, "test")


def test_patterns_and_paths_that_look_like_them(tmp_path):
    build(tmp_path, "s-0.tar/1.png", "s-1.tar/1.png", "s-2.tar/1.png", "odd [1]?split=x/cat/1.png")
    assert (
        list(labels(tmp_path / "s-{0..1}.tar"))
        == list(labels(tmp_path / "s-[01].tar"))
        == ["s-0.tar/1.png", "s-1.tar/1.png"]
    )
    assert labels(tmp_path / "odd [1]?split=x") == {"cat/1.png": "cat"}
    with pytest.raises(InputError, match=r"s-3\.tar does not exist"):
        listed(tmp_path / "s-{0..3}.tar")


def test_links_are_followed_once_and_broken_ones_are_named(tmp_path):
    build(tmp_path, "store/1.png", "set/dog/2.png")
    (tmp_path / "set/cat").symlink_to(tmp_path / "store")
    (tmp_path / "set/dog/loop").symlink_to(tmp_path / "set")
    (tmp_path / "set/dog/gone.png").symlink_to(tmp_path / "nothing")
    rows = listed(tmp_path / "set").rows
    assert rows["key"].to_pylist() == ["cat/1.png", "dog/2.png", "dog/gone.png"]
    assert load(rows, 8).causes == {2: "the file is gone"}


def test_files_that_are_not_read_are_reported(tmp_path):
    source = build(tmp_path, "1.png", "2.png", "3.dcm", os.fsdecode(b"\xe9.png"), files={"labels.xlsx": b""})
    listing = listed(source)
    assert [entry.key for entry in listing.skipped] == ["3.dcm", "?.png"]
    assert ".xlsx (1)" in listing.notes[0] and "CSV" in listing.notes[1]


def test_a_folder_without_images_says_what_it_has(tmp_path):
    with pytest.raises(InputError, match=r"holds no images \(it has 1 files: \.pdf\)"):
        listed(build(tmp_path, files={"a.pdf": ""}))
