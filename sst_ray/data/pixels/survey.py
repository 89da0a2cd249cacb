"""Reads every label of a pixel task once, so that a bad one is refused before any training."""

from collections.abc import Callable
from typing import TypeVar

import numpy as np
import pyarrow as pa

from sst_ray.data.decode import measure
from sst_ray.data.load import read_each
from sst_ray.data.options import ReadOptions
from sst_ray.data.pixels.classes import Census
from sst_ray.data.pixels.encoding import Encoding, read_mask
from sst_ray.data.rows import targets_of
from sst_ray.errors import InputError

T = TypeVar("T")
_MASK_REMEDY = "Mend it, or name all classes with `classes` and the values to leave out with --ignore-label."


def mask_encoding(rows: pa.Table, ignore: list[int | str] | None, class_count: int | None) -> Encoding:
    census = Census()
    _each_target(rows, read_mask, lambda at, mask: census.add(_target_name(rows, at), mask), "Mend it.")
    return census.encoding(ignore, class_count)


def usual_shape(rows: pa.Table, encoding: Encoding) -> tuple[int, int]:
    """The median height and width. Refuses labels that do not fit their image or the encoding."""
    sizes = dict(read_each(rows, measure, {}))
    shapes = []

    def compare(at: int, labels: np.ndarray) -> None:
        height, width = labels.shape[:2]
        shapes.append((height, width))
        if sizes.get(at, (width, height)) != (width, height):
            raise InputError(
                f"{_target_name(rows, at)} is {width} x {height} pixels, but its image {rows['key'][at]} is "
                f"{sizes[at][0]} x {sizes[at][1]}. Save both at one size."
            )

    _each_target(rows, encoding.read, compare, "Mend it." if encoding.kind == "normals" else _MASK_REMEDY)
    height, width = np.median(shapes, 0).round().astype(int).tolist()
    return height, width


def _each_target(
    rows: pa.Table, read: Callable[[bytes, ReadOptions], T], use: Callable[[int, T], None], remedy: str
) -> None:
    causes: dict[int, str] = {}
    for at, content in read_each(targets_of(rows), read, causes):
        use(at, content)
    for at, cause in causes.items():
        raise InputError(f"{_target_name(rows, at)} cannot be used: {cause}. {remedy}")


def _target_name(rows: pa.Table, at: int) -> str:
    return f"{rows['target_key'][at]} in {rows['source'][at]}"
