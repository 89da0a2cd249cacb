"""Masks that were saved as JPEG or resized with smoothing: which grey levels they had, and which each pixel had.

The values of classes fill areas. Those that noise and smoothing add lie only along edges.
"""

from collections import Counter
from dataclasses import dataclass, field

import numpy as np

DRIFT = 6  # how far JPEG may move the level of a whole area
_SMOOTH_SHARE = 1 / 25  # of the brightest value: how much an area may vary and still be one level
_NOISE_SHARE = 1 / 8  # of the brightest value: how far noise reaches from a level
_OVERSHOOT = 0.2  # of the height of an edge
_WHITE, _LIGHT_GREY = 255, 150


def is_flat(values: np.ndarray) -> np.ndarray:
    """Marks the pixels whose 3 x 3 neighbourhood is of one value."""
    low, high = _extremes(values, values)
    return np.asarray(high == low)


def nearest_levels(values: np.ndarray, levels: np.ndarray) -> np.ndarray:
    """Each pixel's level, or -1 on a soft edge that merely passes through a level between two others."""
    nearest = levels[np.searchsorted((levels[1:] + levels[:-1]) / 2, values)]
    unsure = values < 0
    if len(levels) > 2:
        (low, high), margin = _extremes(values, values), np.diff(levels).min() / 2
        unsure |= (low < nearest - margin) & (high > nearest + margin)
    return np.where(unsure, -1, nearest)


def histogram(values: np.ndarray) -> dict[int, int]:
    if values.size and values.min() >= 0 and values.max() < 1 << 16:  # counting is several times faster than sorting
        counts = np.bincount(values.ravel())
        found, counts = np.flatnonzero(counts), counts[counts > 0]
    else:
        found, counts = np.unique(values, return_counts=True)
    return dict(zip(found.tolist(), counts.tolist(), strict=True))


@dataclass
class Areas:
    """How many pixels have each value, by what is around them."""

    pixels: Counter[int] = field(default_factory=Counter)
    flat: Counter[int] = field(default_factory=Counter)  # among pixels of the same value
    smooth: Counter[int] = field(default_factory=Counter)  # among pixels of nearly the same value
    sharp: Counter[int] = field(default_factory=Counter)  # beside just one other value, as in a sharp line
    peaks: Counter[tuple[int, int]] = field(default_factory=Counter)  # the top or foot of an edge, with its height

    def add(self, values: np.ndarray, pixels: dict[int, int]) -> None:
        self.pixels.update({value: count for value, count in pixels.items() if value >= 0})
        low, high = _extremes(values, values)
        self.flat.update(histogram(values[(low == high) & (low >= 0)]))
        tolerance = max(1, int(max(pixels) * _SMOOTH_SHARE))
        self.smooth.update(histogram(values[(high <= low + tolerance) & (low >= 0)]))
        down, across = np.nonzero(low < high)
        padded = np.pad(values, 1, "edge")
        around = np.stack([padded[down + step // 3, across + step % 3] for step in range(9)])
        is_sharp = ((around == low[down, across]) | (around == high[down, across])).all(0)
        self.sharp.update(histogram(around[4, is_sharp]))
        low, high = _extremes(low, high)
        is_peak = ((values == low) | (values == high)) & (high > low + 4 * tolerance) & (low >= 0)
        peaks = histogram((values[is_peak].astype(np.int64) << 32) + (high - low)[is_peak])
        self.peaks.update({divmod(peak, 1 << 32): count for peak, count in peaks.items()})

    def are_blurred(self) -> bool:
        """Whether most values occur mainly where three or more meet, as those of areas and sharp lines do not."""
        mixed = [value for value, count in self.pixels.items() if 4 * (self.flat[value] + self.sharp[value]) < count]
        return bool(self.flat) and len(mixed) > max(3, len(self.pixels) / 2)

    def levels(self, count: int = 0) -> list[int] | None:
        """The grey levels before the blurring, or None unless they explain the masks or are the known `count`."""
        levels = self.levels_of_areas()
        if not levels or self._has_class_numbers():
            return None
        if levels == [0] and (_LIGHT_GREY if count == 2 else 0.9 * _WHITE) < max(self.pixels) <= _WHITE:
            levels.append(_WHITE)  # thin lines have no inside
        if len(levels) < 2 or np.diff(levels).min() < max(2 * DRIFT, levels[-1] * _NOISE_SHARE * 0.75):
            return None
        return levels if len(levels) == count or not self._has_thin_level(levels) else None

    def levels_of_areas(self) -> list[int]:
        """The commonest values inside areas. A rare one within the reach of another is its noise."""
        reach = max(self.pixels) * _NOISE_SHARE
        apart = max(DRIFT, max(self.pixels) * _SMOOTH_SHARE)
        levels: list[int] = []
        for value, count in self.smooth.most_common():
            nearest = min(levels, key=lambda level: abs(level - value), default=None)
            is_apart = nearest is None or abs(nearest - value) > (apart if 50 * count > self.smooth[nearest] else reach)
            band = range(value - DRIFT, value + DRIFT + 1)
            if is_apart and 10 * sum(self.smooth[near] for near in band) > sum(self.pixels[near] for near in band):
                levels.append(value)
        return sorted(0 if level <= 2 else _WHITE if abs(level - _WHITE) <= DRIFT else level for level in levels)

    def _has_class_numbers(self) -> bool:
        """Whether two dark values that noise would mix up each fill much of the masks."""
        filling = [value for value in range(2 * DRIFT) if self.flat[value] > self.pixels.total() / 40]
        return len(filling) > 1

    def _has_thin_level(self, levels: list[int]) -> bool:
        """Whether many edges end at no level. Smoothing leaves white lines light grey, which is allowed for."""
        if not self.peaks:
            return False
        (values, heights), counts = np.array(list(self.peaks)).T, np.array(list(self.peaks.values()))
        is_stray = (
            abs(values[:, None] - levels).min(1) > np.maximum(_OVERSHOOT * heights, levels[-1] * _NOISE_SHARE) + 2
        )
        if levels == [0, _WHITE]:
            return bool(
                20 * counts[is_stray & (values < _LIGHT_GREY)].sum() > counts[values > _WHITE * _NOISE_SHARE].sum()
            )
        return bool(200 * counts[is_stray].sum() > counts.sum())


def _extremes(low: np.ndarray, high: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The least of `low` and the greatest of `high` in each pixel's 3 x 3 neighbourhood."""
    found = []
    for values, choose in ((low, np.minimum), (high, np.maximum)):
        padded = np.pad(values, 1, "edge")
        rows = choose(choose(padded[:-2], padded[1:-1]), padded[2:])
        found.append(choose(choose(rows[:, :-2], rows[:, 1:-1]), rows[:, 2:]))
    return found[0], found[1]
