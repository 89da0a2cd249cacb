"""The table that says where each image is. Every layout becomes one, and all later steps work on it."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import xxhash

from sst_ray.data import large
from sst_ray.errors import InputError
from sst_ray.redaction import redacted

_TARGET = "target_"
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
        "unpack": _REPEATED,  # how to get from a compressed file to the bytes that `offset` counts; else null
        "part": _REPEATED,  # train, val, test or unlabeled, in a source that is divided; else null
        "decoding": _REPEATED,  # ReadOptions.decoding()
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
    notes: list[str] = field(default_factory=list)  # what the user should be told about how the source was read
    problems: list[str] = field(default_factory=list)  # why the labels cannot be trusted; errors where they are needed

    def redact(self) -> None:
        """What is said about a source may quote the cells of a list, which may be URLs with secrets."""
        self.skipped = [Skipped(source, redacted(key), redacted(cause)) for source, key, cause in self.skipped]
        self.notes, self.problems = list(map(redacted, self.notes)), list(map(redacted, self.problems))


def make_rows(keys: Sequence[str], **columns: object) -> pa.Table:
    """Rows from lists or arrays; a string, a number or a column left out is the same for all."""
    given = {"key": keys, "block": -1, "offset": 0, **columns}
    arrays = [_array(given.get(column.name), column.type, len(keys)) for column in SCHEMA]
    return pa.Table.from_arrays(arrays, schema=SCHEMA)


def with_columns(rows: pa.Table, **columns: object) -> pa.Table:
    """Replaces columns, which are given as to `make_rows`."""
    for name, given in columns.items():
        column = SCHEMA.field(name)
        rows = rows.set_column(rows.schema.get_field_index(name), column, _array(given, column.type, len(rows)))
    return rows


def _array(given: object, kind: pa.DataType, length: int) -> pa.Array:
    if given is None or isinstance(given, str | int):
        size = min(length, large.PART_ROWS)
        same = pa.nulls(size, kind) if given is None else pa.repeat(pa.scalar(given, kind), size)
        return same if size == length else pa.chunked_array([same] * -(-length // size)).slice(0, length)
    return given.cast(kind) if isinstance(given, pa.Array | pa.ChunkedArray) else pa.array(given, kind)


def values(column: pa.ChunkedArray) -> list[Any]:
    """As `to_pylist`, which is many times slower on a dictionary column."""
    return list((column.cast(pa.string()) if pa.types.is_dictionary(column.type) else column).to_pylist())


def counts(column: pa.ChunkedArray) -> dict[str, int]:
    """How often each value other than null occurs, in the order of the values."""
    totals = Counter[str]()
    for part in large.parts(pa.table([column], ["value"])):
        found = pc.value_counts(part[0].cast(pa.string()).drop_null())
        totals.update(dict(zip(found.field("values").to_pylist(), found.field("counts").to_pylist(), strict=True)))
    return dict(sorted(totals.items()))


def with_targets(rows: pa.Table, targets: pa.Table) -> pa.Table:
    """Each image's row, joined with the row of the file that labels its pixels."""
    names = [*SCHEMA.names, *(_TARGET + name for name in SCHEMA.names)]
    return pa.Table.from_arrays([*rows.select(SCHEMA.names).columns, *targets.select(SCHEMA.names).columns], names)


def has_targets(rows: pa.Table) -> bool:
    return f"{_TARGET}key" in rows.column_names


def targets_of(rows: pa.Table) -> pa.Table:
    return rows.select([_TARGET + name for name in SCHEMA.names]).rename_columns(SCHEMA.names)


def places(rows: pa.Table) -> list[str]:
    """The columns that say where files are."""
    return [name for name in rows.column_names if name.removeprefix(_TARGET) in SCHEMA.names]


def some_files(rows: pa.Table) -> list[str]:
    """The files of a few rows from all over the table, and of their targets."""
    spots = np.unique(np.linspace(0, len(rows) - 1, min(len(rows), 16), dtype=int)).tolist()
    columns = [rows[name] for name in ("file", f"{_TARGET}file") if name in rows.column_names]
    return sorted({column[at].as_py() for column in columns for at in spots} - {None})


def with_stems(rows: pa.Table, stems: Iterable[str]) -> dict[str, list[int]]:
    """For each of these stems that some key has, the numbers of those rows."""
    wanted, found = pa.array(set(stems), pa.string()), defaultdict(list)
    for number, part in enumerate(large.parts(rows) if len(wanted) else []):
        own = pc.replace_substring_regex(part["key"].cast(pa.string()), r"^.*/|\.[^./]*$", "")
        places = np.flatnonzero(pc.is_in(own, wanted))
        for at, stem in zip(places.tolist(), values(own.take(places)), strict=True):
            found[stem].append(number * large.PART_ROWS + at)
    return found


def without(rows: pa.Table, causes: dict[int, str]) -> pa.Table:
    return rows.take(np.delete(np.arange(len(rows)), list(causes))) if causes else rows


def split(rows: pa.Table, size: int) -> list[pa.Table]:
    return [large.compact(rows.slice(start, size)) for start in range(0, len(rows), size)]


def fingerprint(rows: pa.Table) -> str:
    """Changes when an image is added, removed, edited, relabelled or decoded otherwise; not when its folder moves."""
    state = xxhash.xxh3_64()
    columns = rows.select(["key", "label", "stamp", "decoding", *([f"{_TARGET}stamp"] if has_targets(rows) else [])])
    for batch in (batch for part in large.parts(columns) for batch in part.to_batches() if len(batch)):
        texts = (pc.fill_null(column.cast(pa.string()), "") for column in batch.columns)
        lines = pc.binary_join_element_wise(*texts, "", "\0")
        state.update(lines.buffers()[2][: pc.sum(pc.binary_length(lines)).as_py()])
    return state.hexdigest()


def skipped_rows(rows: pa.Table, causes: dict[int, str]) -> list[Skipped]:
    return [Skipped(rows["source"][at].as_py(), rows["key"][at].as_py(), cause) for at, cause in causes.items()]


def refuse_mostly_unreadable(usable: int, skipped: list[Skipped]) -> None:
    if len(skipped) > usable:
        source, key, cause = skipped[0]
        raise InputError(
            f"{source} is mostly unreadable ({len(skipped)} of {len(skipped) + usable} tried), "
            f"for example {key}: {cause}. Mend or remove those files."
        )
