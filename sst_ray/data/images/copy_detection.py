"""Finds copies of images by their signatures, also when they were resized or saved again. See docs/copies.md."""

import numpy as np
from scipy.spatial import KDTree

from sst_ray.data.images.copy_noise import Alteration, differ_in_size, explains
from sst_ray.data.images.signature import CHROMA, CHROMA_COUNT, DIGEST, FLAT, HEIGHT, LUMA, ON_AXIS, ORDER, STEP, WIDTH

_COARSE = slice(1, int(np.sum(ORDER < 8)))
_FINE = slice(int(np.sum(ORDER < 6)), LUMA.stop)
_DETAIL = slice(1, LUMA.stop)
_MEANS = [LUMA.start, CHROMA.start, CHROMA.start + CHROMA_COUNT]

# The search. Distances are in grey levels.
_MEAN_WEIGHT = 0.1  # rounding can shift a plain image's mean colour by more than all its detail
_WEIGHTS = np.where(ON_AXIS, 0.3, 1)[_COARSE]  # resizing changes borders and ruled lines the most
_NEIGHBOURS = 16
_SLACK = 2  # the tree skips branches that could only hold slightly nearer images, which is several times faster
_FARTHEST, _SMALL_SIDE = 5.0, 44  # smaller images change more, in proportion
_AT_ONCE = 1024

# What tells a copy from another image that is as near.
_LEAST_IN_GRAIN, _LEAST_IF_SMOOTH = 0.55, 0.98  # correlations: of the fine detail, or of all where JPEG drowns it
_RIVAL = 3  # a match is judged against the fourth nearest, as the known images may have a few copies among themselves
_NEARER, _NEARER_IF_RESAVED, _FAR_NEARER, _NEARER_IF_ONE_SIZE = 0.7, 0.3, 0.12, 0.03  # shares of the rival's distance
_CROWDED = 0.6  # with rivals this near, coarse detail cannot tell, but grain can
_FLAT, _FLATTER, _BLANK = 0.65, 0.2, 0.99  # shares of pixels that equal their neighbour
_LEAST_TRACE = 0.3  # a correlation


class CopyDetector:
    """Known images, indexed to tell whether others are copies of them."""

    def __init__(self, known: np.ndarray) -> None:
        known = known[known[:, HEIGHT] > 0]
        self._digests = np.unique(_digests(known))
        self._known = known[np.unique(_whole_rows(known[:, : CHROMA.stop]), return_index=True)[1]]
        self._tree = KDTree(_coarse(self._known))
        small_side = np.percentile(known[:, [HEIGHT, WIDTH]].min(1), 5) if len(known) else _SMALL_SIDE
        self._farthest = _FARTHEST * max(1, _SMALL_SIDE / float(small_side))

    def among(self, candidates: np.ndarray) -> np.ndarray:
        """Marks the candidates that are copies."""
        found, readable = np.zeros(len(candidates), bool), np.flatnonzero(candidates[:, HEIGHT] > 0)
        for start in range(0, len(readable) if len(self._known) else 0, _AT_ONCE):
            rows = readable[start : start + _AT_ONCE]
            found[rows] = self._same_files(candidates[rows]) | self._altered(candidates[rows])
        return found

    def _same_files(self, candidates: np.ndarray) -> np.ndarray:
        digests = _digests(candidates)
        return np.asarray(self._digests.take(np.searchsorted(self._digests, digests), mode="clip") == digests)

    def _altered(self, candidates: np.ndarray) -> np.ndarray:
        points = _coarse(candidates)
        distances, neighbours = self._tree.query(points, _NEIGHBOURS, _SLACK, distance_upper_bound=self._farthest)
        nearer, crowded = distances <= _NEARER * distances[:, [_RIVAL]], distances[:, [_RIVAL]] < _CROWDED
        rows, ranks = np.nonzero(np.isfinite(distances) & (nearer | crowded | (candidates[:, [FLAT]] >= _FLAT)))
        copy, original, distance = candidates[rows], self._known[neighbours[rows, ranks]], distances[rows, ranks]

        # Being near is not enough: so are all tiles of open water, and all forms of one kind.
        grain = np.zeros(distances.shape)
        grain[rows, ranks] = _correlation(copy, original, _FINE)
        alike = (grain[rows, ranks] > _LEAST_IN_GRAIN) | (_correlation(copy, original, _DETAIL) > _LEAST_IF_SMOOTH)
        stands_out = alike & (nearer | crowded & (grain > 2 * np.sort(grain)[:, [-1 - _RIVAL]]))[rows, ranks]
        stands_out &= _may_differ(copy, original) | (distance <= _FAR_NEARER * distances[rows, _RIVAL])
        pairs = np.flatnonzero((distance == 0) | stands_out | _has_lost_grain(copy, original))
        found = np.zeros(len(candidates), bool)
        found[rows[pairs[explains(copy[pairs], original[pairs], Alteration.AS_SHOWN)]]] = True

        # A file does not show all that was done to it. The further off all rivals are, the more is allowed.
        pairs = np.flatnonzero(stands_out & ~found[rows])
        pairs = pairs[explains(copy[pairs], original[pairs], Alteration.PIXELS_SKIPPED)]
        rivals = self._tree.query(points[rows[pairs]], [_RIVAL + 1], _SLACK)[0][:, 0]
        needed = np.select(
            [explains(copy[pairs], original[pairs], Alteration.RESAVED), differ_in_size(copy[pairs], original[pairs])],
            [_NEARER_IF_RESAVED, _FAR_NEARER],
            _NEARER_IF_ONE_SIZE,
        )
        found[rows[pairs[distance[pairs] <= needed * rivals]]] = True
        return found


def _whole_rows(values: np.ndarray) -> np.ndarray:
    return np.ascontiguousarray(values).view(f"V{values.shape[1] * values.itemsize}")


def _digests(signatures: np.ndarray) -> np.ndarray:
    return signatures[:, DIGEST].astype(np.uint8, order="C").view(np.uint64)[:, 0]


def _coarse(signatures: np.ndarray) -> np.ndarray:
    return np.hstack([_MEAN_WEIGHT * signatures[:, _MEANS].astype(np.float64), signatures[:, _COARSE] * _WEIGHTS])


def _correlation(copy: np.ndarray, original: np.ndarray, band: slice) -> np.ndarray:
    ours, theirs = copy[:, band].astype(np.float32), original[:, band].astype(np.float32)
    lengths = np.linalg.norm(ours, axis=1) * np.linalg.norm(theirs, axis=1)
    return np.asarray((ours * theirs).sum(1) / (lengths + 1e-12))


def _may_differ(copy: np.ndarray, original: np.ndarray) -> np.ndarray:
    """Lossless files of one size give no reason for any difference."""
    return np.asarray(differ_in_size(copy, original) | (copy[:, STEP] + original[:, STEP] > 0))


def _has_lost_grain(copy: np.ndarray, original: np.ndarray) -> np.ndarray:
    """JPEG leaves of a plain image its colour, and at most a trace of its shading. Another image would have grain."""
    flatter = copy[:, FLAT] >= np.maximum(original[:, FLAT] + _FLATTER, _FLAT)
    has_trace = _correlation(copy, original, _DETAIL) > _LEAST_TRACE
    return np.asarray(flatter & (has_trace | (copy[:, FLAT] >= _BLANK)))
