"""A short description of a whole image that changes little when the image is resized or saved again.

It holds the lowest frequencies of the image's cosine transform, in grey levels, and a few facts that say how far
they can be trusted. `lookalikes` compares them. Finished stages store them, so the layout is a stored format.
"""

from functools import lru_cache

import numpy as np

from sst_ray.data.decode import Picture, as_image, size_of

LEAST_SIDE = 64  # a JPEG may be decoded at any scale that leaves both sides this long
_WORKING_SIDE = 128  # a longer side is first reduced, to no less than this
_LUMA_ORDERS, _CHROMA_ORDERS = 16, 3

# The vertical and horizontal frequency of each luma coefficient, in half waves, from the coarsest to the finest.
VERTICAL, HORIZONTAL = np.array([(v, order - v) for order in range(_LUMA_ORDERS) for v in range(order + 1)]).T
_CHROMA_COUNT = int(np.sum(VERTICAL + HORIZONTAL < _CHROMA_ORDERS))

LUMA = slice(0, len(VERTICAL))
CHROMA = slice(LUMA.stop, LUMA.stop + 2 * _CHROMA_COUNT)  # Cb and Cr by turns
HEIGHT, WIDTH, FLAT, CLIPPED, LENGTH = range(CHROMA.stop, CHROMA.stop + 5)
DTYPE = np.float16

_TO_YCBCR = np.array([[0.299, 0.587, 0.114], [-0.1687, -0.3313, 0.5], [0.5, -0.4187, -0.0813]], np.float32)
_LONGEST = float(np.finfo(DTYPE).max)
_SAMPLED_ROWS = 16


def signature(image: Picture, size: tuple[int, int]) -> np.ndarray:
    """Of an RGB image whose width and height in its file are `size`. It may have been decoded at a smaller scale."""
    width, height = size
    pixels, (columns, rows) = _reduced(image, size)
    lines = pixels.reshape(len(pixels), -1)
    by_row = (_cosines(rows) @ (lines - np.float32(128))).reshape(_LUMA_ORDERS, -1, 3)
    spectrum = (_cosines(columns) @ by_row)[VERTICAL, HORIZONTAL] @ _TO_YCBCR.T

    sample = lines[:: max(1, len(lines) // _SAMPLED_ROWS) | 1]  # an odd step meets every row of JPEG's blocks
    flat = np.count_nonzero(sample[:, 3:] == sample[:, :-3]) / max(1, sample[:, 3:].size)
    clipped = np.count_nonzero((sample == 0) | (sample == 255)) / sample.size
    facts = min(height, _LONGEST), min(width, _LONGEST), flat, clipped
    return np.concatenate([spectrum[:, 0], spectrum[:_CHROMA_COUNT, 1:].ravel(), facts], dtype=DTYPE)


def blank(count: int) -> np.ndarray:
    """Signatures of no image: they are copies of nothing."""
    return np.zeros((count, LENGTH), DTYPE)


def _reduced(image: Picture, size: tuple[int, int]) -> tuple[np.ndarray, tuple[float, float]]:
    """The pixels, and the width and height that the image covers in them: the last column and row may be partial."""
    decoded = size_of(image)
    across, down = (max(1, side // _WORKING_SIDE) for side in decoded)
    if across * down > 1:
        image = as_image(image).reduce((across, down))
    scale = round(size[0] / decoded[0])
    return np.asarray(image), (size[0] / scale / across, size[1] / scale / down)


@lru_cache(maxsize=1024)
def _cosines(length: float) -> np.ndarray:
    """Weights (frequency, pixel) that give the mean of each cosine's product with a line of this length."""
    edges = np.minimum(np.arange(np.ceil(length) + 1) / length, 1)
    frequencies = np.arange(_LUMA_ORDERS)[:, None]
    cosines = np.cos(np.pi * frequencies * (edges[1:] + edges[:-1]) / 2) * np.where(frequencies, np.sqrt(2), 1)
    weights = cosines * np.diff(edges) * (frequencies < length)
    weights[1:] -= weights[1:].sum(1, keepdims=True) * np.diff(edges)  # a plain image must have no detail
    return np.asarray(weights, np.float32)
