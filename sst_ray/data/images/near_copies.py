"""Groups images that show the same thing: copies, and frames of one video.

Two images are compared by the correlation of their detail, at the best of all small shifts. What counts as high is
judged against other pairs, as all images from a fixed camera share most of their detail.
"""

import numpy as np
import pyarrow as pa
from scipy import fft, ndimage
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components

from sst_ray.data.images.load import load
from sst_ray.data.rows import split

_SIDE = 32
_MOST_SHIFT = 5  # pixels, at that side
_CANDIDATES, _RANDOM_IMAGES = 12, 8  # each image is compared with its nearest neighbours, and with random images
_NEARER = 0.5  # a near-copy is at most this share of a random image's distance away
_LEAST_ERRORS = 9  # Fisher's z over its chance level: simple shapes, such as digits, often correlate
_AT_ONCE = 256


def near_copy_groups(rows: pa.Table) -> np.ndarray:
    """For each row, the number of the first row of its group."""
    return groups_of(np.concatenate([load(piece, _SIDE).pixels for piece in split(rows, 2048)]))


def groups_of(pixels: np.ndarray) -> np.ndarray:
    """The same, from small squares."""
    count, detail = len(pixels), _detail(pixels)
    spectra = fft.rfft2(detail)
    candidates = np.hstack(
        [_nearest(view, _CANDIDATES // 2) for view in (ndimage.gaussian_filter(detail, (0, 1.5, 1.5)), np.abs(spectra))]
    )
    random_images = (
        np.arange(count)[:, None] + np.random.default_rng(0).integers(1, max(2, count), (count, _RANDOM_IMAGES))
    ) % count
    far = 1 - np.quantile(_correlations(spectra, random_images)[0], 0.25, axis=1)
    best, by_chance = _correlations(spectra, candidates)
    near = 1 - best < _NEARER * np.minimum(far[:, None], far[candidates])
    near &= np.arctanh(best.clip(0, 1 - 1e-6)) > _LEAST_ERRORS * by_chance
    # An image of one colour has no detail to compare.
    _, first, kind = np.unique(pixels.reshape(count, -1), axis=0, return_index=True, return_inverse=True)
    ends = np.r_[np.nonzero(near)[0], np.arange(count)], np.r_[candidates[near], first[kind]]
    _, groups = connected_components(coo_array((np.ones(len(ends[0])), ends), (count, count)), directed=False)
    return np.asarray(np.unique(groups, return_index=True)[1][groups])


def _detail(pixels: np.ndarray) -> np.ndarray:
    """Grey, without shading, with faint parts as strong as bold ones, and of length 1."""
    grey = pixels.mean(3, dtype=np.float32)
    detail = ndimage.gaussian_filter(grey, (0, 0.7, 0.7)) - ndimage.gaussian_filter(grey, (0, 2, 2))
    strength = np.sqrt(ndimage.gaussian_filter(detail**2, (0, 2, 2)))
    detail /= strength + 0.3 * strength.mean((1, 2), keepdims=True) + 0.1
    taper = np.minimum(1, (np.minimum(np.arange(_SIDE), np.arange(_SIDE)[::-1]) + 0.5) / _MOST_SHIFT)
    detail *= np.outer(taper, taper)
    # What is constant along a row or a column, such as a border or a horizon, is shared by many images.
    detail -= detail.mean(1, keepdims=True)
    detail -= detail.mean(2, keepdims=True)
    return np.asarray(detail / np.maximum(np.linalg.norm(detail, axis=(1, 2), keepdims=True), 0.1))


def _nearest(images: np.ndarray, count: int) -> np.ndarray:
    """For each image, itself and those that are most like it."""
    flat = images.reshape(len(images), -1)
    flat = flat / np.linalg.norm(flat, axis=1, keepdims=True).clip(1e-9)
    last = min(count, len(flat) - 1)
    parts = np.array_split(flat, 1 + len(flat) // _AT_ONCE)
    return np.concatenate([np.argpartition(-part @ flat.T, last)[:, : last + 1].copy() for part in parts])


def _correlations(spectra: np.ndarray, others: np.ndarray) -> np.ndarray:
    """Of each image with each of its `others`: the best correlation, and the spread of those at all shifts."""
    shifts, found = np.arange(-_MOST_SHIFT, _MOST_SHIFT + 1), []
    for part in np.array_split(np.arange(len(spectra)), 1 + len(spectra) // _AT_ONCE):
        each = fft.irfft2(spectra[part, None] * spectra[others[part]].conj())
        found.append([each[..., shifts[:, None], shifts].max((2, 3)), each.std((2, 3))])
    return np.concatenate(found, 1)
