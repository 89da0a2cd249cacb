"""Rows to a batch of pixels."""

from collections.abc import Callable, Iterator
from typing import NamedTuple, TypeVar

import numpy as np
import pyarrow as pa

from sst_ray.data.decode import decode_square, measure
from sst_ray.data.fetch import fetch
from sst_ray.data.options import ReadOptions, from_decoding
from sst_ray.data.rows import refuse_mostly_unreadable, skipped_rows, values
from sst_ray.errors import UnreadableImage

_T = TypeVar("_T")


class Loaded(NamedTuple):
    pixels: np.ndarray  # uint8 (rows, size, size, 3); black where unreadable
    causes: dict[int, str]  # why, for each row that is unreadable


def load(rows: pa.Table, size: int) -> Loaded:
    loaded = Loaded(np.zeros((len(rows), size, size, 3), np.uint8), {})
    for at, pixels in read_each(rows, lambda content, options: decode_square(content, size, options), loaded.causes):
        loaded.pixels[at] = pixels
    return loaded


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


def typical_side(rows: pa.Table, sample: int = 32) -> int:
    """The median short side of a sample. Refuses a source whose sample is mostly unreadable."""
    chosen = rows.take(np.unique(np.linspace(0, len(rows) - 1, sample).astype(int)))
    causes: dict[int, str] = {}
    sides = [min(size) for _, size in read_each(chosen, measure, causes)]
    refuse_mostly_unreadable(len(sides), skipped_rows(chosen, causes))
    return int(np.median(sides))
