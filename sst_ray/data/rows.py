"""The table that says where each image is. Every layout becomes one, and all later steps work on it."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import pyarrow as pa
import pyarrow.compute as pc
import xxhash

_REPEATED = pa.dictionary(pa.int32(), pa.string())
SCHEMA = pa.schema(
    {
        "source": _REPEATED,  # the SRC that the image came from
        "key": pa.large_string(),  # unique within its source
        "label": pa.string(),  # null where the layout gives none
        "container": _REPEATED,  # which reader fetches it
        "file": _REPEATED,
        "member": _REPEATED,  # for the reader's own use
        "offset": pa.int64(),  # with `size`, a byte range unless the reader says otherwise
        "size": pa.int64(),
        "block": pa.int32(),  # images of one block of a file can only be read together; -1 if each is read alone
        "stamp": _REPEATED,  # changes when the file is edited
    }
)


class File(NamedTuple):
    url: str
    name: str  # its path below the source
    size: int
    stamp: str


class Skipped(NamedTuple):
    source: str
    key: str
    cause: str


@dataclass
class Listing:
    layout: str
    rows: pa.Table
    skipped: list[Skipped] = field(default_factory=list)


def make_rows(keys: Sequence[str], **columns: object) -> pa.Table:
    """Rows from lists or arrays; a string, a number or a column left out is the same for all."""
    given = {"key": keys, "block": -1, "offset": 0, **columns}
    arrays = []
    for column in SCHEMA:
        values = given.get(column.name)
        if values is None or isinstance(values, str | int):
            values = [values] * len(keys)
        arrays.append(pa.array(values, column.type))
    return pa.Table.from_arrays(arrays, schema=SCHEMA)


def compact(rows: pa.Table) -> pa.Table:
    """A copy that can be sent to another process: a slice of a table would drag the whole along."""
    columns = [
        pc.dictionary_encode(column.cast(pa.string()).combine_chunks())
        if pa.types.is_dictionary(column.type)
        else pa.concat_arrays(column.chunks or [pa.array([], column.type)])
        for column in rows.columns
    ]
    return pa.Table.from_arrays(columns, names=rows.column_names)


def split(rows: pa.Table, size: int) -> list[pa.Table]:
    return [compact(rows.slice(start, size)) for start in range(0, len(rows), size)]


def fingerprint(rows: pa.Table) -> str:
    """Changes when an image is added, removed, edited or relabelled, and not when its folder moves."""
    state = xxhash.xxh3_64()
    columns = rows.select(["key", "label", "stamp"])
    for batch in columns.to_batches(1 << 16):
        texts = (pc.fill_null(column.cast(pa.string()), "") for column in batch.columns)
        state.update("".join(pc.binary_join_element_wise(*texts, "", "\0").to_pylist()).encode())
    return state.hexdigest()


def skipped_rows(rows: pa.Table, causes: dict[int, str]) -> list[Skipped]:
    return [Skipped(rows["source"][at].as_py(), rows["key"][at].as_py(), cause) for at, cause in causes.items()]
