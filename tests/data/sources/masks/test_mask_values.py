"""Which values of masks are classes, what they are called, and what is refused as ambiguous."""

import io

import numpy as np
import pytest
import tifffile
from made_masks import pairs, put
from PIL import Image, ImageDraw

from sst_ray.data.images.encoding import IGNORED
from sst_ray.data.images.load import read_each
from sst_ray.data.options import DEFAULTS
from sst_ray.data.rows import targets_of, values
from sst_ray.data.sources.masks.classes import find_classes
from sst_ray.data.sources.masks.pairs import list_pairs
from sst_ray.data.sources.masks.validation import check_eval_labels, read_mask_values
from sst_ray.errors import InputError


def stored_as(levels, dtype=np.uint8):
    return lambda numbers: np.array(levels, dtype)[numbers]


def listed(root):
    return list_pairs(str(root), "segment", None, DEFAULTS, "labeled")


def classes_of(root, **given):
    listing = listed(root)
    return find_classes(read_mask_values(listing.rows), tables=listing.tables, **given)


def read_back(root, made, encoding):
    """The class numbers that are read, and those that were drawn."""
    rows = listed(root).rows
    read = dict(read_each(targets_of(rows), encoding.read, {}))
    return np.stack([read[at] for at in range(len(rows))]), np.stack([made[key][1] for key in values(rows["key"])])


def as_tiff(levels, dtype):
    def save(numbers):
        tifffile.imwrite(file := io.BytesIO(), np.array(levels, dtype)[numbers])
        return file.getvalue()

    return save


@pytest.mark.parametrize(
    ("missing", "dtype"),
    [
        *((value, np.float32) for value in (np.nan, np.inf, -9999, -3.4e38)),
        *((np.nan, np.float64), (-100, np.int64), (-100, np.int32), (-32768, np.int16), (-1, np.int8)),
        *((65535, np.uint16), (2**32 - 1, np.uint32)),
    ],
)
def test_values_that_mark_missing_data_are_ignored(tmp_path, missing, dtype):
    made = pairs(tmp_path, mask="masks/{}.tif", save=as_tiff([0, 1, 2, missing], dtype), classes=4)
    found = classes_of(tmp_path)
    read, drawn = read_back(tmp_path, made, found.encoding)
    np.testing.assert_equal(read, np.where(drawn == 3, IGNORED, drawn))
    assert found.names == ["0", "1", "2"] and "are ignored" in found.notes[-1]
    assert classes_of(tmp_path, ignore=[-100]).names[:3] == ["0", "1", "2"]


def as_palette(numbers):
    image = Image.fromarray(np.uint8([0, 15, 38])[numbers])
    image.putpalette(np.random.default_rng(0).bytes(768))
    return image


@pytest.mark.parametrize("levels", [[0, 38], [0, 38, 75], [0, 10, 20, 30], [7, 8, 26], [0, 1, 100], [0, 500, 7100]])
def test_sparse_values_are_one_class_each(tmp_path, levels):
    made = pairs(tmp_path, save=stored_as(levels, np.uint16), classes=len(levels))
    for names in (None, list("abcd"[: len(levels)])):
        encoding = classes_of(tmp_path, given=names).encoding
        assert list(encoding.values) == levels
        np.testing.assert_equal(*read_back(tmp_path, made, encoding))


def test_a_palette_may_be_sparse_and_a_value_between_is_a_class_if_a_test_mask_has_it(tmp_path):
    pairs(tmp_path / "train", save=as_palette)
    pairs(tmp_path / "test", save=stored_as([0, 15, 20]))
    assert classes_of(tmp_path / "train").encoding.values == (0, 15, 38)
    assert classes_of(
        tmp_path / "train", read_eval=lambda: read_mask_values(listed(tmp_path / "test").rows)
    ).encoding.values == ((0, 15, 20, 38))


def test_255_beside_sparse_values_is_a_class_if_it_is_named(tmp_path):
    pairs(tmp_path, save=stored_as([0, 38, 255]))
    assert classes_of(tmp_path, given=list("abc")).encoding.values == (0, 38, 255)
    assert classes_of(tmp_path, given=list("ab")).encoding.ignored == (255,)


