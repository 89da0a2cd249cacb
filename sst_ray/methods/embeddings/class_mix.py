"""Estimates the class mix, the share of a stream that each class has, and aligns pseudo-labels to it."""

import torch
import torch.nn.functional as F

_MOST_BOOST, _SINKHORN_STEPS = 1000.0, 20
_ERROR_NOISE, _SAMPLING_NOISE = 2.0, 0.5


def shares_of(counts: torch.Tensor) -> torch.Tensor:
    return (counts + 1) / (counts.sum() + len(counts))


def unevenness(shares: torch.Tensor) -> float:
    """The shares' variance, relative to their mean."""
    return float((shares * len(shares) - 1).square().mean())


def beyond_chance(shares: torch.Tensor, chance: float) -> float:
    """The part of their unevenness to believe, if an even stream would show `chance` of it (James-Stein)."""
    return max(0.0, 1 - (chance / max(unevenness(shares), 1e-12)) ** 2)


def estimate_mix(counts: torch.Tensor, error_rate: float, labels: torch.Tensor) -> torch.Tensor:
    """From the images that a network gives to each class, about how often it errs, and the labels of each class.

    A model fitted to few labels favours some classes by chance, so shares are shrunk towards even.
    """
    classes, shares = len(counts), shares_of(counts)
    chance = (
        _ERROR_NOISE * error_rate * (1 / labels.clamp(min=1)).mean() + _SAMPLING_NOISE * (classes - 1) / counts.sum()
    )
    return torch.full_like(shares, 1 / classes).lerp(shares, beyond_chance(shares, float(chance)))


def align_to_mix(scores: torch.Tensor, mix: torch.Tensor | None) -> torch.Tensor:
    """Scores that sum to 1 for each image and, if one is given, to about the mix for each class (Sinkhorn)."""
    scores, boost = F.normalize(scores, p=1, dim=1, eps=1e-30) + 1e-12, torch.ones(scores.shape[1])
    if mix is None:
        return scores
    for _ in range(_SINKHORN_STEPS):
        mass = boost * (scores.T @ (1 / (scores @ boost)))
        boost = (boost * mix * len(scores) / mass.clamp(min=1e-9)).clamp(1 / _MOST_BOOST, _MOST_BOOST)
    return F.normalize(scores * boost, p=1, dim=1)
