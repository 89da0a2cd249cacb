"""A run's unlabelled sources, frozen as they were when it first read them.

Images that are added later form a new segment, an edited image changes its segment, and a deleted one changes nothing.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

import pyarrow as pa
import pyarrow.compute as pc

from sst_ray import storage
from sst_ray.data.load import typical_side
from sst_ray.data.options import ReadOptions
from sst_ray.data.rows import Listing, fingerprint
from sst_ray.data.slices import shuffled
from sst_ray.errors import InputError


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
            storage.write_table(f"{self.url}.parquet", self.rows)
            storage.write_json(f"{self.url}.json", self.fingerprint)


def open_stream(
    source: str, run: str, options: ReadOptions, seed: int, find: Callable[[str], Listing]
) -> tuple[list[Segment], Listing]:
    """`find` lists the source as it is now."""
    folder = f"{run}/streams/{storage.digest([source, options.model_dump(mode='json')])}"
    count = sum(name.endswith(".json") for name in storage.names_in(folder))
    frozen = [storage.read_table(f"{folder}/{number}.parquet") for number in range(count)]
    try:
        listing = find(source)
        typical_side(listing.rows)  # refuses a source that is mostly unreadable
    except InputError as error:
        if not frozen:
            raise
        listing = Listing("", frozen[0].slice(0, 0), notes=[f"{error} Stages that read it earlier are kept."])

    tables, gone, current = [], [], listing.rows
    for rows in frozen:
        known = pc.is_in(current["key"], rows["key"].combine_chunks())
        deleted = rows.filter(pc.invert(pc.is_in(rows["key"], current["key"].combine_chunks())))
        tables.append(pa.concat_tables([current.filter(known), deleted.cast(current.schema)]))
        gone.append(len(deleted))
        current = current.filter(pc.invert(known))
    if len(current):
        tables.append(current)
        gone.append(0)
    return [
        Segment(source, n, shuffled(rows, seed), f"{folder}/{n}", gone[n]) for n, rows in enumerate(tables)
    ], listing
