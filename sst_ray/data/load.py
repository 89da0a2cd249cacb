"""Rows to a batch of pixels."""

from typing import NamedTuple

import numpy as np
import pyarrow as pa

from sst_ray.data.decode import decode, to_square
from sst_ray.data.fetch import fetch
from sst_ray.errors import InputError, UnreadableImage


class Loaded(NamedTuple):
    pixels: np.ndarray  # uint8 (rows, size, size, 3); black where unreadable
    causes: dict[int, str]  # why, for each row that is unreadable


def load(rows: pa.Table, size: int) -> Loaded:
    pixels = np.zeros((len(rows), size, size, 3), np.uint8)
    causes = {}
    for at, content in fetch(rows):
        try:
            if isinstance(content, UnreadableImage):
                raise content
            pixels[at] = to_square(decode(content, size), size)
        except UnreadableImage as error:
            causes[at] = str(error)
    return Loaded(pixels, causes)


def typical_side(rows: pa.Table, sample: int = 32) -> int:
    """The median short side of a sample. Refuses a source whose sample is mostly unreadable."""
    chosen = rows.take(np.unique(np.linspace(0, len(rows) - 1, sample).astype(int)))
    sides, failures = [], []
    for at, content in fetch(chosen):
        try:
            if isinstance(content, UnreadableImage):
                raise content
            sides.append(min(decode(content).size))
        except UnreadableImage as error:
            failures.append(f"{chosen['key'][at]}: {error}")
    if len(failures) > len(sides):
        raise InputError(
            f"{rows['source'][0]} is mostly unreadable ({len(failures)} of {len(chosen)} images tried), "
            f"for example {failures[0]}. Mend or remove those files."
        )
    return int(np.median(sides))
