"""Each task's main metric: which way is better, and how it is written."""

from typing import NamedTuple


class Scale(NamedTuple):
    key: str
    title: str
    sign: int  # 1 if more is better
    factor: int
    unit: str
    difference_unit: str

    def show(self, value: float | None, digits: str = ".1f") -> str:
        return "-" if value is None else f"{value * self.factor:{digits}}{self.unit}"

    def change(self, value: float) -> str:
        return f"{value * self.factor:+.1f}"


SCALES = {
    scale.key: scale
    for scale in (
        Scale("accuracy", "Accuracy", 1, 100, "%", "points"),
        Scale("miou", "Mean IoU", 1, 100, "%", "points"),
        Scale("mean_angle", "Mean angle", -1, 1, "°", "degrees"),
    )
}
METRIC_OF_TASK = {"classify": "accuracy", "segment": "miou", "normals": "mean_angle"}
