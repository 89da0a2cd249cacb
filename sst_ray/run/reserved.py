"""Keeps the images that judge models apart from those that train them, and test images from those that choose."""

from collections.abc import Callable
from functools import cached_property
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from sst_ray.data.images.copy_detection import CopyDetector
from sst_ray.data.images.load import CentreSquare, load
from sst_ray.data.images.thumbnails import ThumbnailMatcher, are_thumbnails, thumbnails
from sst_ray.data.rows import Skipped, skipped_rows, split, without


class SignedRows(NamedTuple):
    rows: pa.Table
    signatures: np.ndarray

    def without(self, causes: dict[int, str]) -> "SignedRows":
        return SignedRows(without(self.rows, causes), np.delete(self.signatures, list(causes), 0))


class Reserved:
    """Images that must stay out of training. Stages of format 1 hold thumbnails where later ones hold signatures."""

    def __init__(self, signatures: np.ndarray, in_format_1: Callable[[], np.ndarray] | None = None) -> None:
        self._signatures, self._in_format_1 = signatures, in_format_1

    def among(self, marks: np.ndarray) -> np.ndarray:
        return (self._by_thumbnail if are_thumbnails(marks) else self._by_signature).among(marks)

    @cached_property
    def _by_signature(self) -> CopyDetector:
        return CopyDetector(self._signatures)

    @cached_property
    def _by_thumbnail(self) -> ThumbnailMatcher:
        assert self._in_format_1
        return ThumbnailMatcher(self._in_format_1())


def copies(marks: np.ndarray, reserved: dict[str, Reserved]) -> dict[int, str]:
    return {
        int(at): f"a copy of an image in {flag}"
        for flag, images in reserved.items()
        for at in np.flatnonzero(images.among(marks))
    }


def independent(
    eval_sets: dict[str, SignedRows], prefix: str, skipped: list[Skipped], notes: list[str], val_is_named: bool = True
) -> dict[str, SignedRows]:
    """The `val` and `test` images, with none in both. Where they are much the same, only one set is left."""
    if not {"val", "test"} <= eval_sets.keys():
        return eval_sets
    val, test, val_flag, test_flag = eval_sets["val"], eval_sets["test"], f"{prefix}val", f"{prefix}test"
    shared = copies(val.signatures, {test_flag: Reserved(test.signatures)})
    if not shared:
        return eval_sets
    if len(shared) <= len(val.rows) / 2:
        skipped += skipped_rows(val.rows, shared)
        notes.append(
            f"{len(shared):,} of the {len(val.rows):,} images of {val_flag} are also in {test_flag}. "
            f"They are left out of {val_flag}, so that no test image helps to choose the model."
        )
        return {"val": val.without(shared), "test": test}
    if not val_is_named:  # the test set is the source's own val part, which must then choose nothing
        return {"test": test}
    shared = copies(test.signatures, {val_flag: Reserved(val.signatures)})
    facts = f"{len(shared):,} of the {len(test.rows):,} images of {test_flag} are also in {val_flag}"
    if len(shared) <= len(test.rows) / 2:
        skipped += skipped_rows(test.rows, shared)
        notes.append(f"{facts}. They help to choose the model, so they are left out of the test.")
        return {"val": val, "test": test.without(shared)}
    notes.append(
        f"{facts}, which chooses the model. So the figures are those of {val_flag}: they are no independent test, "
        f"and may be too high. For one, leave out {val_flag} or give it other images."
    )
    return {"val": val}


def format_1_thumbnails(rows: pa.Table, side: int = 64) -> np.ndarray:
    return np.concatenate([thumbnails(load(piece, CentreSquare(side)).pixels) for piece in split(rows, 256)])
