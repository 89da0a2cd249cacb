"""Which columns of a list or a Parquet file hold the images, the labels and the parts."""

import re
from collections.abc import Sequence

from sst_ray.data.options import DEFAULTS, ReadOptions
from sst_ray.data.sources.names import some
from sst_ray.data.sources.parts import words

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
    ("choice",),  # Label Studio's default
)
_PART_NAMES = ("split", "subset", "set", "partition", "dataset")
UNNAMED = "(unnamed)"
_ROW_NUMBER = re.compile(r"unnamed\d*|index|idx|level0|indexlevel0|(row|line|serial|sr|sl)(id|no|nr|num|number)?")
_IMAGE_NUMBER = re.compile(r"(image|img|file|photo|foto|picture|pic)(id|no|nr|num|number|name|path|index|idx)?")
# Words in the names of columns that describe an image or the work on it. They are neither its name nor its class.
_MEASUREMENTS = {
    *("width", "height", "size", "bytes", "date", "time", "timestamp", "year", "created", "updated", "score"),
    *("confidence", "probability", "fold", "kfold", "annotator", "annotation", "labeler", "labeller", "rater"),
    *("reviewer", "worker", "user", "author", "by", "age"),
}
_ORIGINS = {"id", "patient", "subject", "session", "batch", "camera", "source", "license", "url"}
_GUESSES = {"guess", "prediction", "predictions", "predicted", "pred"}


def normalized(name: str) -> str:
    return re.sub(r"[\W_]", "", name.casefold())


def image_columns(names: Sequence[str], options: ReadOptions) -> list[str]:
    """The columns with a usual name for images, the likeliest first."""
    return _named(names, [options.image_column] if options.image_column else _IMAGE_NAMES)


def label_columns(names: Sequence[str], options: ReadOptions) -> list[str]:
    """The equally likely columns for labels. A chosen column that is absent gives none."""
    ranks = [[options.label_column]] if options.label_column else _LABEL_RANKS
    return next((found for rank in ranks if (found := _named(names, rank))), [])


def image_rank(name: str) -> int | None:
    """0 for the likeliest name of a column of images, and None for one that is not usual."""
    if normalized(name) in _IMAGE_NAMES:
        return _IMAGE_NAMES.index(normalized(name))
    return _IMAGE_NAMES.index("imageid") if is_image_id(name) else None


def is_image_id(name: str) -> bool:
    """True for `img_no`, and not for a bare `id`."""
    return _IMAGE_NUMBER.fullmatch(normalized(name)) is not None


def is_label(name: str) -> bool:
    return bool(label_columns([name], DEFAULTS))


def is_row_number(name: str) -> bool:
    return name == "#" or _ROW_NUMBER.fullmatch(normalized(name)) is not None


def is_measurement(name: str) -> bool:
    return not _MEASUREMENTS.isdisjoint(words(name))


def is_bookkeeping(name: str) -> bool:
    """Whether a column is never guessed to be the label. `annotation` may be one, unlike `annotation_id`."""
    return (is_measurement(name) and normalized(name) != "annotation") or not (_ORIGINS | _GUESSES).isdisjoint(
        words(name)
    )


def part_columns(names: Sequence[str]) -> list[str]:
    return _named(names, _PART_NAMES)


def which_label(where: str, names: Sequence[str], options: ReadOptions) -> str:
    """The question for a table in which not exactly one column is the label."""
    if options.label_column and not label_columns(names, options):
        return f"{where} has no column {options.label_column}, only {some(names, 20)}. Correct read.label_column."
    return f"{where} has the columns {some(names, 20)}. Say which is the label with --set read.label_column=NAME."


def _named(names: Sequence[str], wanted: Sequence[str]) -> list[str]:
    forms = [normalized(name) for name in names]
    return [name for usual in map(normalized, wanted) for name, own in zip(names, forms, strict=True) if own == usual]
