"""Tables that may be too long for memory. They are ordinary Arrow tables, whose buffers are mapped from a scratch file.

Slicing one is free. Arrow's own `take`, `filter` and `combine_chunks` would copy all of it, so use those here.
"""

import mmap
import weakref
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from sst_ray import storage
from sst_ray.data.fetching import scratch

PART_ROWS = 1 << 17
_maps: weakref.WeakSet[mmap.mmap] = weakref.WeakSet()


def gathered(tables: Iterable[pa.Table]) -> pa.Table:
    """The tables, of which there must be one, joined end to end."""
    joined = _regrouped(tables)
    table = next(joined)
    if len(table) < PART_ROWS:
        return table
    with scratch.nameless_file() as file:
        with pa.ipc.new_stream(file, table.schema) as writer:
            while table is not None:
                writer.write_table(table)
                del table  # before the next is made
                pa.default_memory_pool().release_unused()
                table = next(joined, None)
        file.flush()
        mapped = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
    _maps.add(mapped)
    batches = []
    for batch in pa.ipc.open_stream(pa.py_buffer(mapped)):
        batches.append(batch)
        release()
    return pa.Table.from_batches(batches)


def parts(rows: pa.Table, size: int | None = None) -> Iterator[pa.Table]:
    """Consecutive slices of the table. An empty table has one."""
    size = size or PART_ROWS
    for start in range(0, len(rows) or 1, size):
        yield rows.slice(start, size)
        release()


def release() -> None:
    """Lets go of the pages that have been read. The system would too, but only once memory is short."""
    for mapped in list(_maps):
        mapped.madvise(mmap.MADV_DONTNEED)


def marks(rows: pa.Table, test: Callable[[pa.Table], Any]) -> np.ndarray:
    """A boolean for each row, from a test that takes many rows at once."""
    return np.concatenate([np.asarray(test(part)) for part in parts(rows)])


def take(rows: pa.Table, numbers: np.ndarray) -> pa.Table:
    if len(rows) <= PART_ROWS:
        return rows.take(numbers)

    def some(wanted: np.ndarray) -> pa.Table:
        order = np.argsort(wanted, kind="stable")
        groups = np.split(wanted[order], np.searchsorted(wanted[order], range(PART_ROWS, len(rows), PART_ROWS)))
        found = [compact(part.take(group % PART_ROWS)) for part, group in zip(parts(rows), groups, strict=True)]
        return compact(pa.concat_tables(found)).take(np.argsort(order))

    return gathered(map(some, np.array_split(numbers, 1 + len(numbers) // (2 * PART_ROWS))))


def spaced(rows: pa.Table, count: int) -> pa.Table:
    """At most `count` rows, evenly spaced from the first to the last."""
    return take(rows, np.unique(np.linspace(0, len(rows) - 1, count if len(rows) else 0).astype(int)))


def keep(rows: pa.Table, wanted: np.ndarray) -> pa.Table:
    if wanted.all():
        return rows
    if not wanted.any():
        return compact(rows.slice(0, 0))
    masks = np.split(wanted, range(PART_ROWS, len(rows), PART_ROWS))
    return gathered(part.filter(mask) for part, mask in zip(parts(rows), masks, strict=True))


def compact(rows: pa.Table) -> pa.Table:
    """A copy that can be sent to another process: a slice of a table would drag the whole along."""
    columns = []
    for column in rows.columns:
        chunks = column.chunks or [pa.array([], column.type)]
        columns.append(pa.concat_arrays(list(map(_pruned, chunks)) if pa.types.is_dictionary(column.type) else chunks))
    return pa.Table.from_arrays(columns, schema=rows.schema)


def numbered(arrays: Iterable[pa.DictionaryArray]) -> tuple[list[str], list[np.ndarray]]:
    """The values of all the arrays' dictionaries, once each, and every array as places among those."""
    numbers: dict[str, int] = {}
    places = []
    for array in arrays:
        own = [numbers.setdefault(value, len(numbers)) for value in array.dictionary.to_pylist()]
        places.append(np.array(own, np.min_scalar_type(len(numbers)))[array.indices.to_numpy()])
    return list(numbers), places


def read(url: str, columns: list[str] | None = None) -> pa.Table:
    return read_all([url], columns)


def read_all(urls: list[str], columns: list[str] | None = None) -> pa.Table:
    return gathered(group for url in urls for group in storage.read_row_groups(url, columns))


def write(url: str, rows: pa.Table) -> None:
    storage.write_row_groups(url, parts(rows))


def _pruned(array: pa.DictionaryArray) -> pa.DictionaryArray:
    used = pc.dictionary_encode(array.indices)
    return pa.DictionaryArray.from_arrays(used.indices, array.dictionary.take(used.dictionary), safe=False)


def _regrouped(tables: Iterable[pa.Table]) -> Iterator[pa.Table]:
    """Tables of one chunk. All but the last have at least a part's length."""
    held: list[pa.Table] = []
    for table in tables:
        held.append(table)
        del table
        if sum(map(len, held)) >= PART_ROWS:
            held = [compact(pa.concat_tables(held))]
            yield held.pop()
    if held:
        yield compact(pa.concat_tables(held))
