"""Tiny thumbnails, and how format 1 found copies by them. Its finished stages are reused with the same verdicts."""

import numpy as np

_GRID = 8
_CACHED_VALUES = 1 << 17


def thumbnails(pixels: np.ndarray) -> np.ndarray:
    """An 8 by 8 colour thumbnail of each square image, flattened."""
    side = pixels.shape[1]
    edges = np.linspace(0, side, _GRID + 1)
    covered = np.clip(edges[:, None] - np.arange(side), 0, 1)  # cells need not end on whole pixels
    weights = (np.diff(covered, axis=0) * _GRID / side).astype(np.float32)
    few_at_once = np.array_split(pixels.reshape(len(pixels), side, -1), 1 + pixels.size // _CACHED_VALUES)
    cells = [weights @ (weights @ part.astype(np.float32)).reshape(-1, side, 3) for part in few_at_once]
    return np.concatenate(cells).round().astype(np.uint8).reshape(len(pixels), -1)


def are_thumbnails(marks: np.ndarray) -> bool:
    """Whether a stage stored thumbnails, as format 1 did, and not signatures."""
    return bool(marks.dtype == np.uint8)


class ThumbnailMatcher:
    """An image is a copy of a known one if it is very near it, both for its contrast and for how unusual it is.

    Plain images such as open water all resemble each other, so only an exact match counts for them.
    """

    def __init__(self, known: np.ndarray) -> None:
        self.known = np.unique(known, axis=0).astype(np.float32) - 128
        self.norms = np.square(self.known).sum(1)
        cells = self.known.reshape(len(self.known), -1, 3)
        contrast = np.square(cells - cells.mean(1, keepdims=True)).sum((1, 2))
        nearest = [np.where(part > 0, part, np.inf).min(1) for part in map(self._distances, self._split(self.known))]
        self.radius = np.minimum(0.05**2 * contrast, 0.25**2 * np.concatenate(nearest))

    def among(self, candidates: np.ndarray) -> np.ndarray:
        parts = self._split(candidates)
        return np.concatenate([(self._distances(p.astype(np.float32) - 128) <= self.radius).any(1) for p in parts])

    def _split(self, images: np.ndarray) -> list[np.ndarray]:
        return np.array_split(images, 1 + len(images) * len(self.known) // (1 << 23))

    def _distances(self, centred: np.ndarray) -> np.ndarray:
        """Squared. These are whole numbers under 2**24, so float32 holds them exactly."""
        return np.square(centred).sum(1)[:, None] + self.norms - 2 * centred @ self.known.T
