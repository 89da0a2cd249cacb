"""Reads every label of a pixel task once, so that a bad one is refused before any training."""

from collections.abc import Callable, Iterator, Sequence
from typing import TypeVar

import numpy as np
import pyarrow as pa

from sst_ray.data.images.decode import measure
from sst_ray.data.images.encoding import Encoding, read_mask
from sst_ray.data.images.load import read_each
from sst_ray.data.options import ReadOptions
from sst_ray.data.rows import targets_of
from sst_ray.data.sources.masks.class_tables import ClassTable
from sst_ray.data.sources.masks.classes import refuse_other_encoding, refuse_other_names
from sst_ray.data.sources.masks.values import MaskValues
from sst_ray.errors import InputError

T = TypeVar("T")
_MASK_REMEDY = "Mend it, or name all classes with `classes` and the values to leave out with --ignore-label."


def read_mask_values(*tables: pa.Table) -> MaskValues:
    masks = MaskValues()
    for rows in tables:
        for at, mask in _each_target(rows, read_mask, "Mend it."):
            masks.add(_target_name(rows, at), mask)
    return masks


def check_eval_labels(
    rows: pa.Table, tables: Sequence[ClassTable], encoding: Encoding, classes: list[str], format_1: bool = False
) -> None:
    """Refuses labels to score a model on that do not mean what its own did. `format_1` was less strict."""
    if encoding.kind != "normals" and not format_1:
        refuse_other_names(tables, encoding, classes)
        if encoding.blurred or 255 in encoding.ignored:
            refuse_other_encoding(read_mask_values(rows), encoding)
    usual_shape(rows, encoding)


def usual_shape(rows: pa.Table, encoding: Encoding) -> tuple[int, int]:
    """The median height and width. Refuses labels that do not fit their image or the encoding."""
    sizes = dict(read_each(rows, measure, {}))
    shapes = []
    for at, labels in _each_target(rows, encoding.read, "Mend it." if encoding.kind == "normals" else _MASK_REMEDY):
        height, width = labels.shape[:2]
        shapes.append((height, width))
        if sizes.get(at, (width, height)) != (width, height):
            raise InputError(
                f"{_target_name(rows, at)} is {width} x {height} pixels, but its image {rows['key'][at]} is "
                f"{sizes[at][0]} x {sizes[at][1]}. Save both at one size."
            )
    height, width = np.median(shapes, 0).round().astype(int).tolist()
    return height, width


def class_counts(rows: pa.Table, encoding: Encoding) -> list[int]:
    """In how many masks each class occurs."""
    found = [np.unique(labels) for _, labels in _each_target(rows, encoding.read, _MASK_REMEDY)]
    return list(np.bincount(np.concatenate(found), minlength=len(encoding.values))[: len(encoding.values)].tolist())


def _each_target(rows: pa.Table, read: Callable[[bytes, ReadOptions], T], remedy: str) -> Iterator[tuple[int, T]]:
    causes: dict[int, str] = {}
    yield from read_each(targets_of(rows), read, causes)
    for at, cause in causes.items():
        raise InputError(f"{_target_name(rows, at)} cannot be used: {cause}. {remedy}")


def _target_name(rows: pa.Table, at: int) -> str:
    return f"{rows['target_key'][at]} in {rows['source'][at]}"
