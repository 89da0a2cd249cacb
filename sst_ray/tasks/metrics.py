"""Accuracy with its uncertainty, and whether one model is measurably better than another."""

from typing import Any

import numpy as np

_Z = 1.959964  # 95% of a normal distribution


def wilson_interval(right: float, count: int) -> list[float]:
    centre = (right + _Z**2 / 2) / (count + _Z**2)
    half = _Z * np.sqrt(right * (count - right) / count + _Z**2 / 4) / (count + _Z**2)
    return [max(0.0, float(centre - half)), min(1.0, float(centre + half))]


def standard_error(accuracy: float, count: int) -> float:
    low, high = wilson_interval(accuracy * count, count)
    return (high - low) / (2 * _Z)


def classification_metrics(guesses: np.ndarray, scores: np.ndarray, truth: np.ndarray) -> dict[str, Any]:
    """From each image's guessed class, the score of that guess, and the true class."""
    right = guesses == truth
    counts = np.bincount(truth)
    recalls = np.bincount(truth, right)[counts > 0] / counts[counts > 0]
    bins = np.minimum(scores * 10, 9).astype(int)
    return {
        "accuracy": float(right.mean()),
        "accuracy_interval": wilson_interval(right.sum(), len(right)),
        "balanced_accuracy": float(recalls.mean()),
        "calibration_error": float(np.abs(np.bincount(bins, right - scores)).sum() / len(right)),
        "images": len(right),
    }


def confusions(guesses: np.ndarray, truth: np.ndarray) -> list[list[int]]:
    """[true class, guessed class, images] for each pair that occurs."""
    pairs, counts = np.unique(np.stack([truth, guesses], 1), axis=0, return_counts=True)
    return np.column_stack([pairs, counts]).tolist()


def paired_gain(before: np.ndarray, after: np.ndarray) -> dict[str, Any]:
    """McNemar's exact test on which images each of two models got right, with an Agresti-Min interval."""
    won, lost, count = int((after & ~before).sum()), int((before & ~after).sum()), len(before)
    changed = won + lost
    steps = np.arange(1, min(won, lost) + 1)
    log_ways = np.concatenate([[0], np.cumsum(np.log((changed - steps + 1) / steps))])
    p_value = min(1.0, 2 * float(np.exp(log_ways - changed * np.log(2)).sum()))
    centre = (won - lost) / (count + 2)
    half = _Z * np.sqrt(changed + 1 - (won - lost) ** 2 / (count + 2)) / (count + 2)
    return {
        "accuracy": (won - lost) / count,
        "interval": [float(centre - half), float(centre + half)],
        "p_value": p_value,
        "measurable": p_value < 0.05,
    }


def brier_scores(scores: np.ndarray, truth: np.ndarray) -> np.ndarray:
    """Each image's squared error after calibration. On few images it ranks models more steadily than accuracy."""
    calibrated = tempered(scores, best_temperature(scores, truth))
    return np.square(calibrated).sum(1) - 2 * calibrated[np.arange(len(truth)), truth] + 1


def tempered(scores: np.ndarray, temperature: float) -> np.ndarray:
    logits = np.log(scores.clip(1e-37)) / temperature
    raised = np.exp(logits - logits.max(1, keepdims=True))
    return raised / raised.sum(1, keepdims=True)


def best_temperature(scores: np.ndarray, truth: np.ndarray) -> float:
    """The temperature that brings held-out scores nearest the truth.

    The error is squared, since log loss lets a few confident mistakes make every score timid. Targets are smoothed by
    one image's worth, so that a small sample with no mistakes does not give certainty.
    """
    scores, truth = scores[:: 1 + len(truth) // 5000], truth[:: 1 + len(truth) // 5000]
    trust = 1 - 1 / (len(truth) + 2)

    def loss(temperature: float) -> float:
        calibrated = tempered(scores, temperature)
        return float(np.square(calibrated).sum() - 2 * trust * calibrated[np.arange(len(truth)), truth].sum())

    coarse = min(np.geomspace(0.02, 20, 13), key=loss)
    return float(min(coarse * np.geomspace(0.6, 1.7, 13), key=loss))
