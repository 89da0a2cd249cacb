"""Seeded random order, from which disjoint slices are cut."""

import numpy as np
import pyarrow as pa
import xxhash


def shuffled(rows: pa.Table, seed: int) -> pa.Table:
    """Rows in the order of a seeded hash of their keys, so any range of them is a fair draw."""
    hashes = (
        xxhash.xxh3_64_intdigest(key, seed)
        for batch in rows.select(["key"]).to_batches(1 << 16)
        for key in batch["key"].cast(pa.large_binary()).to_pylist()
    )
    return rows.take(np.argsort(np.fromiter(hashes, np.uint64, len(rows)), kind="stable"))


def file_numbers(rows: pa.Table) -> np.ndarray:
    return np.asarray(rows.select(["file"]).unify_dictionaries()["file"].combine_chunks().indices)


def storage_order(rows: pa.Table) -> np.ndarray:
    """The order in which rows are quickest to read."""
    return np.lexsort((rows["offset"].to_numpy(), rows["block"].to_numpy(), file_numbers(rows)))
