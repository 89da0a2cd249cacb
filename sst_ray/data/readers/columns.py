"""Which columns of a list or a Parquet file hold the images, the labels and the parts."""

import re
from collections.abc import Sequence

from sst_ray.data.names import some
from sst_ray.data.options import ReadOptions

_IMAGE_NAMES = (
    *("filename", "filepath", "imagepath", "imgpath", "path", "file", "image", "img", "imagename", "imagefile"),
    *("fname", "photo", "picture", "jpg", "jpeg", "png", "webp", "imageid", "imgid", "url", "key", "id", "name"),
)
# A name of an earlier rank wins. Two names of one rank are for the user to choose between.
_LABEL_RANKS = (
    ("label", "labels", "finelabel"),
    ("class", "classname", "labelname", "category", "categoryname", "target"),
    ("species", "breed", "diagnosis", "dx"),
    ("cls", "classid", "labelid", "categoryid", "classindex"),
)
_PART_NAMES = ("split", "subset", "set", "partition", "dataset")


def plain(name: str) -> str:
    return re.sub(r"[\W_]", "", name.casefold())


def image_columns(names: Sequence[str], options: ReadOptions) -> list[str]:
    """The columns with a usual name for images, the likeliest first."""
    return _named(names, [options.image_column] if options.image_column else _IMAGE_NAMES)


def label_columns(names: Sequence[str], options: ReadOptions) -> list[str]:
    """The equally likely columns for labels. A chosen column that is absent gives none."""
    ranks = [[options.label_column]] if options.label_column else _LABEL_RANKS
    return next((found for rank in ranks if (found := _named(names, rank))), [])


def part_columns(names: Sequence[str]) -> list[str]:
    return _named(names, _PART_NAMES)


def which_label(where: str, names: Sequence[str], options: ReadOptions) -> str:
    """The question for a table in which not exactly one column is the label."""
    if options.label_column and not label_columns(names, options):
        return f"{where} has no column {options.label_column}, only {some(names, 20)}. Correct read.label_column."
    return f"{where} has the columns {some(names, 20)}. Say which is the label with --set read.label_column=NAME."


def _named(names: Sequence[str], wanted: Sequence[str]) -> list[str]:
    plains = [plain(name) for name in names]
    return [name for usual in map(plain, wanted) for name, own in zip(names, plains, strict=True) if own == usual]
