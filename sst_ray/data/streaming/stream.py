"""A run's unlabelled sources, frozen as they were when it first read them.

Images that are added later form a new segment, an edited image changes its segment, and a deleted one changes nothing.
A source that has moved keeps its segments.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import pyarrow as pa

from sst_ray import storage
from sst_ray.data import large
from sst_ray.data.images.load import typical_side
from sst_ray.data.options import ReadOptions
from sst_ray.data.rows import Listing, fingerprint, make_rows
from sst_ray.data.streaming.slices import key_hashes, shuffled
from sst_ray.errors import InputError
from sst_ray.keys import keyed


@dataclass(eq=False)
class Segment:
    source: str
    number: int  # within its source
    rows: pa.Table  # in seeded random order
    url: str
    deleted: int = 0  # of its rows, since it was frozen

    @cached_property
    def fingerprint(self) -> str:
        return fingerprint(self.rows)

    def freeze(self) -> None:
        if storage.read_json(f"{self.url}.json") != self.fingerprint:
            large.write(f"{self.url}.parquet", self.rows)
            storage.write_json(f"{self.url}.json", self.fingerprint)


def open_stream(
    source: str, run: str, options: ReadOptions, seed: int, find: Callable[[str], Listing]
) -> tuple[list[Segment], Listing]:
    """`find` lists the source as it is now."""
    folder = _folder(source, run, options)
    frozen = _frozen_in(folder)
    try:
        listing = find(source)
        typical_side(listing.rows)  # refuses a source that is mostly unreadable
    except InputError as error:
        if not frozen:
            raise
        listing = Listing("", make_rows([]), notes=[f"{error} Stages that read it earlier are kept."])

    segments, current = [], shuffled(listing.rows, seed)
    frozen = frozen or _frozen_before_a_move(run, current, seed)
    for number, url in enumerate(frozen):
        unchanged = Segment(source, number, current, f"{folder}/{number}")
        if storage.read_json(f"{url}.json") == unchanged.fingerprint:
            segments.append(unchanged)
            current = make_rows([])
            continue
        before = large.read(f"{url}.parquet", ["key"])
        known = _among(current, before, seed)
        rows, current, deleted = large.keep(current, known), large.keep(current, ~known), len(before) - int(known.sum())
        if deleted:
            gone = large.keep(large.read(f"{url}.parquet"), ~_among(before, rows, seed))
            rows = shuffled(pa.concat_tables([rows, gone.cast(rows.schema)]), seed)
        segments.append(Segment(source, number, rows, f"{folder}/{number}", deleted))
    if len(current):
        segments.append(Segment(source, len(frozen), current, f"{folder}/{len(frozen)}"))
    return segments, listing


def is_same_source(earlier: str, segment: Segment, run: str, options: ReadOptions) -> bool:
    """Whether the segment is of a source that the run has read, or is the first of it in a new place."""
    first = f"{_folder(earlier, run, options)}/0.json"
    return segment.source == earlier or storage.read_json(first) == segment.fingerprint


def _folder(source: str, run: str, options: ReadOptions) -> str:
    return f"{run}/streams/{storage.digest([source, keyed(options, mode='json')])}"


def _frozen_in(folder: str) -> list[str]:
    return [f"{folder}/{number}" for number in range(sum(name.endswith(".json") for name in storage.names_in(folder)))]


def _frozen_before_a_move(run: str, rows: pa.Table, seed: int) -> list[str]:
    """The segments of another source, if the first of them is among these rows, with every image as it was."""
    found = []
    for folder in (f"{run}/streams/{name}" for name in storage.names_in(f"{run}/streams")):
        if mark := storage.read_json(f"{folder}/0.json"):
            before = large.read(f"{folder}/0.parquet", ["key"])
            known = _among(rows, before, seed)
            if known.sum() == len(before) and fingerprint(large.keep(rows, known)) == mark:
                found.append(_frozen_in(folder))
    return max(found, key=len, default=[])


def _among(rows: pa.Table, others: pa.Table, seed: int) -> np.ndarray:
    """Marks the rows whose keys the others have. Hashes take a fraction of the memory of `pc.is_in`."""
    if not len(others):
        return np.zeros(len(rows), bool)
    theirs = key_hashes(others, seed)
    theirs.sort()
    own = (key_hashes(part, seed) for part in large.parts(rows))
    return np.concatenate([theirs.take(np.searchsorted(theirs, part), mode="clip") == part for part in own])
