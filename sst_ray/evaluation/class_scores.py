"""The `Evaluation` of a classifier."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from sst_ray.evaluation import metrics

# Of the held-out labels: folds share their training images, and a head's settings are chosen on the same folds.
_EFFECTIVE_SHARE = 0.85
_MOST_UNVALIDATED = 0.1  # the share of the classes that may have too few labels to hold one out


@dataclass(frozen=True)
class ClassScores:
    """A model's scores for labelled images that it was not trained on."""

    scores: np.ndarray
    truth: np.ndarray
    places: np.ndarray | None = None  # which images of the set these are, if not all
    groups: np.ndarray | None = None  # near-copies share a number, and count once
    mix: np.ndarray | None = None  # the share that each class is to count for, if not its own
    unvalidated_classes: int = 0  # those with too few labels to hold one out
    trained_share: float = 1.0  # of an image's class, the share of the labels that the model which scored it had

    def __len__(self) -> int:
        return len(self.truth)

    def where(self, places: np.ndarray) -> "ClassScores":
        """Only the images that are at these places of the set."""
        own = np.arange(len(self)) if self.places is None else self.places
        kept = np.isin(own, places)
        groups = None if self.groups is None else self.groups[kept]
        return replace(self, scores=self.scores[kept], truth=self.truth[kept], places=own[kept], groups=groups)

    def shared_with(self, other: "ClassScores") -> "ClassScores":
        """Only the images that both have scores for."""
        return self if other.places is None else self.where(other.places)

    def grouped(self, groups: np.ndarray) -> "ClassScores":
        return replace(self, groups=groups)

    def mixed(self, mix: np.ndarray | None) -> "ClassScores":
        """With the images weighted so that the classes have these shares."""
        return replace(self, mix=mix)

    @cached_property
    def _group_weights(self) -> np.ndarray:
        return np.ones(len(self)) if self.groups is None else 1 / np.bincount(self.groups)[self.groups]

    @cached_property
    def _counts(self) -> np.ndarray:
        """Each image's weight, scaled so that they add up to the effective sample size."""
        weights = self._group_weights
        if self.mix is not None:
            weights = weights * self.mix[self.truth] / np.bincount(self.truth, weights)[self.truth]
        return weights * (metrics.effective_count(weights, self.groups) / weights.sum())

    @property
    def _losses(self) -> np.ndarray:
        return metrics.brier_scores(metrics.tempered(self.scores, self.best_temperature()), self.truth)

    @property
    def loss(self) -> float:
        return float(np.average(self._losses, weights=self._counts)) if len(self) else 0.0

    def beats(self, other: "ClassScores", by_errors: float = 0) -> bool:
        """Whether the Brier score is lower, by that many standard errors."""
        mine, theirs = self.shared_with(other), other.shared_with(self)
        if not len(mine):
            return False
        leads, counts = theirs._losses - mine._losses, mine._counts
        lead, count = np.average(leads, weights=counts), counts.sum()
        # A few images may agree by chance, so the variance gets a pseudo-count.
        variance = (counts @ (leads - lead) ** 2 + 0.25) / count
        return bool(lead > by_errors * (variance / count) ** 0.5)

    @property
    def right(self) -> np.ndarray:
        return self.scores.argmax(1) == self.truth

    def figures(self, temperature: float) -> dict[str, Any]:
        confidence = metrics.tempered(self.scores, temperature).max(1)
        found = metrics.classification_metrics(self.scores.argmax(1), confidence, self.truth, self._counts)
        return found | {"images": round(self._group_weights.sum())}

    def estimate(self, temperature: float) -> dict[str, Any]:
        images = round(self._group_weights.sum())
        if images < metrics.LEAST_EVALUATED or self.unvalidated_classes > _MOST_UNVALIDATED * self.scores.shape[1]:
            return {"accuracy": None, "images": images}
        count = self._counts.sum() * _EFFECTIVE_SHARE
        low, high = metrics.wilson_interval(self.value * count, count)
        # The delivered model has had all the labels, and errors fall at most about as fast as labels grow.
        return self.figures(temperature) | {"accuracy_interval": [low, 1 - (1 - high) * self.trained_share]}

    @property
    def value(self) -> float:
        return float(np.average(self.right, weights=self._counts))

    @property
    def error(self) -> float:
        return metrics.standard_error(self.value, self._counts.sum())

    def best_temperature(self) -> float:
        return metrics.best_temperature(self.scores, self.truth, self._group_weights) if len(self) else 1.0

    def gain_over(self, other: "ClassScores") -> dict[str, Any]:
        mine = self.shared_with(other)
        return metrics.paired_gain(other.shared_with(self).right, mine.right, mine._counts)
