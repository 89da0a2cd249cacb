"""Image files that are not what a class folder makes them seem: masks, images with no label, and pages."""

import io

import numpy as np
import pytest
from made_masks import pairs, put
from made_sources import build, encoded, labels, listed, noise
from PIL import Image

from sst_ray.api.check import check
from sst_ray.data.images.decode import decode
from sst_ray.data.options import ReadOptions
from sst_ray.errors import InputError

PHOTOS = {f"{name}/{name} ({at}).jpg": name for name in ("ash", "elm") for at in range(3)}


def mask(side):
    return encoded(np.pad(np.full((side, side), 255, np.uint8), (0, 8 - side)))


@pytest.mark.parametrize("name", ["{0}/{1}_mask.png", "{0}/mask_{1}.png", "{0}/masks/{1}.png", "{0}/{1}.png"])
def test_masks_among_class_folders_are_left_out(tmp_path, name):
    masks = {name.format(*key[:-4].split("/")): mask(at + 1) for at, key in enumerate(PHOTOS)}
    source = build(tmp_path, *PHOTOS, files=masks)
    assert labels(source) == PHOTOS
    assert "6 files are masks" in listed(source).notes[0]
    assert len(labels(f"{source}?split=none")) == 12


@pytest.mark.parametrize(
    ("image", "target"),
    [
        ("left/{}_left.png", "gtFine/{}_gtFine_ids.png"),
        ("Bilder/{}.jpg", "Flächen/{}.png"),
        ("images/{}.png", "bob/{}.png"),
    ],
)
def test_a_folder_of_masks_is_not_a_class_whatever_it_is_called(tmp_path, image, target):
    pairs(tmp_path, image, target)
    with pytest.raises(InputError, match="--task segment"):
        listed(tmp_path, "labeled")
    assert len(set(labels(tmp_path, class_level=1).values())) == 2


def test_flat_images_beside_photos_of_the_same_names_are_a_class(tmp_path):
    pairs(tmp_path, "spotted/{}.png", "plain/{}.png")
    assert set(labels(tmp_path).values()) == {"plain", "spotted"}


def test_the_masks_that_a_list_names_are_not_classes(tmp_path):
    made = pairs(tmp_path)
    put(tmp_path / "train.txt", "".join(f"{image} {mask}\n" for image, (mask, _) in made.items()))
    with pytest.raises(InputError, match="--task segment"):
        listed(tmp_path, "labeled")


def test_photos_of_people_in_masks_are_a_class(tmp_path):
    images = {f"{name}/{at}.png": name for name in ("bare", "mask") for at in range(3)}
    assert labels(build(tmp_path, *images)) == images


@pytest.mark.parametrize("folder", ["no_label", "Not Labelled"])
def test_a_folder_of_images_with_no_label_is_no_class(tmp_path, folder):
    source = build(tmp_path, *PHOTOS, f"{folder}/a.jpg")
    assert labels(source) == PHOTOS | {f"{folder}/a.jpg": None}
    assert labels(source, class_level=1)[f"{folder}/a.jpg"] == folder


def test_no_label_is_a_class_beside_with_label(tmp_path):
    assert list(labels(build(tmp_path, "no_label/1.jpg", "with_label/2.jpg")).values()) == ["no_label", "with_label"]


def test_pages_are_bands_if_bands_are_chosen_and_are_reported_if_not(tmp_path):
    bands = np.dstack([noise(0), noise(1)])
    first, *others = (Image.fromarray(band.copy()) for band in np.moveaxis(bands, -1, 0))
    first.save(file := io.BytesIO(), "TIFF", save_all=True, append_images=others)
    chosen = decode(file.getvalue(), options=ReadOptions(bands=(4, 3, 2)))
    np.testing.assert_array_equal(chosen, bands[..., [3, 2, 1]])
    source = build(tmp_path, files={"ash/a.tiff": file.getvalue()})
    assert check(source, bands=(4, 3, 2))["notes"] == []
    for (note,) in (check(source)["notes"], listed(source, "labeled").notes):
        assert "5 of 6 pages are dropped" in note
