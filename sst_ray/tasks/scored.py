"""A classifier's results."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from sst_ray.tasks import metrics


@dataclass
class Scored:
    """A model's scores for labelled images that it was not trained on."""

    scores: np.ndarray
    truth: np.ndarray
    places: np.ndarray | None = None  # which images of the set these are, if not all

    def like(self, other: "Scored") -> "Scored":
        """Only the images that both have scores for."""
        if other.places is None or self.places is not None:
            return self
        return Scored(self.scores[other.places], self.truth[other.places], other.places)

    def beats(self, other: "Scored", by_errors: float = 0) -> bool:
        """Whether these scores are nearer the truth, by that many standard errors."""
        mine, theirs = self.like(other), other.like(self)
        lead = metrics.brier_scores(theirs.scores, theirs.truth) - metrics.brier_scores(mine.scores, mine.truth)
        variance = lead.var() + 0.25 / len(lead)  # a few images may agree by chance, so one that does not is imagined
        return bool(lead.mean() > by_errors * (variance / len(lead)) ** 0.5)

    @property
    def right(self) -> np.ndarray:
        return self.scores.argmax(1) == self.truth

    def figures(self, temperature: float) -> dict[str, Any]:
        confidence = metrics.tempered(self.scores, temperature).max(1)
        return metrics.classification_metrics(self.scores.argmax(1), confidence, self.truth)

    @property
    def value(self) -> float:
        return float(self.right.mean())

    @property
    def error(self) -> float:
        return metrics.standard_error(self.value, len(self.truth))

    def best_temperature(self) -> float:
        return metrics.best_temperature(self.scores, self.truth)

    def gain_over(self, other: "Scored") -> dict[str, Any]:
        return metrics.paired_gain(other.like(self).right, self.like(other).right)
