"""Finds copies of images by their signatures, also when they were resized or saved again. See docs/copies.md."""

import numpy as np
from scipy.spatial import KDTree

from sst_ray.data.signature import CHROMA, CLIPPED, FLAT, HEIGHT, HORIZONTAL, LUMA, VERTICAL, WIDTH

_ORDER = VERTICAL + HORIZONTAL
_BANDS = np.array([(low <= _ORDER) & (high > _ORDER) for low, high in ((1, 4), (4, 8), (8, 16))], np.float32).T
_COARSE = slice(1, int(np.sum(_ORDER < 8)))
_FINE = slice(int(np.sum(_ORDER < 6)), LUMA.stop)

# The search. Distances and errors are in grey levels.
_MEAN_WEIGHT = 0.1  # rounding can shift a plain image's mean colour by more than all its detail
_NEIGHBOURS = 8
_FARTHEST = 8.0
_AT_ONCE = 256

# What copying may change. A frequency of 1 is the highest that the smaller image of a pair can hold.
_HIGHEST_FREQUENCY = 0.6  # above it, little survives
_PIXEL_ERROR = 3.3  # JPEG's, at a quality of about 70
_CONTRAST_ERROR = 0.1  # a pixel's further error, as a share of the image's contrast
_JPEG_CORNER = 0.4  # the frequency from which JPEG's steps grow quickly
_BLUR = 1.6  # the share of a coefficient that resizing takes, over the square of its frequency
_ALIASING = 0.004  # the share that depends on the scale of decoding, for each order
_LEAST_ERROR = 0.01
_ROUNDING_ERROR = 0.6  # of the mean: in plain parts, all pixels are rounded the same way
_COLOUR_ERROR, _COLOUR_NOISE = 1.2, 10.0  # JPEG keeps colour coarsely; the second multiplies a coefficient's noise
# Where ripples are cut off at black or white, strokes gain weight. These are for an image that is all black or white.
_CLIPPING_GAIN, _CLIPPING_ERROR, _MOST_CLIPPING_ERROR = 0.6, 0.15, 3.0

# What tells a copy from another image that is as near.
_SAME = 1e-3
_LEAST_CORRELATION = 0.55
_RIVAL, _RIVAL_RATIO = 3, 0.7  # a copy is this much nearer to its original than to its fourth nearest image
_FLAT, _FLATTER = 0.65, 0.2


class Lookalikes:
    """Known images, indexed to tell whether others are copies of them."""

    def __init__(self, known: np.ndarray) -> None:
        known = known[known[:, HEIGHT] > 0]
        whole_rows = np.ascontiguousarray(known).view(f"V{known.shape[1] * known.itemsize}")
        self._known = known[np.unique(whole_rows, return_index=True)[1]]
        self._tree = KDTree(_coarse(self._known))

    def among(self, candidates: np.ndarray) -> np.ndarray:
        """Marks the candidates that are copies."""
        parts = np.array_split(candidates, 1 + len(candidates) // _AT_ONCE)
        return np.concatenate([self._among(part) for part in parts])

    def _among(self, candidates: np.ndarray) -> np.ndarray:
        distances, neighbours = self._tree.query(_coarse(candidates), _NEIGHBOURS, distance_upper_bound=_FARTHEST)
        rows, ranks = np.nonzero(np.isfinite(distances) & (candidates[:, [HEIGHT]] > 0))
        copy, original = candidates[rows].astype(np.float32), self._known[neighbours[rows, ranks]].astype(np.float32)
        # Being near is not enough: so are all tiles of open water, and all forms of one kind.
        same = (np.abs(copy - original)[:, LUMA] <= _SAME).all(1)
        stands_out = distances[rows, ranks] <= _RIVAL_RATIO * distances[rows, _RIVAL]
        likely = same | (stands_out & _shares_detail(copy, original)) | _has_lost_grain(copy, original)
        return np.isin(np.arange(len(candidates)), rows[likely][_is_near(copy[likely], original[likely])])


def _coarse(signatures: np.ndarray) -> np.ndarray:
    means = signatures[:, [LUMA.start, CHROMA.start, CHROMA.start + 1]].astype(np.float64)
    return np.hstack([_MEAN_WEIGHT * means, signatures[:, _COARSE]])


def _shares_detail(copy: np.ndarray, original: np.ndarray) -> np.ndarray:
    ours, theirs = copy[:, _FINE], original[:, _FINE]
    lengths = np.linalg.norm(ours, axis=1) * np.linalg.norm(theirs, axis=1)
    return np.asarray((ours * theirs).sum(1) > _LEAST_CORRELATION * lengths)


def _has_lost_grain(copy: np.ndarray, original: np.ndarray) -> np.ndarray:
    """JPEG leaves of a plain image little but its colour. Another plain image would have grain of its own."""
    return np.asarray(copy[:, FLAT] >= np.maximum(original[:, FLAT] + _FLATTER, _FLAT))


def _is_near(copy: np.ndarray, original: np.ndarray) -> np.ndarray:
    """Whether each pair differs by no more than resizing and JPEG explain, in colour and in each band of detail."""
    height, width = (np.minimum(copy[:, [side]], original[:, [side]]) for side in (HEIGHT, WIDTH))
    frequency = np.hypot(VERTICAL / height, HORIZONTAL / width)
    kept = (_ORDER > 0) & (frequency < _HIGHEST_FREQUENCY)
    ours, theirs = copy[:, LUMA] * kept, original[:, LUMA] * kept
    power = np.maximum(ours**2, theirs**2)
    contrast = np.sqrt(power.sum(1, keepdims=True))
    noise = (_PIXEL_ERROR**2 + (_CONTRAST_ERROR * contrast) ** 2) / (height * width)  # a mean over all pixels
    clipped = np.maximum(copy[:, [CLIPPED]], original[:, [CLIPPED]])
    clipping = np.minimum(_CLIPPING_ERROR * clipped, _MOST_CLIPPING_ERROR / (contrast + _SAME))

    allowed = noise * (1 + (frequency / _JPEG_CORNER) ** 4)
    allowed = allowed + power * ((_BLUR * frequency**2) ** 2 + (_ALIASING * _ORDER) ** 2 + clipping**2)
    allowed += (_ROUNDING_ERROR / (1 + _ORDER) ** 2) ** 2 + _LEAST_ERROR**2
    most = 1 + _CLIPPING_GAIN * clipped
    gain = np.clip(((ours * theirs) @ _BANDS) / (theirs**2 @ _BANDS + _SAME**2), 1 / most, most)
    in_detail = (ours - theirs * (gain @ _BANDS.T)) ** 2 @ _BANDS <= (allowed * kept) @ _BANDS

    colour = (copy - original)[:, np.r_[LUMA.start, CHROMA]]
    in_colour = colour**2 <= _COLOUR_ERROR**2 + _COLOUR_NOISE**2 * noise + (_MOST_CLIPPING_ERROR * clipped) ** 2
    return np.asarray(in_detail.all(1) & in_colour.all(1))
