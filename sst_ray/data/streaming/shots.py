"""Draws a few labelled images of each class, as papers on few-shot learning do."""

from collections import defaultdict

import numpy as np
import pyarrow as pa
import xxhash

from sst_ray.errors import InputError


def draw(rows: pa.Table, shots: int, seed: int) -> tuple[pa.Table, pa.Table]:
    """`shots` rows of each class (all of a smaller class), and the other rows.

    The draw depends on the keys and the seed alone, and a larger draw holds every smaller one.
    """
    if shots < 1:
        raise InputError(f"--shots is {shots}. Give the number of labelled images for each class, at least 1.")
    ranked = defaultdict(list)
    for at, (key, label) in enumerate(zip(rows["key"].to_pylist(), rows["label"].to_pylist(), strict=True)):
        if label is not None:
            ranked[label].append((xxhash.xxh3_64_intdigest(f"shots {seed} {key}".encode()), at))
    chosen = np.zeros(len(rows), bool)
    chosen[[at for members in ranked.values() for _, at in sorted(members)[:shots]]] = True
    return rows.filter(chosen), rows.filter(~chosen)
