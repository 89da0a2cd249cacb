"""Masks that were saved as JPEG or resized with smoothing: which grey levels they had, and which each pixel had.

The values of classes fill areas. Those that noise and smoothing add lie only along edges.
"""

from collections import Counter
from dataclasses import dataclass, field

import numpy as np

_DRIFT = 6  # how far JPEG may move the level of a whole area
_NOISE_SHARE = 1 / 8  # of the range from black to the brightest level: how far noise reaches from a level
_RIPPLE_SHARE = 1 / 20  # of that range: how much an area may vary and still be one level
_FEW_VALUES = 16
_LARGEST_NUMBER = 47  # darker areas may be class numbers, and not levels that were chosen to be seen


def is_flat(values: np.ndarray, tolerance: int = 0) -> np.ndarray:
    """Marks the pixels whose 3 x 3 neighbourhood is of one value."""
    low, high = _extremes(values)
    return np.asarray(high <= low + tolerance)


def nearest_levels(values: np.ndarray, levels: np.ndarray) -> np.ndarray:
    """Each pixel's level, or -1 on a soft edge that merely passes through a level between two others."""
    nearest = levels[np.searchsorted((levels[1:] + levels[:-1]) / 2, values)]
    unsure = values < 0
    if len(levels) > 2:
        (low, high), margin = _extremes(values), np.diff(levels).min() / 4
        unsure |= (low < nearest - margin) & (high > nearest + margin) & (levels[0] < nearest) & (nearest < levels[-1])
    return np.where(unsure, -1, nearest)


def histogram(values: np.ndarray) -> dict[int, int]:
    found, counts = np.unique(values, return_counts=True)
    return dict(zip(found.tolist(), counts.tolist(), strict=True))


@dataclass
class Areas:
    """How many pixels have each value: in all, inside flat areas, and inside areas that ripple with noise."""

    pixels: Counter[int] = field(default_factory=Counter)
    flat: Counter[int] = field(default_factory=Counter)
    rippled: Counter[int] = field(default_factory=Counter)

    def add(self, values: np.ndarray, pixels: dict[int, int]) -> None:
        (low, high), brightest = _extremes(values), max(pixels)
        self.pixels.update({value: count for value, count in pixels.items() if value >= 0})
        self.flat.update(histogram(values[(low == high) & (low >= 0)]))
        if len(pixels) > _FEW_VALUES and 0 < brightest < 1 << 16:
            self.rippled.update(histogram(values[(high <= low + int(brightest * _RIPPLE_SHARE)) & (low >= 0)]))

    def are_blurred(self) -> bool:
        """Whether most values occur only along edges, other than as thin classes such as lines do."""
        on_edges = [value for value in self.pixels if value not in self.flat]
        if len(on_edges) < 3 or not self.flat or max(self.pixels) < _FEW_VALUES:
            return False
        if len(self.pixels) > 4 * _FEW_VALUES:
            return 2 * len(on_edges) > len(self.pixels)
        lie_between = min(self.flat) < min(on_edges) and max(on_edges) < max(self.flat)
        is_noise = len(on_edges) > 3 * len(self.flat) and max(self.pixels) > 2 * _LARGEST_NUMBER
        return 2 * len(on_edges) > len(self.pixels) and (lie_between or (is_noise and len(on_edges) > 8))

    def levels(self) -> list[int] | None:
        """The grey levels before the blurring, or None if they cannot be told apart."""
        brightest = max(self.pixels)
        reach = max(brightest * _NOISE_SHARE, _DRIFT)
        levels = _peaks(self.flat, [], _DRIFT, reach)
        if brightest < _FEW_VALUES or self._has_class_numbers() or (np.diff(sorted(levels)) < 0.75 * reach).any():
            return None
        levels = _peaks(self.rippled, levels, reach, reach)
        if not levels:
            return None
        if brightest > max(levels) + 2 * reach:  # thin lines have no inside
            bright = {value: count for value, count in self.pixels.items() if value > brightest - reach}
            levels.append(255 if brightest - reach < 255 <= brightest + reach else max(bright, key=bright.__getitem__))
        if self._has_thin_level(levels, reach):
            return None
        return sorted(0 if level <= _DRIFT else 255 if abs(level - 255) <= _DRIFT else level for level in levels)

    def _has_class_numbers(self) -> bool:
        """Whether two dark values that noise would mix up each fill much of the masks."""
        least = self.pixels.total() / 200
        filling = sorted(value for value, count in self.flat.items() if value <= _LARGEST_NUMBER and count > least)
        return bool((np.diff(filling) <= _DRIFT).any())

    def _has_thin_level(self, levels: list[int], reach: float) -> bool:
        """Whether the pixels that are far from all levels crowd around one value, as those of soft edges do not."""
        values, counts = np.array(list(self.pixels.items())).T
        gaps = abs(values[:, None] - levels).min(1)
        values, counts, gaps = (array[gaps > reach] for array in (values, counts, gaps))
        if counts.sum() < self.pixels.total() / 1000 or len(values) < _FEW_VALUES or gaps[counts.argmax()] < 2 * reach:
            return False
        return bool(counts[abs(values - values[counts.argmax()]) < reach / 2].sum() > 0.75 * counts.sum())


def _peaks(pixels: Counter[int], known: list[int], apart: float, reach: float) -> list[int]:
    """Adds the commonest values that are apart from the others. A rare one within a level's reach is its noise."""
    levels = list(known)
    for value, count in pixels.most_common():
        nearest = min(levels, key=lambda level: abs(level - value), default=None)
        if nearest is None or abs(nearest - value) > (apart if 100 * count > pixels[nearest] else reach):
            levels.append(value)
    return levels


def _extremes(values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The least and the greatest value of each pixel's 3 x 3 neighbourhood."""
    padded, found = np.pad(values, 1, "edge"), []
    for choose in (np.minimum, np.maximum):
        rows = choose(choose(padded[:-2], padded[1:-1]), padded[2:])
        found.append(choose(choose(rows[:, :-2], rows[:, 1:-1]), rows[:, 2:]))
    return found[0], found[1]
