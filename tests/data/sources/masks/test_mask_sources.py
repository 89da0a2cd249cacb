"""Which files of a source are images, which are their masks, and how lists divide them."""

import json
import shutil
import unicodedata

import numpy as np
import pytest
from made_masks import pairs, put, scene

from sst_ray.data.options import DEFAULTS
from sst_ray.data.rows import values
from sst_ray.data.sources.masks.inspection import inspect
from sst_ray.data.sources.masks.pairs import list_pairs, list_photos
from sst_ray.errors import InputError


def listed(source, role=None, task="segment"):
    return list_pairs(str(source), task, None, DEFAULTS, role)


def column(listing, name):
    return dict(zip(values(listing.rows["key"]), values(listing.rows[name]), strict=True))


def photos(source, role=None):
    return values(list_photos(str(source), None, DEFAULTS, role).rows["key"])


LAYOUTS = [
    ("img_dir/PART/{}.png", "ann_dir/PART/{}.png"),
    ("PART/f{}_jpg.rf.ab12.jpg", "PART/f{}_jpg.rf.ab12_mask.png"),
    ("PART/{}.png", "PARTannot/{}.png"),
    ("PART/0001_{}.png", "PART_labels/0001_{}_L.png"),
    ("PART/Rural/images_png/{}.png", "PART/Rural/masks_png/{}.png"),
    ("leftImg8bit/PART/ulm/ulm_{}_19_leftImg8bit.png", "gtFine/PART/ulm/ulm_{}_19_gtFine_labelIds.png"),
    ("PART/images/2{}_PART.tif", "PART/1st_manual/2{}_manual1.gif"),
    ("PART/{}_sat.jpg", "PART/{}_mask.png"),
    ("Task1-2_PART_Input/I_{}.jpg", "Task1_PART_GroundTruth/I_{}_segmentation.png"),
    ("PART/case{}/image.png", "PART/case{}/mask.png"),
    ("PART/img_{}.png", "PART/seg_{}.png"),
    ("PART/{}.jpg", "PART/{}.png"),
    ("PART/{}.png", "PART/{}_m.png"),
    ("PART/{}.jpg", "PART/{}.npy"),
    ("PART/images/{}.jpg", "PART/masks/{}.jpg.png"),
    ("PART/Bilder/Wand {}.jpg", "PART/Flächen/Wand {}.png"),
    ("PART_images/img/{}.jpg", "PART_masks/img/{}.png"),
    ("seg_PART/images/mask_{}.jpg", "seg_PART/masks/mask_{}.png"),
    ("PART/images/A{}.JPG", "PART/masks/a{}.png"),
    ("PART/images/case_{}_0000.png", "PART/labels/case_{}.png"),
]


@pytest.mark.parametrize(("image", "mask"), LAYOUTS)
def test_files_pair_by_their_stems_whatever_the_folders_are_called(tmp_path, image, mask):
    made = {part: pairs(tmp_path, image.replace("PART", part), mask.replace("PART", part)) for part in ("train", "val")}
    for role, part in (("labeled", "train"), ("val", "val")):
        assert column(listed(tmp_path, role), "target_key") == {key: mask for key, (mask, _) in made[part].items()}
    assert photos(tmp_path) == sorted([*made["train"], *made["val"]])
    assert photos(tmp_path, "unlabeled") == [*made["train"]]
    found = inspect(str(tmp_path), DEFAULTS, False)
    assert (found.task, len(found.listing.rows), [*found.classes]) == ("segment", 8, ["0", "1", "2"])


def test_images_and_masks_may_be_in_two_archives(tmp_path):
    pairs(tmp_path / "loose")
    for name in ("images", "masks"):
        shutil.make_archive(tmp_path / "set" / name, "zip", tmp_path / "loose" / name)
    assert column(listed(tmp_path / "set"), "target_key")["images.zip/2.jpg"] == "masks.zip/2.png"
    assert photos(tmp_path / "set") == [f"images.zip/{n}.jpg" for n in range(4)]


def test_a_list_that_pairs_files_comes_before_their_stems(tmp_path):
    pairs(tmp_path)
    put(tmp_path / "pairs.csv", "image,mask\n" + "".join(f"images/{n}.jpg,masks/{3 - n}.png\n" for n in range(4)))
    assert column(listed(tmp_path), "target_key") == {f"images/{n}.jpg": f"masks/{3 - n}.png" for n in range(4)}


