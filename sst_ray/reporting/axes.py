"""A chart's axis: its tick marks, and the position of each value."""

import math
from collections.abc import Iterable
from dataclasses import dataclass


@dataclass(frozen=True)
class Axis:
    ticks: list[float]  # round values, from the least to the most that the axis holds
    start: float
    end: float

    @classmethod
    def over(cls, values: Iterable[float], start: float, end: float, steps: int = 5) -> "Axis":
        """An axis drawn from `start` to `end` that holds the values in about that many steps."""
        low, *_, high = sorted(2 * list(values))
        rough = (high - low or abs(high) or 1) / steps
        unit = 10 ** math.floor(math.log10(rough))
        step = next(unit * factor for factor in (1, 2, 5, 10) if unit * factor >= rough)
        first = math.floor(round(low / step, 9))
        last = max(first + 1, math.ceil(round(high / step, 9)))
        return cls([round(number * step, 12) for number in range(first, last + 1)], start, end)

    def __call__(self, value: float) -> float:
        share = (value - self.ticks[0]) / (self.ticks[-1] - self.ticks[0])
        return round(self.start + share * (self.end - self.start), 1)
