"""The pixel tasks by name, and their scores with uncertainty."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy.special import stdtrit

from sst_ray.evaluation.metrics import LEAST_JUDGES
from sst_ray.evaluation.scales import SCALES
from sst_ray.models.description import Description
from sst_ray.tasks.normals import Normals
from sst_ray.tasks.pixel_task import PixelTask
from sst_ray.tasks.segment import Segment

_DRAWS = 1000


def task_of(description: Description, as_in_paper: bool = False) -> PixelTask:
    if description.task == "segment":
        return Segment(description.classes, balance=0 if as_in_paper else 0.4)
    return Normals(description.classes, squared=as_in_paper)


@dataclass
class PixelStatistics:
    """A model's results on labelled images. Pixels of one image are not independent, so whole images are resampled."""

    task: PixelTask
    tallies: np.ndarray  # one for each image

    @property
    def value(self) -> float:
        return float(self.task.score(self.tallies.sum(0)))

    @property
    def error(self) -> float:
        return float(self._resampled().std())

    def best_temperature(self) -> float:
        return 1.0

    def figures(self, temperature: float = 1.0) -> dict[str, Any]:
        metric = self.task.metric
        return {
            metric: self.value,
            f"{metric}_interval": np.quantile(self._resampled(), [0.025, 0.975]).tolist(),
            **self.task.metrics(self.tallies.sum(0)),
            "images": len(self.tallies),
        }

    def estimate(self, temperature: float = 1.0) -> dict[str, Any]:
        """Resampling a few images understates their spread, so the interval is Student's."""
        count, scale = len(self.tallies), SCALES[self.task.metric]
        if count < LEAST_JUDGES:
            return {scale.key: None, "images": count}
        error = self.error * (count / (count - 1)) ** 0.5
        ends = self.value + error * stdtrit(count - 1, np.array([0.025, 0.975]))
        most = 1 if scale.sign > 0 else 180
        return self.figures() | {f"{scale.key}_interval": ends.clip(0, most).tolist()}

    def grouped(self, groups: np.ndarray) -> "PixelStatistics":
        _, numbers, sizes = np.unique(groups, return_inverse=True, return_counts=True)
        means = np.zeros((len(sizes), self.tallies.shape[1]))
        np.add.at(means, numbers, self.tallies / sizes[numbers, None])
        return PixelStatistics(self.task, means)

    def beats(self, other: "PixelStatistics", by_errors: float = 0) -> bool:
        lead = SCALES[self.task.metric].sign * (self.value - other.value)
        return bool(lead > by_errors * (self._resampled() - other._resampled()).std())

    def gain_over(self, other: "PixelStatistics") -> dict[str, Any]:
        changes, count = self._resampled() - other._resampled(), len(self.tallies)
        # A handful of images can all agree by chance, which resampling them cannot show.
        p_value = min(1.0, 2 * max(0.5**count, 1 / _DRAWS / 2, min((changes <= 0).mean(), (changes >= 0).mean())))
        return {
            self.task.metric: self.value - other.value,
            "interval": np.quantile(changes, [0.025, 0.975]).tolist(),
            "p_value": float(p_value),
            "measurable": bool(p_value < 0.05),
        }

    def _resampled(self) -> np.ndarray:
        """The same draws for every model, so that differences are paired."""
        count = len(self.tallies)
        return self.task.score(np.random.default_rng(0).multinomial(count, [1 / count] * count, _DRAWS) @ self.tallies)