@pytest.mark.parametrize(
    "other",
    ["masks_old/{}.png", "SegmentationObject/{}.png", "masks/{}_color.png", "masks/x{}.png", "depth/{}.png"],
)
def test_other_pictures_are_named_and_not_used(tmp_path, other):
    made = pairs(tmp_path)
    for n in range(4):
        put(tmp_path / other.format(n), scene(n)[1])
    listing = listed(tmp_path, "labeled")
    assert column(listing, "target_key") == {key: mask for key, (mask, _) in made.items()}
    assert f"not used: {other.format(0)}" in " ".join(listing.notes)
    assert photos(tmp_path) == [*made]


def test_other_files_of_labels_are_named_also_where_nothing_pairs(tmp_path):
    pairs(tmp_path)
    others = {"labels/0.txt": "0 .1 .2", "coco.json": '{"images": [{}]}', "rle.csv": "a,b\n1,2", "boxes.xml": "<a/>"}
    for name, content in others.items():
        put(tmp_path / name, content)
    assert all(name in " ".join(listed(tmp_path).notes) for name in others)
    shutil.rmtree(tmp_path / "masks")
    with pytest.raises(InputError, match="drawn as PNG masks") as refusal:
        listed(tmp_path)
    assert all(name in str(refusal.value) for name in others)


@pytest.mark.parametrize(
    ("first", "second"),
    [
        ("masks/{}.png", "labels/{}.png"),
        ("images/{}_mask.png", "images/{}_mask_1.png"),
        ("masks/crack/{}.png", "masks/rust/{}.png"),
        ("alice/{}.png", "bob/{}.png"),
    ],
)
def test_two_masks_of_one_image_are_refused_unless_they_mark_the_same_regions(tmp_path, first, second):
    made = pairs(tmp_path, mask=first)
    pairs(tmp_path, mask=second, save=lambda numbers: numbers * 100)
    assert len(listed(tmp_path).rows) == len(made)
    put(tmp_path / second.format(2), scene("other")[1])
    with pytest.raises(InputError, match=r"both labels of images/2.jpg"):
        listed(tmp_path)


def test_a_file_without_a_partner_does_not_take_anothers(tmp_path):
    pairs(tmp_path / "gap", "images/{}_left.jpg", "masks/{}_left.png")
    (tmp_path / "gap/masks/1_left.png").rename(tmp_path / "gap/masks/1_right.png")
    with pytest.raises(InputError, match=r"1_left.jpg .* no file of the same name"):
        listed(tmp_path / "gap", "labeled")
    pairs(tmp_path / "names", "images/a{}.jpg", "masks/b{}.png")
    pairs(tmp_path / "parts", "test/images/{}.jpg", "train/masks/{}.png")
    for name in ("names", "parts"):
        with pytest.raises(InputError, match="under the same names"):
            listed(tmp_path / name)


def test_photos_of_masks_are_not_taken_for_masks(tmp_path):
    keys = [f"{folder}/{n}.png" for folder in ("bare", "mask") for n in range(3)]
    for key in keys:
        put(tmp_path / key, scene(key)[0])
    assert photos(tmp_path) == keys and inspect(str(tmp_path), DEFAULTS, False).task == "classify"


def test_classes_with_masks_beside_them_suit_both_tasks(tmp_path):
    for name in ("benign", "normal"):
        pairs(tmp_path, f"{name}/{name} ({{}}).png", f"{name}/{name} ({{}})_mask.png")
    found = inspect(str(tmp_path), DEFAULTS, False)
    assert found.task == "classify" and "also suits --task segment: 8 images" in found.listing.notes[-1]
    assert len(listed(tmp_path, "labeled").rows) == 8


def test_normals_and_masks_of_one_source_are_kept_apart(tmp_path):
    made = pairs(tmp_path)
    pairs(tmp_path, mask="normal_maps/{}.png", save=lambda numbers: np.full((64, 64, 3), [128, 128, 255], np.uint8))
    assert column(listed(tmp_path, task="normals"), "target_key")["images/1.jpg"] == "normal_maps/1.png"
    assert column(listed(tmp_path), "target_key")["images/1.jpg"] == "masks/1.png"
    assert photos(tmp_path) == [*made]


