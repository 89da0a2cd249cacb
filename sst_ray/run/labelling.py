"""What recipes do with a finished labelling stage."""

import itertools
from collections.abc import Iterator
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from sst_ray.data import large
from sst_ray.data.images.thumbnails import are_thumbnails
from sst_ray.engine.predict import Predict
from sst_ray.errors import InputError
from sst_ray.run.run import Run
from sst_ray.tasks.targets import matrix

SOFT_TOP = 10  # the classes that a soft label names
_MAY_HOLD_COPIES = (
    "An earlier version finished some of these stages, and it missed most resized and re-saved copies of test images. "
    "If your data has such copies, the figures may be too high: name a new --out to train without them."
)


def usable_parts(run: Run[Any, Any], stage: Predict, columns: list[str] | None = None) -> Iterator[pa.Table]:
    """The stage's rows, a piece at a time, without copies of the images that judge the models."""
    for part in stage.parts(columns and [*columns, "signature"]):
        table, copies = run.inputs.unreserved(part)
        run.summary.skip(copies)
        is_old = run.inputs.reserved and are_thumbnails(matrix(part, "signature"))
        if is_old and _MAY_HOLD_COPIES not in run.summary.content["notes"]:
            run.monitor.note(_MAY_HOLD_COPIES)
        if len(table):
            yield table.drop_columns("signature")


def pseudo_labels(run: Run[Any, Any], stage: Predict) -> pa.Table:
    parts = usable_parts(run, stage)
    if (first := next(parts, None)) is None:
        raise InputError(f"Every image of {stage.name} is also among those that judge the models. Give other images.")
    return large.gathered(itertools.chain([first], parts))


def in_order_of(rows: pa.Table, table: pa.Table) -> pa.Table:
    places = pc.index_in(rows["key"], table["key"].combine_chunks())
    if places.null_count:
        key = rows["key"].filter(places.is_null())[0]
        raise InputError(
            f"{key} in {rows['source'][0]} could be read at the start of the run, but not now. Restore it."
        )
    return table.take(places)
