"""`predict` and `evaluate`: a stored model over a source of any size."""

import os
from functools import partial
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from sst_ray import storage
from sst_ray.api.applying import apply_model, as_dicts, noted
from sst_ray.api.own_files import REMEDY, check_replaceable, write_own
from sst_ray.config.run import Backend
from sst_ray.data.options import ReadOptions, as_in_training
from sst_ray.data.sources.class_names import unify_classes
from sst_ray.data.sources.files import find_files
from sst_ray.data.sources.masks.pairs import list_pairs, list_photos
from sst_ray.data.sources.masks.validation import check_eval_labels
from sst_ray.data.sources.source import list_source
from sst_ray.devices import Precision, check_precision
from sst_ray.engine.maps import file_name, is_unchanged_prediction
from sst_ray.engine.predictor import Outputs
from sst_ray.errors import InputError
from sst_ray.models.description import Description
from sst_ray.models.store import find_model, load_description
from sst_ray.reporting.tables import csv_bytes
from sst_ray.run.inputs import refuse_unknown_classes, with_labels
from sst_ray.tasks.task import Task
from sst_ray.threads import map_ahead

_TABLES = (".csv", ".parquet")
_READERS = 16
Path = str | os.PathLike[str]


def predict(
    model: Path,
    source: Path,
    out: Path,
    workers: int | None = None,
    address: str | None = None,
    read: ReadOptions | None = None,
    tile: bool = False,
    precision: Precision | None = None,
    overwrite: bool = False,
    backend: Backend = "auto",
) -> dict[str, Any]:
    """Writes `key`, `label`, `score` and `unknown` for each image to a .csv or .parquet file, or one in the folder.

    An unreadable image gets a row with no label. A pixel task writes one PNG for each image to the folder `out`.
    Without `overwrite`, only predictions that nobody has changed since they were written are replaced.
    Ray is used with `workers` or `address`, and inside a Ray job.
    """
    check_precision(precision or "auto")
    folder, url, target = find_model(model), storage.absolute(source), storage.absolute(out)
    description = _with_a_head(folder, tile)
    apply = partial(
        apply_model, folder, workers=workers, address=address, int8=True, precision=precision, backend=backend
    )
    options = as_in_training(description.decoding, read)
    with storage.writing(target):
        if not description.is_dense:
            target = _table_file(target)
            _refuse_to_replace_input({url}, [target])
            check_replaceable(target, overwrite)
            listing = noted(list_source(url, None, options))
            _refuse_to_replace_input(_files_of(listing.rows), [target])
            table, skipped = apply(listing.rows, Outputs(unknown=True), ["label", "score", "unknown"])
            write_own(target, _table_bytes(table, target), overwrite)
        else:
            listing = noted(list_photos(url, None, options, None))
            _check_map_folder(listing.rows, url, target, overwrite)
            table, skipped = apply(listing.rows, Outputs(top=0, maps=target, tile=tile), [])
    return {"out": target, "images": len(table) - len(skipped), "skipped": as_dicts(listing.skipped + skipped)}


def _with_a_head(folder: str, tile: bool) -> Description:
    description = load_description(folder)
    Task.of(description)  # one that this version lacks is refused before any image is read
    if tile and not description.is_dense:
        raise InputError(f"--tile is for pixel tasks, and {folder} is a classifier. Leave it out.")
    if not description.is_dense and not description.classes:
        raise InputError(
            f"{folder} is a backbone with no classes. Give it some with `sst-ray train --init`, or score it with "
            "`sst-ray eval --probe-train SRC`."
        )
    return description


def _table_file(target: str) -> str:
    if target.lower().endswith(_TABLES):
        return target
    if os.path.splitext(target)[1] and not storage.names_in(target):
        raise InputError(f"--out {target} has an ending that is not .csv or .parquet. Use one of those, or a folder.")
    return f"{target}/predictions.csv"


def _table_bytes(table: pa.Table, target: str) -> bytes:
    if target.lower().endswith(".parquet"):
        pq.write_table(table, parquet := pa.BufferOutputStream())
        return bytes(parquet.getvalue())
    scores = pc.round(table["score"].cast(pa.float64()), 6)
    columns = table["key"], table["label"], scores, table["unknown"].cast(pa.string())
    lines = zip(*(column.to_pylist() for column in columns), strict=True)
    return csv_bytes([table.column_names, *lines])


def _files_of(rows: pa.Table) -> set[str]:
    return set(pc.unique(rows["file"]).cast(pa.string()).to_pylist())


def _refuse_to_replace_input(inputs: set[str], targets: list[str]) -> None:
    """Not even --overwrite allows that."""
    if shared := inputs.intersection(targets):
        raise InputError(f"{min(shared)} is part of the source, and would be replaced. Give another --out.")


def _check_map_folder(rows: pa.Table, source: str, target: str, overwrite: bool) -> None:
    if target.lower().endswith(_TABLES) or os.path.isfile(target):
        raise InputError(f"--out {target} names a file, but this model gives one PNG for each image. Name a folder.")
    names: dict[str, str] = {}
    for key in rows["key"].to_pylist():
        if (other := names.setdefault(file_name(key), key)) != key:
            raise InputError(f"{other} and {key} in {source} would both be written as {file_name(key)}. Rename one.")
    present = [file.url for file in (find_files(target) if storage.exists(target) else []) if file.name in names]
    _refuse_to_replace_input(_files_of(rows), present)
    if not overwrite:
        for url, is_own in zip(present, map_ahead(is_unchanged_prediction, present, _READERS), strict=True):
            if not is_own:
                raise InputError(f"{url} is not a prediction as sst-ray wrote it, and would be replaced. {REMEDY}")


def evaluate(
    model: Path,
    source: Path,
    workers: int | None = None,
    address: str | None = None,
    read: ReadOptions | None = None,
    probe_train: Path | None = None,
    tile: bool = False,
    backend: Backend = "auto",
) -> dict[str, Any]:
    """The model's metrics on a labelled source. Classes are matched by name.

    With `probe_train`, those of a linear probe on its backbone, and `model` may also be a timm name.
    """
    url = storage.absolute(source)
    if probe_train and tile:
        raise InputError("--tile is for pixel tasks, and has no effect on a probe. Leave it out.")
    if probe_train:
        from sst_ray.api.probe import probe_backbone

        return probe_backbone(os.fspath(model), storage.absolute(probe_train), url, read, workers, address, backend)
    folder = find_model(model)
    apply = partial(apply_model, folder, workers=workers, address=address, backend=backend)
    description = _with_a_head(folder, tile)
    options, classes = as_in_training(description.decoding, read), description.classes
    if description.encoding:
        pairs = list_pairs(url, description.task, None, options, "test")
        listing = noted(pairs)
        check_eval_labels(pairs.rows, pairs.tables, description.encoding, classes, format_1=description.format == 1)
        rows, outputs = listing.rows, Outputs(top=0, statistics=True, tile=tile)
    else:
        listing = noted(list_source(url, None, options, "test"))
        rows = with_labels(listing.rows, url, "The source", listing.skipped)
        rows = unify_classes(rows, options, url, classes)
        refuse_unknown_classes(rows, classes, "The source", description.task)
        outputs = Outputs()
    task = Task.of(description)
    predictions, skipped = apply(rows, outputs, task.evaluation_columns)
    were_read = predictions[task.evaluation_columns[0]].is_valid()
    figures = task.metrics(predictions.filter(were_read), rows.filter(were_read))
    return {**figures, "skipped": as_dicts(listing.skipped + skipped)}
