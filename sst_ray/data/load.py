"""Rows to a batch of pixels."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import NamedTuple, TypeVar

import numpy as np
import pyarrow as pa
from PIL import Image

from sst_ray.data import large
from sst_ray.data.decode import Framing, decode, decode_square, measure, to_shape
from sst_ray.data.fetch import fetch
from sst_ray.data.options import ReadOptions, from_decoding
from sst_ray.data.pixels.encoding import Encoding, normals_as_bytes
from sst_ray.data.rows import has_targets, refuse_mostly_unreadable, skipped_rows, targets_of, values
from sst_ray.errors import UnreadableImage

_T = TypeVar("_T")


class Loaded(NamedTuple):
    pixels: np.ndarray  # uint8 (rows, height, width, channels); black where unreadable
    causes: dict[int, str]  # why, for each row that is unreadable


class Canvas(NamedTuple):
    """For pixel tasks. Rows that have targets get them as further channels."""

    height: int
    width: int
    encoding: Encoding


class CentreSquare(NamedTuple):
    side: int


# A number is the side of a square that the whole image is resized to. With None, the model reads each file itself.
Frame = int | CentreSquare | Canvas | None


def shape_in(frame: Frame, rows: pa.Table) -> tuple[int, int, int]:
    if isinstance(frame, Canvas):
        return frame.height, frame.width, 3 + has_targets(rows) * frame.encoding.channels
    side = frame.side if isinstance(frame, CentreSquare) else frame or 1
    return side, side, 3


def load(rows: pa.Table, frame: Frame) -> Loaded:
    loaded = Loaded(np.zeros((len(rows), *shape_in(frame, rows)), np.uint8), {})
    if frame:
        for at, pixels in read_each(rows, partial(_image, frame), loaded.causes):
            loaded.pixels[at, ..., :3] = pixels
    if isinstance(frame, Canvas) and has_targets(rows):
        for at, labels in read_each(targets_of(rows), partial(_target, frame), loaded.causes):
            loaded.pixels[at, ..., 3:] = labels
    return loaded


def _image(frame: int | CentreSquare | Canvas, content: bytes, options: ReadOptions) -> np.ndarray:
    if isinstance(frame, int):
        return decode_square(content, frame, options)
    if isinstance(frame, CentreSquare):
        return decode_square(content, frame.side, options, "centre")
    return to_shape(decode(content, max(frame.height, frame.width), options), frame.height, frame.width)


def _target(frame: Canvas, content: bytes, options: ReadOptions) -> np.ndarray:
    labels = frame.encoding.read(content, options)
    image = Image.fromarray(normals_as_bytes(labels) if labels.ndim == 3 else labels)
    return np.atleast_3d(to_shape(image, frame.height, frame.width, smooth=False))


def read_each(
    rows: pa.Table, read: Callable[[bytes, ReadOptions], _T], causes: dict[int, str]
) -> Iterator[tuple[int, _T]]:
    """Each readable row's number, with what `read` makes of its bytes. The others are entered in `causes`."""
    decodings = values(rows["decoding"])
    for at, content in fetch(rows):
        try:
            if isinstance(content, UnreadableImage):
                raise content
            yield at, read(content, from_decoding(decodings[at]))
        except UnreadableImage as error:
            causes[at] = str(error)


def typical_side(rows: pa.Table, framing: Framing = "whole", sample: int = 32) -> int:
    """The median side of the square that loses no detail. Refuses a source whose sample is mostly unreadable."""
    chosen = large.take(rows, np.unique(np.linspace(0, len(rows) - 1, sample).astype(int)))
    causes: dict[int, str] = {}
    sides = [max(size) if framing == "whole" else min(size) for _, size in read_each(chosen, measure, causes)]
    refuse_mostly_unreadable(len(sides), skipped_rows(chosen, causes))
    return int(np.median(sides))
