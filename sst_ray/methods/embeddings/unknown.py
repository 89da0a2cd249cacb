"""Fits the detector of images that have no class: the residual of PCA (Wang et al. 2022, ViM), and a discriminant."""

import torch
import torch.nn.functional as F

from sst_ray.evaluation.validation import Labels
from sst_ray.methods.embeddings.linear import Projection, fit_discriminant
from sst_ray.models.unknown_detector import UnknownDetector

_MOST_RANK, _MOST_FITTED, _MOST_CHECKED = 128, 1000, 500
_FALSE_ALARMS = 0.015  # of each of its two tests, among the task's own images
_LEAST_DEVIATIONS = 2.5  # above the mean, for a limit that few images set
_LEAST_CHECKED, _LEAST_LEFT_OUT = 4, 20
_LEFT_OUT_SHRINK = 0.3


def fit_detector(
    labelled: torch.Tensor, labels: Labels, related: torch.Tensor, left_out: torch.Tensor, groups: list[slice]
) -> UnknownDetector | None:
    """From embeddings of the labelled images, and samples of the stream's. Each group of columns counts alike.

    The limits are set on images that it was not fitted to. With too few labels for that, there is no detector.
    """
    labelled, related, left_out = labelled.float(), related.float(), left_out.float()
    checked = related[1::2][:_MOST_CHECKED]
    fitted = related[::2][: _MOST_FITTED // 2]
    distinct = (torch.arange(len(labelled)) if labels.groups is None else labels.groups).unique(return_inverse=True)[1]
    if distinct.max() + 1 < _LEAST_CHECKED:
        return None
    halves = [distinct % 2 == side for side in (0, 1)]  # near-copies stay together

    def subspace(kept: torch.Tensor) -> UnknownDetector:
        own = labelled[kept]
        return _subspace(torch.cat([own[:: 1 + 2 * len(own) // _MOST_FITTED], fitted]), groups)

    detector = subspace(torch.ones(len(labelled), dtype=torch.bool))
    held_out = torch.cat([subspace(~held).residuals(labelled[held]) for held in halves])
    sets = [held_out, *([detector.residuals(checked)] if len(checked) >= _LEAST_CHECKED else [])]
    detector.most_residual.fill_(max(_limit(each.clamp(min=1e-12).log()) for each in sets)).exp_()
    if min(len(left_out), len(related)) >= _LEAST_LEFT_OUT:
        both = torch.cat([related, left_out])
        projection, sides = Projection.of(both, groups), (torch.arange(len(both)) >= len(related)).long()
        head = fit_discriminant(projection(both), F.one_hot(sides).float(), _LEFT_OUT_SHRINK)
        head = projection.absorbed(head, labelled.shape[1])
        weight = head.weight[:, 1] - head.weight[:, 0]
        detector.left_out_weight.copy_(weight)
        detector.left_out_bias.fill_(-max(_limit(labelled @ weight), float(head.bias[0] - head.bias[1])))
    return detector


def _subspace(embeddings: torch.Tensor, groups: list[slice]) -> UnknownDetector:
    detector = UnknownDetector(embeddings.shape[1], max(1, min(_MOST_RANK, min(embeddings.shape) // 2)))
    detector.centre.copy_(embeddings.mean(0))
    for group in groups:
        detector.scale[group] = (embeddings[:, group].var(0).sum() + 1e-9).rsqrt()
    points = (embeddings - detector.centre) * detector.scale
    vectors = torch.linalg.eigh(points @ points.T).eigenvectors[:, -len(detector.basis) :]
    detector.basis.copy_(F.normalize(vectors.T @ points, eps=1e-3))
    return detector


def _limit(scores: torch.Tensor) -> float:
    return float(torch.maximum(scores.quantile(1 - _FALSE_ALARMS), scores.mean() + _LEAST_DEVIATIONS * scores.std()))
