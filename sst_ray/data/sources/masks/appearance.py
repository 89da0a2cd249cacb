"""Whether pictures look like masks or normals, judging by the pixels of a small sample."""

from collections.abc import Callable

import numpy as np
import pyarrow as pa

from sst_ray.data import large
from sst_ray.data.images.decode import read_image
from sst_ray.data.images.encoding import NPY_START, read_mask, read_normals
from sst_ray.data.images.load import read_each
from sst_ray.data.options import ReadOptions
from sst_ray.errors import UnreadableImage

_SAMPLE, _ROWS = 5, 256  # files, and the rows of each
_FEW_VALUES = 12
_MOST_UNEVEN, _MOST_UNEVEN_BESIDE_IMAGE = 0.4, 0.5  # a mask saved as JPEG is uneven around its edges


def look_like_masks(rows: pa.Table, places: list[int]) -> bool:
    """Whether most are made of flat areas of a few values."""
    return bool(np.mean(_measure(rows, places, _unevenness) < _MOST_UNEVEN) > 0.5)


def look_like_masks_of(rows: pa.Table, pairs: list[tuple[int, int]]) -> bool:
    """Of pairs (mask, image): whether most masks are flat, and much more so than their images."""
    masks, images = (_measure(rows, list(places), _unevenness) for places in zip(*pairs, strict=True))
    return bool(np.mean((masks < _MOST_UNEVEN_BESIDE_IMAGE) & (2 * masks < images)) > 0.5)


def look_like_normals(rows: pa.Table, places: list[int]) -> bool:
    """Whether most are made of unit vectors."""
    return bool(np.mean(_measure(rows, places, _unit_vector_share) > 0.5) > 0.5)


def _measure(rows: pa.Table, places: list[int], measure: Callable[[bytes, ReadOptions], float]) -> np.ndarray:
    """NaN for a file that is unreadable."""
    sample = large.take(rows, np.array(places[:: -(-len(places) // _SAMPLE)]))
    found = dict(read_each(sample, measure, {}))
    return np.array([found.get(at, np.nan) for at in range(len(sample))])


def _unevenness(content: bytes, options: ReadOptions) -> float:
    """The share of pixels that differ from their left neighbour or, if more, that have none of the commonest values."""
    try:
        stored = read_mask(content, options).stored
    except UnreadableImage:  # such as an image of fractions, or of many bands
        stored = read_image(content, options).sum(2)
    stored = stored[:: 1 + len(stored) // _ROWS]
    rare = np.sort(np.unique(stored, return_counts=True)[1])[:-_FEW_VALUES]
    return float(max(np.sum(stored[:, 1:] != stored[:, :-1]), rare.sum()) / stored.size)


def _unit_vector_share(content: bytes, options: ReadOptions) -> float:
    if content.startswith(NPY_START):
        return float(read_normals(content, options).any())
    lengths = np.linalg.norm(read_image(content, options) / 127.5 - 1, axis=2)
    return float(np.mean(abs(lengths - 1) < 0.05))
