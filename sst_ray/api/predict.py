"""`predict` and `evaluate`: a stored model over a source of any size."""

import os
import time
from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from sst_ray import storage
from sst_ray.data.options import ReadOptions, Role, as_in_training
from sst_ray.data.rows import Listing, Skipped, refuse_mostly_unreadable
from sst_ray.data.source import list_source
from sst_ray.devices import Precision
from sst_ray.errors import InputError
from sst_ray.models.store import find_model, load_description
from sst_ray.recipes.inputs import refuse_unknown_classes, with_labels
from sst_ray.reporting.progress import Display
from sst_ray.reporting.tables import csv_bytes
from sst_ray.runtime.base import Piece
from sst_ray.runtime.start import open_runtime
from sst_ray.stages.predict import Outputs, Predictor, pieces_of, readable
from sst_ray.tasks.metrics import classification_metrics
from sst_ray.tasks.targets import class_numbers

_EXACT_UP_TO = 1000  # images; for more, half precision saves time worth having
Path = str | os.PathLike[str]


def predict(
    model: Path,
    source: Path,
    out: Path,
    workers: int | None = None,
    address: str | None = None,
    data: ReadOptions | None = None,
) -> dict[str, Any]:
    """Writes `key`, `label` and `score` for each image to a .csv or .parquet file, or to one in the folder `out`.

    An unreadable image gets a row with no label. Ray is used only with `workers` or `address`.
    """
    folder, target = find_model(model), storage.absolute(out)
    if not target.lower().endswith((".csv", ".parquet")):
        if os.path.splitext(target)[1] and not storage.names_in(target):
            raise InputError(
                f"--out {target} has an ending that is not .csv or .parquet. Use one of those, or a folder."
            )
        target += "/predictions.csv"
    listing = _list(folder, storage.absolute(source), data, None)
    if target in pc.unique(listing.rows["file"]).cast(pa.string()).to_pylist() or target == storage.absolute(source):
        raise InputError(f"--out {target} is part of the source, and would be replaced. Name another file.")
    table, skipped = _run(folder, listing.rows, workers, address)
    try:
        if target.lower().endswith(".parquet"):
            storage.write_table(target, table)
        else:
            scores = pc.round(table["score"].cast(pa.float64()), 6)
            rows = zip(table["key"].to_pylist(), table["label"].to_pylist(), scores.to_pylist(), strict=True)
            storage.write_bytes(target, csv_bytes([table.column_names, *rows]))
    except OSError as error:
        raise InputError(f"--out {target} cannot be written: {error}. Name another file.") from error
    return {"out": target, "images": len(table) - len(skipped), "skipped": _as_dicts(listing.skipped + skipped)}


def evaluate(
    model: Path, source: Path, workers: int | None = None, address: str | None = None, data: ReadOptions | None = None
) -> dict[str, Any]:
    """The model's accuracy on a labelled source. Classes are matched by name."""
    folder, url = find_model(model), storage.absolute(source)
    classes = load_description(folder).classes
    listing = _list(folder, url, data, "test")
    rows = with_labels(listing.rows, url, "The source", listing.skipped)
    refuse_unknown_classes(rows, classes, "The source")
    table, skipped = _run(folder, rows, workers, address)
    read = np.asarray(table["label"].is_valid())
    table, truth = table.filter(read), class_numbers(rows.filter(read), classes)
    figures = classification_metrics(class_numbers(table, classes), table["score"].to_numpy(), truth)
    return {**figures, "skipped": _as_dicts(listing.skipped + skipped)}


def _list(folder: str, source: str, data: ReadOptions | None, role: Role | None) -> Listing:
    listing = list_source(source, None, as_in_training(load_description(folder).decoding, data), role)
    for note in listing.notes:
        Display().say(note)
    return listing


def _run(folder: str, rows: pa.Table, workers: int | None, address: str | None) -> tuple[pa.Table, list[Skipped]]:
    """Key, label and score in the order of the rows, with nulls for those that are unreadable."""
    parts, skipped = [], []
    for part in _predictions(folder, rows, workers, address):
        table, unreadable = readable(part)
        parts.append(table.select(["key", "label", "score"]))
        skipped += unreadable
    refuse_mostly_unreadable(len(rows) - len(skipped), skipped)
    found = pa.concat_tables(parts)
    ordered = found.take(pc.index_in(rows["key"], found["key"].combine_chunks()))
    return ordered.set_column(0, "key", rows["key"].cast(pa.string())), skipped


def _predictions(folder: str, rows: pa.Table, workers: int | None, address: str | None) -> Iterator[pa.Table]:
    description, display, done, shown = load_description(folder), Display(), 0, time.time()
    pieces = [Piece(0, piece, Outputs()) for piece in pieces_of(rows, description.size)]
    precision: Precision = "auto" if len(rows) > _EXACT_UP_TO else "fp32"
    with open_runtime(not (workers or address), address, workers) as runtime:
        for _, table in runtime.predict(partial(Predictor, folder, precision), description.read_size, pieces):
            done += len(table)
            if time.time() - shown > 1:
                display.show("predict", done / len(rows), done)
            yield table
    display.clear()


def _as_dicts(skipped: list[Skipped]) -> list[dict[str, str]]:
    return [entry._asdict() for entry in skipped]
