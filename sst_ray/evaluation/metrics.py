"""Accuracy with its uncertainty, and whether one model is measurably better than another."""

from typing import Any

import numpy as np
from scipy.special import betainc, ndtri

from sst_ray.evaluation.scales import Scale

_Z = 1.959964  # 95% of a normal distribution
LEAST_EVALUATED = 10  # images that also chose the model; with fewer, no figure is given
_ALWAYS_ALLOWED = 0.75  # as a mean score; below it, the mistakes themselves set the temperature
_UNEVEN = 1.25  # the commonest class over the rarest


def wilson_interval(right: float, count: float) -> list[float]:
    centre = (right + _Z**2 / 2) / (count + _Z**2)
    half = _Z * np.sqrt(max(0, right * (count - right)) / count + _Z**2 / 4) / (count + _Z**2)
    return [max(0.0, float(centre - half)), min(1.0, float(centre + half))]


def after_choosing(figures: dict[str, Any], scale: Scale, models: int) -> dict[str, Any]:
    """The figures of the best of so many models, whose interval reaches further on its worse side (Bonferroni)."""
    metric = scale.key
    if (value := figures[metric]) is None:
        return figures
    ends, worse = list(figures[f"{metric}_interval"]), int(scale.sign < 0)
    ends[worse] = max(0.0, value + (ends[worse] - value) * float(ndtri(0.025 / models) / ndtri(0.025)))
    return figures | {f"{metric}_interval": ends}


def effective_count(weights: np.ndarray, groups: np.ndarray | None = None) -> float:
    """The number of independent images of equal weight that would be as exact (Kish)."""
    totals = weights if groups is None else np.bincount(groups, weights)
    return float(totals.sum() ** 2 / np.square(totals).sum())


def standard_error(accuracy: float, count: float) -> float:
    low, high = wilson_interval(accuracy * count, count)
    return (high - low) / (2 * _Z)


def classification_metrics(
    predicted: np.ndarray, scores: np.ndarray, truth: np.ndarray, weights: np.ndarray | None = None
) -> dict[str, Any]:
    """From each image's predicted class, its score, and the true class."""
    right, weights = predicted == truth, np.ones(len(truth)) if weights is None else weights
    totals, accuracy = np.bincount(truth, weights), float(np.average(right, weights=weights))
    recalls = np.bincount(truth, right * weights)[totals > 0] / totals[totals > 0]
    bins, count = np.minimum(scores * 10, 9).astype(int), effective_count(weights)
    return {
        "accuracy": accuracy,
        "accuracy_interval": wilson_interval(accuracy * count, count),
        "balanced_accuracy": float(recalls.mean()),
        "commonest_class_accuracy": float(totals.max() / totals.sum()),
        "uneven": any(each.max() > _UNEVEN * each[each > 0].min() for each in (totals, np.bincount(truth))),
        "calibration_error": float(np.abs(np.bincount(bins, (right - scores) * weights)).sum() / weights.sum()),
        "images": len(right),
    }


def confusions(predicted: np.ndarray, truth: np.ndarray) -> list[list[int]]:
    """[true class, predicted class, images] for each pair that occurs."""
    pairs, counts = np.unique(np.stack([truth, predicted], 1), axis=0, return_counts=True)
    return np.column_stack([pairs, counts]).tolist()


def paired_gain(before: np.ndarray, after: np.ndarray, counts: np.ndarray | None = None) -> dict[str, Any]:
    """McNemar's exact test on which images each of two models got right, with an Agresti-Min interval.

    `counts` are the images' weights, which add up to the effective sample size.
    """
    counts = np.ones(len(before)) if counts is None else counts
    won, lost, count = (float(part.sum()) for part in (counts[after & ~before], counts[before & ~after], counts))
    changed = won + lost
    p_value = min(1.0, 2 * float(betainc(max(won, lost), min(won, lost) + 1, 0.5))) if changed else 1.0
    centre = (won - lost) / (count + 2)
    half = _Z * np.sqrt(changed + 1 - (won - lost) ** 2 / (count + 2)) / (count + 2)
    return {
        "accuracy": (won - lost) / count,
        "interval": [float(centre - half), float(centre + half)],
        "p_value": p_value,
        "measurable": p_value < 0.05,
    }


def brier_scores(scores: np.ndarray, truth: np.ndarray) -> np.ndarray:
    """Each image's squared error. On few images it ranks calibrated models more steadily than accuracy."""
    return np.square(scores).sum(1) - 2 * scores[np.arange(len(truth)), truth] + 1


def tempered(scores: np.ndarray, temperature: float) -> np.ndarray:
    """Temperature scaling (Guo et al. 2017), from probabilities."""
    logits = np.log(scores.clip(1e-37)) / temperature
    raised = np.exp(logits - logits.max(1, keepdims=True))
    return raised / raised.sum(1, keepdims=True)


def best_temperature(scores: np.ndarray, truth: np.ndarray, weights: np.ndarray | None = None) -> float:
    """The temperature that brings held-out scores nearest the truth. An image with weight 1 counts once.

    The error is squared, since log loss lets a few confident mistakes lower every score. A small sample with no
    mistakes would give certainty, so the mean score is kept under the accuracy that Laplace's rule expects.
    """
    weights = np.ones(len(truth)) if weights is None else weights
    scores, truth, weights = (part[:: 1 + len(truth) // 5000] for part in (scores, truth, weights))
    most = max((weights @ (scores.argmax(1) == truth) + 1) / (weights.sum() + 2), _ALWAYS_ALLOWED)

    def loss(temperature: float) -> tuple[float, float]:
        calibrated = tempered(scores, temperature)
        excess = np.average(calibrated.max(1), weights=weights) - most
        return max(0.0, float(excess)), float(weights @ brier_scores(calibrated, truth))

    coarse = min(np.geomspace(0.02, 20, 13), key=loss)
    return float(min(coarse * np.geomspace(0.6, 1.7, 13), key=loss))
