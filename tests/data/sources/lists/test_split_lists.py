"""Lists that divide a source into parts."""

import json

import pytest
from made_sources import build, labels, listed

from sst_ray.data.sources.source import own_split

IMAGES = {f"{('ash', 'elm')[at // 4]}/old leaf {at}.jpg": at for at in range(8)}
PARTS = {key: ("train", "train", "val", "test")[at % 4] for key, at in IMAGES.items()}


def keys_of(*parts):
    return [key for key, part in PARTS.items() if part in parts]


def parts_of(source, **options):
    rows = listed(source, **options).rows.to_pydict()
    assert rows["label"] == [key[:3] for key in rows["key"]]
    return dict(zip(rows["key"], rows["part"], strict=True))


@pytest.mark.parametrize(
    "names",
    [
        *([form.format(part) for part in ("train", "val", "test")] for form in ("{}list01.txt", "trees_{}.txt", "{}")),
        ["splits/Train v2.txt", "splits/Validation v2.txt", "splits/Test v2.txt"],
        ["lists/train/files.csv", "lists/val/files.csv", "lists/test/files.csv"],
        ["train.lst", "eval.lst", "holdout.lst"],
    ],
)
def test_the_names_of_lists_give_their_parts(tmp_path, names):
    lists = {name: "\n".join(keys_of(part)) for name, part in zip(names, ("train", "val", "test"), strict=True)}
    assert parts_of(build(tmp_path, *IMAGES, files=lists)) == PARTS


@pytest.mark.parametrize("line", ["old leaf {1}", "{0}/old leaf {1}", "old leaf {1} 1 2 1", "{0}/old leaf {1}.jpg 7"])
def test_a_list_may_name_images_that_have_spaces(tmp_path, line):
    lists = {
        f"{part}_1.txt": "\n".join(line.format(key[:3], IMAGES[key]) for key in keys_of(part))
        for part in ("train", "val", "test")
    }
    assert parts_of(build(tmp_path, *IMAGES, files=lists)) == PARTS


def test_one_name_with_a_space_among_many_without(tmp_path):
    held = ["a/copy 2", *(f"a/p{at}" for at in range(30))]
    source = build(
        tmp_path, "a/q.jpg", "b/r.jpg", *(f"{name}.jpg" for name in held), files={"val.txt": "\n".join(held)}
    )
    assert labels(source) == {"a/q.jpg": "a", "b/r.jpg": "b"}


def test_a_name_means_the_image_that_is_not_in_a_further_folder(tmp_path):
    source = build(tmp_path, "a/1.jpg", "a/old/1.jpg", "b/2.jpg", files={"eval.txt": "1.jpg"})
    assert labels(source, "val") == {"a/1.jpg": "a"}


def test_trainval_is_for_training_unless_another_list_holds_it_out(tmp_path):
    lists = {"trainval.txt": "\n".join(keys_of("train", "val")), "test.txt": "\n".join(keys_of("test"))}
    assert list(labels(build(tmp_path, *IMAGES, files=lists))) == keys_of("train", "val")
    assert (
        parts_of(build(tmp_path, files={f"{part}.txt": "\n".join(keys_of(part)) for part in ("train", "val")})) == PARTS
    )


def test_images_that_no_list_holds_out_are_for_training(tmp_path):
    source = build(tmp_path, *IMAGES, files={"testing_list.txt": "\n".join(keys_of("test"))})
    assert list(labels(source)) == list(labels(f"{source}?split=other")) == keys_of("train", "val")
    assert own_split(source, "test")


def test_parts_in_json(tmp_path):
    text = json.dumps({"made": {"seed": 1}} | {part: keys_of(part) for part in ("train", "val", "test")})
    assert parts_of(build(tmp_path, *IMAGES, files={"splits.json": text})) == PARTS


@pytest.mark.parametrize(
    ("title", "cells", "held_out"),
    [
        ("Usage", ("Training", "PublicTest"), "test"),
        ("is_valid", ("False", "True"), "val"),
        ("is_training_img", ("1", "0"), "test"),
    ],
)
def test_a_column_divides_by_what_it_holds(tmp_path, title, cells, held_out):
    lines = "".join(f"{key},{cells[part == 'test']}\n" for key, part in PARTS.items())
    source = build(tmp_path, *IMAGES, files={"a.csv": f"file,{title}\n{lines}"})
    assert parts_of(source) == {key: held_out if part == "test" else "train" for key, part in PARTS.items()}


@pytest.mark.parametrize(("title", "cells"), [("is_valid", ("True", "False")), ("seen from", ("train", "car"))])
def test_other_columns_divide_nothing(tmp_path, title, cells):
    lines = "".join(f"{key},{key[:3]},{cells[part == 'test']}\n" for key, part in PARTS.items())
    assert parts_of(build(tmp_path, *IMAGES, files={"a.csv": f"file,label,{title}\n{lines}"})) == dict.fromkeys(IMAGES)


def test_a_split_column_of_numbers_is_named(tmp_path):
    lines = "".join(f"{key},{at % 2}\n" for key, at in IMAGES.items())
    source = build(tmp_path, *IMAGES, files={"a.csv": f"file,split\n{lines}"})
    assert parts_of(source) == dict.fromkeys(IMAGES)
    assert any("column split of a.csv is not used" in note for note in listed(source).notes)


@pytest.mark.parametrize(("name", "pattern"), [("{part}{fold}.txt", "*1.txt"), ("fold{fold}/{part}.txt", "fold1/*")])
def test_folds_are_for_the_user_to_choose_between(tmp_path, name, pattern):
    folds = [{key: "val" if at % 4 == fold else "train" for key, at in IMAGES.items()} for fold in range(3)]
    lists = {
        name.format(part=part, fold=fold): "\n".join(key for key in IMAGES if own[key] == part)
        for fold, own in enumerate(folds)
        for part in ("train", "val")
    }
    source = build(tmp_path, *IMAGES, files=lists)
    assert parts_of(source) == dict.fromkeys(IMAGES)
    assert all(key in listed(source).notes[0] for key in lists)
    assert parts_of(source, labels=pattern) == folds[1]
