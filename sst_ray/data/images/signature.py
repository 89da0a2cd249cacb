"""A short description of a whole image that changes little when the image is resized or saved again.

It holds the lowest frequencies of the image's cosine transform, in grey levels, and a few facts that say how far
they can be trusted. `CopyDetector` compares them. Finished stages store them, so the layout is a stored format.
"""

from functools import lru_cache

import numpy as np
import xxhash

from sst_ray.data.images.decode import Picture, as_image, size_of

LEAST_SIDE = 64  # a JPEG may be decoded at any scale that leaves both sides this long
_WORKING_SIDE = 128  # a longer side is first reduced, to no less than this
_LUMA_ORDERS, _CHROMA_ORDERS = 16, 5

# The vertical and horizontal frequency of each luma coefficient, in half waves, from the coarsest to the finest.
VERTICAL, HORIZONTAL = np.array([(v, order - v) for order in range(_LUMA_ORDERS) for v in range(order + 1)]).T
ORDER = (VERTICAL + HORIZONTAL).astype(np.float32)
ON_AXIS = VERTICAL * HORIZONTAL == 0
CHROMA_COUNT = int(np.sum(ORDER < _CHROMA_ORDERS))

LUMA = slice(0, len(VERTICAL))
CHROMA = slice(LUMA.stop, LUMA.stop + 2 * CHROMA_COUNT)  # the coarsest of Cb, then of Cr
# The file's size and quantisation step; the shares of pixels that equal their neighbour, and that are black or white.
HEIGHT, WIDTH, STEP, FLAT, CLIPPED = range(CHROMA.stop, CHROMA.stop + 5)
DIGEST = slice(CLIPPED + 1, CLIPPED + 9)  # of the file, a byte in each place
DTYPE = np.float16

_TO_YCBCR = np.array([[0.299, 0.587, 0.114], [-0.1687, -0.3313, 0.5], [0.5, -0.4187, -0.0813]], np.float32)
_LONGEST = float(np.finfo(DTYPE).max)
_SAMPLED_ROWS = 16
USUAL_STEP = 7.0  # of a JPEG of quality 75, and assumed for other lossy formats
_LOSSLESS_STARTS = (b"\x89PNG", b"BM", b"P", b"II", b"MM")


def signature(content: bytes, image: Picture, size: tuple[int, int]) -> np.ndarray:
    """Of a file whose image has this width and height. `image` may have been decoded at a smaller scale."""
    width, height = size
    pixels, (columns, rows) = _reduced(image, size)
    lines = pixels.reshape(len(pixels), -1)
    by_row = (_cosines(rows) @ (lines - np.float32(128))).reshape(_LUMA_ORDERS, -1, 3)
    spectrum = (_cosines(columns) @ by_row)[VERTICAL, HORIZONTAL] @ _TO_YCBCR.T

    sample = lines[:: max(1, len(lines) // _SAMPLED_ROWS) | 1]  # an odd step meets every row of JPEG's blocks
    flat = np.count_nonzero(sample[:, 3:] == sample[:, :-3]) / max(1, sample[:, 3:].size)
    clipped = np.count_nonzero((sample == 0) | (sample == 255)) / sample.size
    facts = min(height, _LONGEST), min(width, _LONGEST), _quantisation_step(content), flat, clipped
    digest = np.frombuffer(xxhash.xxh3_64_digest(content), np.uint8)
    return np.concatenate([spectrum[:, 0], spectrum[:CHROMA_COUNT, 1:].T.ravel(), facts, digest], dtype=DTYPE)


def blank(count: int) -> np.ndarray:
    """Signatures of no image: they are copies of nothing."""
    return np.zeros((count, DIGEST.stop), DTYPE)


def _quantisation_step(content: bytes) -> float:
    """How coarsely the file keeps the lowest frequencies of brightness."""
    if content.startswith(_LOSSLESS_STARTS):
        return 0
    at = 2 if content.startswith(b"\xff\xd8") else len(content)
    while len(segment := content[at : at + 8]) == 8 and segment[0] == 0xFF:
        if segment[1] == 0xDB and segment[4] == 0:  # the first quantisation table, in 8 bits
            return sum(segment[5:]) / 3
        at += 2 + int.from_bytes(segment[2:4], "big")
    return USUAL_STEP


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
