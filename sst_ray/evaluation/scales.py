"""How a metric is read: which way is better, and how it is written."""

from typing import NamedTuple


class Scale(NamedTuple):
    """By default that of a share, which is shown as a percentage."""

    key: str  # of the metric in a summary
    title: str
    sign: int = 1  # 1 if more is better
    factor: int = 100
    unit: str = "%"
    difference_unit: str = "points"
    most: float = 1

    def show(self, value: float | None, digits: str = ".1f") -> str:
        return "-" if value is None else f"{value * self.factor:{digits}}{self.unit}"

    def change(self, value: float) -> str:
        return f"{value * self.factor:+.1f}"
