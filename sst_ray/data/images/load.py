"""Fetches and decodes rows into one array of pixels."""

import os
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple, TypeVar

import numpy as np
import pyarrow as pa
from PIL import Image

from sst_ray.data import large
from sst_ray.data.fetching.fetch import fetch
from sst_ray.data.images import signature
from sst_ray.data.images.decode import Framing, Picture, as_image, decode_quickly, measure, size_of, to_shape, to_square
from sst_ray.data.images.encoding import Encoding, normals_as_bytes
from sst_ray.data.options import ReadOptions, from_decoding
from sst_ray.data.rows import has_targets, refuse_mostly_unreadable, skipped_rows, targets_of, values
from sst_ray.errors import UnreadableImage
from sst_ray.threads import map_ahead

_T = TypeVar("_T")
_SIGNED_AT_ONCE = 512


@dataclass
class Loaded:
    pixels: np.ndarray  # uint8 (rows, height, width, channels); black where unreadable
    causes: dict[int, str]  # why, for each row that is unreadable
    signatures: np.ndarray | None = None  # if the frame was `Signed`; zeros where unreadable

    def __iter__(self) -> Iterator[Any]:
        """Unpacks as the pixels and the causes."""
        return iter((self.pixels, self.causes))


class Canvas(NamedTuple):
    """For pixel tasks. Rows that have targets get them as further channels."""

    height: int
    width: int
    encoding: Encoding


class CentreSquare(NamedTuple):
    side: int


class Signed(NamedTuple):
    """Also asks for each image's signature, which is taken before the image is fitted to the frame."""

    frame: int | CentreSquare


# A number is the side of a square that the whole image is resized to. With None, the model reads each file itself.
Frame = int | CentreSquare | Canvas | Signed | None


def shape_in(frame: Frame, rows: pa.Table) -> tuple[int, int, int]:
    if isinstance(frame, Signed):
        return shape_in(frame.frame, rows)
    if isinstance(frame, Canvas):
        return frame.height, frame.width, 3 + has_targets(rows) * frame.encoding.channels
    side = frame.side if isinstance(frame, CentreSquare) else frame or 1
    return side, side, 3


def load(rows: pa.Table, frame: Frame) -> Loaded:
    loaded = Loaded(np.zeros((len(rows), *shape_in(frame, rows)), np.uint8), {})
    if isinstance(frame, Signed):
        loaded.signatures = signature.blank(len(rows))
        for at, (pixels, mark) in read_each(rows, partial(_signed_image, frame.frame), loaded.causes):
            loaded.pixels[at], loaded.signatures[at] = pixels, mark
    elif frame:
        for at, pixels in read_each(rows, partial(_image, frame), loaded.causes):
            loaded.pixels[at, ..., :3] = pixels
    if isinstance(frame, Canvas) and has_targets(rows):
        for at, labels in read_each(targets_of(rows), partial(_target, frame), loaded.causes):
            loaded.pixels[at, ..., 3:] = labels
    return loaded


def read_signatures(rows: pa.Table) -> tuple[np.ndarray, dict[int, str]]:
    """Each row's signature, and the cause for each row that is unreadable. Those have zeros."""

    def read(start: int) -> dict[int, str]:
        failed: dict[int, str] = {}
        for at, mark in read_each(large.compact(rows.slice(start, _SIGNED_AT_ONCE)), _signature, failed):
            marks[start + at] = mark
        return {start + at: cause for at, cause in failed.items()}

    marks = signature.blank(len(rows))
    parts = map_ahead(read, range(0, len(rows), _SIGNED_AT_ONCE), min(8, os.cpu_count() or 1))
    return marks, {at: cause for part in parts for at, cause in part.items()}


def _image(frame: int | CentreSquare | Canvas, content: bytes, options: ReadOptions) -> np.ndarray:
    return _fitted(decode_quickly(content, _longer_side(frame), options)[0], frame)


def _signed_image(frame: int | CentreSquare, content: bytes, options: ReadOptions) -> tuple[np.ndarray, np.ndarray]:
    image, size = decode_quickly(content, _longer_side(frame), options)
    is_too_coarse = size_of(image) != size and min(size_of(image)) < signature.LEAST_SIDE
    mark = _signature(content, options) if is_too_coarse else signature.signature(content, image, size)
    return _fitted(image, frame), mark


def _signature(content: bytes, options: ReadOptions) -> np.ndarray:
    return signature.signature(content, *decode_quickly(content, signature.LEAST_SIDE, options))


def _longer_side(frame: int | CentreSquare | Canvas) -> int:
    if isinstance(frame, Canvas):
        return max(frame.height, frame.width)
    return frame if isinstance(frame, int) else frame.side


def _fitted(image: Picture, frame: int | CentreSquare | Canvas) -> np.ndarray:
    if isinstance(frame, Canvas):
        return to_shape(as_image(image), frame.height, frame.width)
    return to_square(image, _longer_side(frame), "whole" if isinstance(frame, int) else "centre")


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
    chosen = large.spaced(rows, sample)
    causes: dict[int, str] = {}
    sides = [max(size) if framing == "whole" else min(size) for _, size in read_each(chosen, measure, causes)]
    refuse_mostly_unreadable(len(sides), skipped_rows(chosen, causes))
    return int(np.median(sides))
