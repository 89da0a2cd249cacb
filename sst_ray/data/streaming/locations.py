"""Stored rows say where their images were. After a source has moved, this says where they are."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from sst_ray.data import large
from sst_ray.data.rows import SCHEMA, values
from sst_ray.data.streaming.slices import key_hashes

_PLACE = [name for name in SCHEMA.names if name not in ("key", "label")]


@dataclass
class Locations:
    tables: list[pa.Table]  # of the sources as they are now

    def current(self, rows: pa.Table) -> pa.Table:
        """The rows with their present places. An image is recognised by its key and its file's stamp."""
        if not self.tables or all(self._files.issuperset(_files_in(part)) for part in large.parts(rows)):
            return rows
        return large.gathered(map(self._moved, large.parts(rows)))

    @cached_property
    def _files(self) -> set[str]:
        return {file for rows in self.tables for part in large.parts(rows) for file in _files_in(part)}

    @cached_property
    def _index(self) -> tuple[pa.Table, np.ndarray, np.ndarray]:
        """All rows, their sorted hashes, and the order that sorts them."""
        rows = pa.concat_tables(table.select(SCHEMA.names).cast(SCHEMA) for table in self.tables)
        hashes = _hashes(rows)
        order = np.argsort(hashes, kind="stable")
        return rows, hashes[order], order

    def _moved(self, rows: pa.Table) -> pa.Table:
        (now, known, order), hashes = self._index, _hashes(rows)
        spots = np.searchsorted(known, hashes).clip(max=len(known) - 1)
        is_moved = (known[spots] == hashes) & np.array([file not in self._files for file in values(rows["file"])])
        found = large.take(now, order[spots])
        for name in _PLACE:
            kind = SCHEMA.field(name).type
            plain = kind.value_type if pa.types.is_dictionary(kind) else kind
            column = pc.if_else(is_moved, found[name].cast(plain), rows[name].cast(plain)).cast(rows[name].type)
            rows = rows.set_column(rows.schema.get_field_index(name), name, column)
        return rows


def _files_in(rows: pa.Table) -> list[str]:
    return list(pc.unique(large.compact(rows.select(["file"]))["file"].cast(pa.string())).to_pylist())


def _hashes(rows: pa.Table) -> np.ndarray:
    stamps = (pa.table({"key": part["stamp"].cast(pa.string()).fill_null("")}) for part in large.parts(rows))
    return key_hashes(rows, 0) ^ np.concatenate([key_hashes(part, 1) for part in stamps])