def smoothed(levels, method):
    return lambda numbers: Image.fromarray(stored_as(levels)(numbers)).resize((90, 90), method).resize((64, 64), method)


@pytest.mark.parametrize("levels", [[0, 255], [0, 128, 255], [0, 85, 170, 255], [0, 100, 200], [29, 76, 150]])
@pytest.mark.parametrize("loss", ["jpg", "webp", "bilinear", "bicubic"])
def test_grey_levels_are_found_under_noise_and_soft_edges(tmp_path, levels, loss):
    if loss in ("jpg", "webp"):
        made = pairs(tmp_path, mask=f"masks/{{}}.{loss}", save=stored_as(levels), classes=len(levels), quality=95)
    else:
        made = pairs(tmp_path, save=smoothed(levels, Image.Resampling[loss.upper()]), classes=len(levels))
    encoding = classes_of(tmp_path).encoding
    np.testing.assert_allclose(encoding.values, levels, atol=2)
    read, drawn = read_back(tmp_path, made, encoding)
    assert (read == drawn).mean() > 0.93 and ((read == drawn) | (read == IGNORED)).mean() > 0.98


def lines(levels):
    def save(numbers):
        image, random = Image.new("L", numbers.shape), np.random.default_rng(int(numbers.sum()))
        for level in levels:
            ImageDraw.Draw(image).line(random.integers(0, 64, 4).tolist(), fill=level)
        return image

    return save


def test_thin_lines_are_classes_and_not_noise(tmp_path):
    pairs(tmp_path / "sharp", save=lines(range(20, 240, 20)))
    assert classes_of(tmp_path / "sharp").encoding.values == tuple(range(0, 240, 20))
    pairs(tmp_path / "jpeg", mask="masks/{}.jpg", save=lines([255]))
    assert classes_of(tmp_path / "jpeg").encoding.values == (0, 255)


AMBIGUOUS = {
    "class numbers as JPEG": ("jpg", stored_as([0, 1, 2]), "export it again"),
    "colours as JPEG": ("jpg", stored_as([[0, 0, 0], [128, 0, 0], [0, 128, 0]]), "export it again"),
    "thin greys as JPEG": ("jpg", lines([128, 255]), "export it again"),
    "close greys smoothed": ("png", smoothed([0, 5, 10], Image.Resampling.BILINEAR), "export it again"),
    "fractions": ("tif", stored_as([0, 0.5, 1], np.float32), "whole numbers"),
    "a photo": ("png", lambda numbers: np.random.default_rng(0).integers(0, 256, (64, 64, 3), np.uint8), "values"),
    "signs": ("tif", stored_as([-1, 1, 1], np.int32), "Negative values"),
}


@pytest.mark.parametrize("kind", AMBIGUOUS)
def test_masks_whose_classes_cannot_be_told_are_refused(tmp_path, kind):
    ending, save, cause = AMBIGUOUS[kind]
    pairs(tmp_path, mask=f"masks/{{}}.{ending}", save=save)
    with pytest.raises(InputError, match=rf"masks/\d\.{ending}.*{cause}"):
        classes_of(tmp_path)


@pytest.mark.parametrize(
    ("first", "second"),
    [
        ([0, 1, 1], [0, 255, 255]),
        ([0, 1, 2], [0, 127, 255]),
        ([0, 1, 2], [0, 38, 75]),
        ([0, 1, 2], [[0, 0, 0], [128, 0, 0], [0, 128, 0]]),
    ],
)
@pytest.mark.parametrize("converted", [1, 4])
def test_a_half_converted_set_is_refused(tmp_path, first, second, converted):
    pairs(tmp_path, save=stored_as(first))
    pairs(tmp_path, names=range(4, 4 + converted), save=stored_as(second))
    with pytest.raises(InputError, match=r"two ways: 4 like masks/0.png .* like masks/4.png"):
        classes_of(tmp_path)


