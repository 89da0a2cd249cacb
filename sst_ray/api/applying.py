"""Runs a stored model over a table of images, here or on Ray Data."""

import time
from functools import partial

import pyarrow as pa
import pyarrow.compute as pc

from sst_ray.config.run import Backend
from sst_ray.data.rows import Listing, Skipped, refuse_mostly_unreadable, some_files
from sst_ray.devices import Precision
from sst_ray.engine.predict import pieces_of, readable
from sst_ray.engine.predictor import Job, Outputs, Predictor
from sst_ray.models.store import DESCRIPTION, load_description
from sst_ray.reporting.progress import Display
from sst_ray.runtime.base import PredictRequest
from sst_ray.runtime.start import Placement, can_use_jobs_cluster, open_runtime

_EXACT_UP_TO = 1000  # images; for more, half precision saves time worth having
Applied = tuple[pa.Table, list[Skipped]]


def apply_model(
    folder: str,
    rows: pa.Table,
    outputs: Outputs,
    columns: list[str],
    workers: int | None,
    address: str | None,
    int8: bool = False,
    precision: Precision | None = None,
    backend: Backend = "auto",
) -> Applied:
    """The keys and these columns in the order of the rows, with nulls for those that are unreadable."""
    description, display, shown = load_description(folder), Display(), time.time()
    pieces = [PredictRequest(0, piece, outputs) for piece in pieces_of(rows, description.size)]
    precision = precision or ("auto" if len(rows) > _EXACT_UP_TO else "fp32")
    parts, skipped, done = [], [], 0
    reads = [f"{folder}/{DESCRIPTION}", *some_files(rows)]
    inline = not (workers or address or can_use_jobs_cluster(reads, outputs.maps, display.say))
    with open_runtime(Placement(inline, address, workers, backend), None, display.say, reads, outputs.maps) as runtime:
        predictor = partial(Predictor, folder, precision, Job.of(rows, runtime.workers) if int8 else None)
        for _, part in runtime.predict(predictor, outputs.frame(description), pieces):
            table, unreadable = readable(part)
            parts.append(table.select(["key", *columns]))
            skipped += unreadable
            done += len(part)
            if time.time() - shown > 1:
                display.show("predict", done / len(rows), done)
    display.clear()
    refuse_mostly_unreadable(len(rows) - len(skipped), skipped)
    found = pa.concat_tables(parts)
    ordered = found.take(pc.index_in(rows["key"], found["key"].combine_chunks()))
    return ordered.set_column(0, "key", rows["key"].cast(pa.string())), skipped


def noted(listing: Listing) -> Listing:
    for note in listing.notes:
        Display().say(note)
    return listing


def as_dicts(skipped: list[Skipped]) -> list[dict[str, str]]:
    return [entry._asdict() for entry in skipped]
