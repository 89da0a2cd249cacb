"""Seeded random order, from which disjoint slices are cut."""

import itertools

import numpy as np
import pyarrow as pa
import xxhash

from sst_ray.data import large

_HASH = "hash"


def key_hashes(rows: pa.Table, seed: int) -> np.ndarray:
    keys = (part["key"].cast(pa.large_binary()).to_numpy() for part in large.parts(rows))
    hashes = map(xxhash.xxh3_64_intdigest, itertools.chain.from_iterable(keys), itertools.repeat(seed))
    return np.fromiter(hashes, np.uint64, len(rows))


def shuffled(rows: pa.Table, seed: int) -> pa.Table:
    """Rows in the order of a seeded hash of their keys, so any range of them is a fair draw.

    Each part is sorted by itself. Then each range of the hash is collected from all the parts.
    """
    edges = np.linspace(0, 2.0**64, 2 + len(rows) // (3 * large.PART_ROWS // 2))[1:-1].astype(np.uint64)
    bounds: list[np.ndarray] = []

    def sorted_part(part: pa.Table) -> pa.Table:
        hashes = key_hashes(part, seed)
        bounds.append(len(bounds) * large.PART_ROWS + np.r_[0, np.searchsorted(np.sort(hashes), edges), len(part)])
        return _by_hash(large.compact(part).append_column(_HASH, pa.array(hashes)))

    runs = large.gathered(map(sorted_part, large.parts(rows)))

    def collected(number: int) -> pa.Table:
        found = []
        for start, end in (own[number : number + 2] for own in bounds):
            found.append(large.compact(runs.slice(start, end - start)))
            large.release()
        found = [large.compact(pa.concat_tables(found))]
        return _by_hash(found.pop()).drop_columns(_HASH)

    return large.gathered(map(collected, range(len(edges) + 1)))


def _by_hash(rows: pa.Table) -> pa.Table:
    return rows.take(np.argsort(rows[_HASH].to_numpy(), kind="stable"))


def file_numbers(rows: pa.Table) -> np.ndarray:
    """The same number for the same file, in the order in which the files first occur."""
    files = (large.compact(part)["file"].chunk(0) for part in large.parts(rows.select(["file"])))
    return np.concatenate(large.numbered(files)[1], dtype=np.int32)


def storage_order(rows: pa.Table) -> np.ndarray:
    """The order in which rows are quickest to read."""
    return np.lexsort((rows["offset"].to_numpy(), rows["block"].to_numpy(), file_numbers(rows)))
