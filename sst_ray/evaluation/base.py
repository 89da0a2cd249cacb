"""A model's results on labelled images that it was not trained on, whatever the task."""

from typing import Any, Protocol, Self

import numpy as np


class Evaluation(Protocol):
    @property
    def value(self) -> float:
        """The task's main metric."""

    @property
    def error(self) -> float:
        """Its standard error."""

    def best_temperature(self) -> float:
        """What the logits should be divided by to give calibrated scores."""

    def figures(self, temperature: float) -> dict[str, Any]:
        """All metrics, with the main one's 95% interval and the number of images."""

    def estimate(self, temperature: float) -> dict[str, Any]:
        """The figures, where these images also chose the model. The metric is None if they are too few."""

    def grouped(self, groups: np.ndarray) -> Self:
        """With the images that share a number counting as one."""

    def beats(self, other: Self, by_errors: float = 0) -> bool:
        """Whether these results are better, by that many standard errors."""

    def gain_over(self, other: Self) -> dict[str, Any]:
        """The paired difference in the main metric, with its interval and p-value."""