def test_one_mask_of_class_numbers_among_jpegs_is_refused(tmp_path):
    pairs(tmp_path, mask="masks/{}.jpg", names=range(8), save=stored_as([0, 255]), classes=2)
    pairs(tmp_path, names=[8], classes=2)
    with pytest.raises(InputError, match=r"two ways: masks/8.png"):
        classes_of(tmp_path)


def test_masks_to_score_on_must_be_saved_and_named_as_the_labelled_ones(tmp_path):
    def judge(name, found):
        listing = listed(tmp_path / name)
        check_eval_labels(listing.rows, listing.tables, found.encoding, found.names)

    for name, levels in {"ones": [0, 1, 1], "white": [0, 255, 255], "train": [0, 1, 2], "test": [0, 1, 2]}.items():
        pairs(tmp_path / name, save=stored_as(levels))
    pairs(tmp_path / "jpeg", mask="masks/{}.jpg", save=stored_as([0, 255, 255]))
    put(tmp_path / "train/classes.txt", "ground\ncrack\nrust")
    put(tmp_path / "test/classes.txt", "ground\nrust\ncrack")
    judge("white", classes_of(tmp_path / "jpeg"))
    for scored, taught in (("white", "ones"), ("ones", "white"), ("ones", "jpeg"), ("test", "train")):
        with pytest.raises(InputError, match=scored):
            judge(scored, classes_of(tmp_path / taught))


COLOURS = [[0, 0, 0], [250, 50, 83], [51, 221, 255]]
TABLES = {
    "labelmap.txt": (
        COLOURS,
        "# label:color_rgb:parts:actions\nground:0,0,0::\nhair crack:250,50,83::\nrust:51,221,255::",
    ),
    "class_dict.csv": (COLOURS, "name,r,g,b\r\nground,0,0,0\r\nhair crack,250,50,83\r\nrust,51,221,255\r\n"),
    "label_colors.txt": (COLOURS, "0 0 0\tground\n250 50 83\thair crack\n51 221 255\trust"),
    "colors.json": (COLOURS, '{"ground": [0, 0, 0], "hair crack": "#FA3253", "rust": [51, 221, 255]}'),
    "_classes.csv": ([0, 1, 2], "\ufeffPixel Value, Class\n0, ground\n2, rust\n1, hair crack\n"),
    "class_names.txt": ([0, 1, 2], "__ignore__\nground\nhair crack\nrust"),
    "id2label.json": ([0, 1, 255], '{"0": "ground", "1": "hair crack", "255": "rust"}'),
    "labels.txt": ([0, 100, 200], "0 ground\n100 hair crack\n200 rust"),
}


@pytest.mark.parametrize("name", TABLES)
def test_a_table_in_the_source_names_the_classes(tmp_path, name):
    levels, text = TABLES[name]
    made = pairs(tmp_path, save=stored_as(levels))
    put(tmp_path / name, text)
    found = classes_of(tmp_path)
    assert found.names == ["ground", "hair crack", "rust"] and name in found.notes[0]
    np.testing.assert_equal(*read_back(tmp_path, made, found.encoding))
    turned = classes_of(tmp_path, given=found.names[::-1])
    assert turned.encoding.values == found.encoding.values[::-1]
    assert f"{name} in {tmp_path} is not used" in " ".join(classes_of(tmp_path, given=list("abc")).notes)


def test_tables_that_disagree_are_refused_and_a_list_of_images_is_no_table(tmp_path):
    pairs(tmp_path, names="abc")
    put(tmp_path / "labels.csv", "a.jpg,x\nb.jpg,y\nc.jpg,z")
    assert classes_of(tmp_path).names == ["0", "1", "2"]
    put(tmp_path / "a/_classes.csv", "0,ground\n1,crack\n2,rust")
    put(tmp_path / "b/_classes.csv", "0,ground\n1,rust")
    with pytest.raises(InputError, match=r"b/_classes.csv .* gives rust the value 1"):
        classes_of(tmp_path)