NAMES = ["wall (1)", "wall 2.5", "site/a1", "a1", "Mauer ä", "7"]
PARTS = ["train", "train", "val", "train", "test", "val"]


def by_part(file, line="{}", end="\n", spell=str):
    rows = list(zip(NAMES, PARTS, strict=True))
    return {
        file.format(spell(part)): "".join(line.format(name) + end for name, own in rows if own == part)
        for part in PARTS
    }


def in_one(file, header, line):
    return {file: header + "".join(line.format(*row) + "\n" for row in zip(NAMES, PARTS, range(6), strict=True))}


LISTS = {
    "VOC": by_part("ImageSets/Segmentation/{}.txt") | {"ImageSets/Main/val.txt": NAMES[0]},
    "CVAT": by_part("ImageSets/Segmentation/{}.txt", spell=lambda part: part.replace("val", "validation").title()),
    "eval": by_part("{}.txt", spell=lambda part: part.replace("val", "eval")),
    "with trainval": by_part("{}.txt") | {"trainval.txt": "\n".join(NAMES[:4])},
    "Windows": {name: text.replace("/", "\\").encode("utf-16") for name, text in by_part("{}.txt", end="\r\n").items()},
    "macOS": {name: unicodedata.normalize("NFD", text) for name, text in by_part("splits/{}_ids.txt").items()},
    "both paths": by_part("{}_list.txt", "/data/set/images/{0}.jpg /data/set/masks/{0}.png"),
    "masks only": by_part("{}.lst", "masks/{}.png"),
    "with a number": by_part("{}.txt", "{} 1"),
    "only those held out": {name: text for name, text in by_part("{}.txt").items() if name != "train.txt"},
    "CSV": {name: f"image\n{text}" for name, text in by_part("{}.csv", "{}.jpg").items()},
    "a column": in_one("metadata.csv", ",split,id\n", "{2},{1},{0}"),
    "a last word": in_one("split.txt", "", "{0} {1}"),
    "a folder for each part": by_part("lists/{}/files.txt"),
    "names run together": by_part("{}list01.txt"),
    "a spreadsheet": in_one("parts.csv", "Survey 2025\nImage;Usage\n", "{0}.JPG;{1}"),
    "JSON lines": in_one("metadata.jsonl", "", '{{"file": "{0}", "split": "{1}"}}'),
    "JSON": {"splits.json": json.dumps({part: text.splitlines() for part, text in by_part("{}").items()})},
}


@pytest.mark.parametrize("kind", LISTS)
def test_lists_divide_the_images(tmp_path, kind):
    pairs(tmp_path, names=NAMES)
    for name, content in LISTS[kind].items():
        put(tmp_path / name, content)
    expected = {f"images/{name}.jpg": part for name, part in zip(NAMES, PARTS, strict=True)}
    assert column(listed(tmp_path), "part") == expected
    assert photos(tmp_path, "unlabeled") == sorted(key for key, part in expected.items() if part == "train")
    assert len(photos(tmp_path)) == len(listed(f"{tmp_path}?split=none", "labeled").rows) == 6


def test_row_numbers_are_not_taken_for_numbered_images(tmp_path):
    pairs(tmp_path)
    put(tmp_path / "split.csv", ",image,split\n0,3,train\n1,0,val\n2,2,train\n3,1,train\n")
    assert values(listed(tmp_path, "val").rows["key"]) == ["images/0.jpg"]


def test_what_lists_leave_out_is_said_and_folds_are_refused(tmp_path):
    pairs(tmp_path)
    for name, text in {"train.txt": "0\n1\ngone", "val.txt": "1\n2", "test.txt": "x\ny"}.items():
        put(tmp_path / name, text)
    listing = listed(tmp_path)
    assert column(listing, "part") == {"images/0.jpg": "train", "images/1.jpg": "val", "images/2.jpg": "val"}
    assert all(said in " ".join(listing.notes) for said in ("images/3.jpg", "such as gone", "test.txt is not used"))
    put(tmp_path / "fold2/val.txt", "0")
    with pytest.raises(InputError, match="more than one way"):
        listed(tmp_path)
