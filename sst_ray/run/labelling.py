"""What recipes do with a finished labelling stage."""

import itertools
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from sst_ray import storage
from sst_ray.data import large
from sst_ray.data.images.thumbnails import are_thumbnails
from sst_ray.data.rows import Skipped, fingerprint, skipped_rows
from sst_ray.engine.embed import Embed, EmbeddedPiece
from sst_ray.engine.predict import Predict
from sst_ray.errors import InputError
from sst_ray.run.reserved import Reserved, copies
from sst_ray.run.run import Run
from sst_ray.tasks.targets import matrix

SOFT_TOP = 10  # the classes that a soft label names
_PIECES_A_TASK = 32
_MAY_HOLD_COPIES = (
    "An earlier version finished some of these stages, and it missed most resized and re-saved copies of test images. "
    "If your data has such copies, the figures may be too high: name a new --out to train without them."
)


def usable_parts(run: Run[Any, Any], stage: Predict, columns: list[str] | None = None) -> Iterator[pa.Table]:
    """The stage's rows, a piece at a time, without copies of the images that judge the models."""
    for part in stage.parts(columns and [*columns, "signature"]):
        table, copied = run.inputs.unreserved(part)
        run.summary.skip(copied)
        is_old = run.inputs.reserved and are_thumbnails(matrix(part, "signature"))
        if is_old and _MAY_HOLD_COPIES not in run.summary.content["notes"]:
            run.monitor.note(_MAY_HOLD_COPIES)
        if len(table):
            yield table.drop_columns("signature")


def usable_pieces(run: Run[Any, Any], stage: Embed) -> list[EmbeddedPiece]:
    """The same for embeddings, which stay where they are. The copies are found once, by the cluster."""
    pieces, inputs = stage.pieces(), run.inputs
    if not inputs.reserved:
        return pieces
    judges = storage.digest([rows and fingerprint(rows) for rows in (inputs.val, inputs.test)])
    if (found := storage.read_json(url := f"{stage.folder}/copies-{judges}.json")) is None:
        tasks = (pieces[start : start + _PIECES_A_TASK] for start in range(0, len(pieces), _PIECES_A_TASK))
        results = run.stages.runtime.map([partial(_copies_in, own, inputs.reserved) for own in tasks])
        storage.write_json(url, found := list(itertools.chain.from_iterable(results)))
    run.summary.skip(entry for _, skipped in found for entry in skipped)
    return [replace(piece, left_out=tuple(places)) for piece, (places, _) in zip(pieces, found, strict=True)]


def _copies_in(pieces: list[EmbeddedPiece], reserved: dict[str, Reserved]) -> list[tuple[list[int], list[Skipped]]]:
    tables = (piece.read(["source", "key", "signature"]) for piece in pieces)
    found = ((table, copies(matrix(table, "signature"), reserved)) for table in tables)
    return [(list(causes), skipped_rows(table, causes)) for table, causes in found]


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
