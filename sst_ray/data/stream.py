"""A run's unlabelled sources, frozen as they were when it first read them.

Images that are added later form a new segment, an edited image changes its segment, and a deleted one changes nothing.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import pyarrow as pa

from sst_ray import storage
from sst_ray.data import large
from sst_ray.data.load import typical_side
from sst_ray.data.options import ReadOptions
from sst_ray.data.rows import Listing, fingerprint, make_rows
from sst_ray.data.slices import key_hashes, shuffled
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
    folder = f"{run}/streams/{storage.digest([source, keyed(options, mode='json')])}"
    count = sum(name.endswith(".json") for name in storage.names_in(folder))
    frozen = [f"{folder}/{number}.parquet" for number in range(count)]
    try:
        listing = find(source)
        typical_side(listing.rows)  # refuses a source that is mostly unreadable
    except InputError as error:
        if not frozen:
            raise
        listing = Listing("", make_rows([]), notes=[f"{error} Stages that read it earlier are kept."])

    segments, current = [], shuffled(listing.rows, seed)
    for number, url in enumerate(frozen):
        unchanged = Segment(source, number, current, f"{folder}/{number}")
        if storage.read_json(f"{unchanged.url}.json") == unchanged.fingerprint:
            segments.append(unchanged)
            current = make_rows([])
            continue
        before = large.read(url, ["key"])
        known = _among(current, before, seed)
        rows, current, deleted = large.keep(current, known), large.keep(current, ~known), len(before) - int(known.sum())
        if deleted:
            gone = large.keep(large.read(url), ~_among(before, rows, seed))
            rows = shuffled(pa.concat_tables([rows, gone.cast(rows.schema)]), seed)
        segments.append(Segment(source, number, rows, f"{folder}/{number}", deleted))
    if len(current):
        segments.append(Segment(source, count, current, f"{folder}/{count}"))
    return segments, listing


def _among(rows: pa.Table, others: pa.Table, seed: int) -> np.ndarray:
    """Marks the rows whose keys the others have. Hashes take a fraction of the memory of `pc.is_in`."""
    if not len(others):
        return np.zeros(len(rows), bool)
    theirs = key_hashes(others, seed)
    theirs.sort()
    own = (key_hashes(part, seed) for part in large.parts(rows))
    return np.concatenate([theirs.take(np.searchsorted(theirs, part), mode="clip") == part for part in own])
