"""label_next.csv, the images most worth labelling. Users type into it, so only an unchanged one is ever replaced."""

import itertools
import json

import pyarrow as pa

from sst_ray import storage
from sst_ray.recipes.task import TrainRun
from sst_ray.reporting.tables import csv_bytes

# The Parquet file holds what was last suggested, and for which classes.
_LIST, _NEWER_LIST, _SUGGESTED = "label_next.csv", "label_next.new.csv", "label_next.parquet"


def write_label_next(run: TrainRun, rows: pa.Table) -> None:
    out = run.settings.out
    retire_stale_lists(run)
    before = _suggested(run)
    if before is None or _as_csv(before) != _as_csv(rows) or not storage.exists(f"{out}/{_LIST}"):
        name = _NEWER_LIST if _is_edited(f"{out}/{_LIST}", before) else _LIST
        if name == _NEWER_LIST:
            _retire(run, name, before)
            run.monitor.note(f"{_LIST} has been edited, so it is kept, and the new list is {_NEWER_LIST}.")
        storage.write_bytes(f"{out}/{name}", _as_csv(rows))
    storage.write_table(
        f"{out}/{_SUGGESTED}", rows.replace_schema_metadata({"classes": json.dumps(run.inputs.classes)})
    )


def retire_stale_lists(run: TrainRun) -> None:
    """Those that were made for other classes."""
    before, classes = _suggested(run), run.inputs.classes
    if before is None:
        return
    stored = (before.schema.metadata or {}).get(b"classes")  # format 1 has only the guesses to go by
    if json.loads(stored) != classes if stored else not set(before["label"].to_pylist()) <= set(classes):
        for name in (_LIST, _NEWER_LIST):
            _retire(run, name, before)
        storage.remove(f"{run.settings.out}/{_SUGGESTED}")


def _retire(run: TrainRun, name: str, suggested: pa.Table | None) -> None:
    out = run.settings.out
    if f"{out}/{name}" in run.settings.labeled:  # it has become the user's own list of labels
        return
    if _is_edited(f"{out}/{name}", suggested):
        names = (f"label_next.edited-{number}.csv" for number in itertools.count(1))
        kept = next(each for each in names if not storage.exists(f"{out}/{each}"))
        storage.write_bytes(f"{out}/{kept}", storage.read_bytes(f"{out}/{name}"))
        run.monitor.note(f"{name} is out of date. It had been edited, so it is kept as {kept}.")
    storage.remove(f"{out}/{name}")


def _suggested(run: TrainRun) -> pa.Table | None:
    url = f"{run.settings.out}/{_SUGGESTED}"
    return storage.read_table(url) if storage.exists(url) else None


def _is_edited(url: str, suggested: pa.Table | None) -> bool:
    return storage.exists(url) and (suggested is None or storage.read_bytes(url) != _as_csv(suggested))


def _as_csv(rows: pa.Table) -> bytes:
    table = rows.select(["source", "key", "label", "score"]).to_pylist()
    lines = [[row["source"], row["key"], row["label"], round(row["score"], 4)] for row in table]
    return csv_bytes([["source", "key", "guess", "score"], *lines])
