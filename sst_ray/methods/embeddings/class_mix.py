"""Estimates the class mix, the share of a stream that each class has, and aligns pseudo-labels to it."""

import torch
import torch.nn.functional as F

_MOST_BOOST = 8.0
_ERROR_NOISE, _SAMPLING_NOISE = 2.0, 0.5


def estimate_mix(counts: torch.Tensor, error_rate: float, labels: torch.Tensor) -> torch.Tensor:
    """From the images that a model gives to each class, about how often it errs, and the labels of each class.

    A model fitted to few labels favours some classes by chance. Shares that differ by no more than that explains are
    taken as even, and the others are shrunk towards even, the less the further they are from it (James-Stein).
    """
    classes, images = len(counts), counts.sum()
    excess = (counts + 1) / (images + classes) * classes - 1
    chance = _ERROR_NOISE * error_rate * (1 / labels.clamp(min=1)).mean() + _SAMPLING_NOISE * (classes - 1) / images
    kept = (1 - (chance / excess.square().mean()) ** 2).clamp(min=0)
    return (1 + kept * excess) / classes


def align_to_mix(scores: torch.Tensor, mix: torch.Tensor | None) -> torch.Tensor:
    """Scores that sum to 1 for each image and, if one is given, to about the mix for each class (Sinkhorn)."""
    scores, boost = F.normalize(scores, p=1, dim=1, eps=1e-30), torch.ones(scores.shape[1])
    if mix is None:
        return scores
    for _ in range(5):
        mass = boost * (scores.T @ (1 / (scores @ boost)))
        boost = (boost * mix * len(scores) / mass.clamp(min=1e-9)).clamp(1 / _MOST_BOOST, _MOST_BOOST)
    return F.normalize(scores * boost, p=1, dim=1)
