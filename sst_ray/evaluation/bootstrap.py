"""Metrics that follow from sums over images, such as mean IoU, with intervals from resampling the images."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy.special import stdtrit

from sst_ray.evaluation.metrics import LEAST_EVALUATED
from sst_ray.evaluation.scales import Scale

_DRAWS = 1000


class AdditiveMetrics(ABC):
    """Each image gives a vector of statistics, and the metrics of a set are functions of their sum."""

    scale: Scale  # of the main metric

    @abstractmethod
    def main_metric(self, sums: np.ndarray) -> np.ndarray:
        """Of each vector along the last axis."""

    def other_metrics(self, sums: np.ndarray) -> dict[str, Any]:
        return {}


@dataclass
class BootstrapEvaluation:
    """An `Evaluation`. Pixels of one image are not independent, so whole images are resampled."""

    metrics: AdditiveMetrics
    statistics: np.ndarray  # a row for each image

    @property
    def value(self) -> float:
        return float(self.metrics.main_metric(self.statistics.sum(0)))

    @property
    def error(self) -> float:
        return float(self._resampled().std())

    def best_temperature(self) -> float:
        return 1.0

    def figures(self, temperature: float = 1.0) -> dict[str, Any]:
        metric = self.metrics.scale.key
        return {
            metric: self.value,
            f"{metric}_interval": np.quantile(self._resampled(), [0.025, 0.975]).tolist(),
            **self.metrics.other_metrics(self.statistics.sum(0)),
            "images": len(self.statistics),
        }

    def estimate(self, temperature: float = 1.0) -> dict[str, Any]:
        """Resampling a few images understates their spread, so the interval is Student's."""
        count, scale = len(self.statistics), self.metrics.scale
        if count < LEAST_EVALUATED:
            return {scale.key: None, "images": count}
        error = self.error * (count / (count - 1)) ** 0.5
        ends = self.value + error * stdtrit(count - 1, np.array([0.025, 0.975]))
        return self.figures() | {f"{scale.key}_interval": ends.clip(0, scale.most).tolist()}

    def grouped(self, groups: np.ndarray) -> "BootstrapEvaluation":
        _, numbers, sizes = np.unique(groups, return_inverse=True, return_counts=True)
        means = np.zeros((len(sizes), self.statistics.shape[1]))
        np.add.at(means, numbers, self.statistics / sizes[numbers, None])
        return BootstrapEvaluation(self.metrics, means)

    def beats(self, other: "BootstrapEvaluation", by_errors: float = 0) -> bool:
        lead = self.metrics.scale.sign * (self.value - other.value)
        return bool(lead > by_errors * (self._resampled() - other._resampled()).std())

    def gain_over(self, other: "BootstrapEvaluation") -> dict[str, Any]:
        changes, count = self._resampled() - other._resampled(), len(self.statistics)
        # A handful of images can all agree by chance, which resampling them cannot show.
        p_value = min(1.0, 2 * max(0.5**count, 1 / _DRAWS / 2, min((changes <= 0).mean(), (changes >= 0).mean())))
        return {
            self.metrics.scale.key: self.value - other.value,
            "interval": np.quantile(changes, [0.025, 0.975]).tolist(),
            "p_value": float(p_value),
            "measurable": bool(p_value < 0.05),
        }

    def _resampled(self) -> np.ndarray:
        """The same draws for every model, so that differences are paired."""
        count = len(self.statistics)
        draws = np.random.default_rng(0).multinomial(count, [1 / count] * count, _DRAWS)
        return self.metrics.main_metric(draws @ self.statistics)
