"""Losses between the embeddings (images, width) of two views of the same batch."""

import torch
import torch.nn.functional as F

_BARLOW_SCALE, _BARLOW_REDUNDANCY = 0.025, 0.0051
_SIMCLR_TEMPERATURE = 0.2


def barlow(first: torch.Tensor, second: torch.Tensor) -> torch.Tensor:
    """Zbontar et al. 2021. The cross-correlation is never formed: its norm follows from two small Gram matrices."""
    first, second = _standardised(first), _standardised(second)
    diagonal = (first * second).sum(0)
    squares = (first @ first.T * (second @ second.T)).sum()
    return _BARLOW_SCALE * ((1 - diagonal).square().sum() + _BARLOW_REDUNDANCY * (squares - diagonal.square().sum()))


def simclr(first: torch.Tensor, second: torch.Tensor) -> torch.Tensor:
    """Chen et al. 2020: each view must pick out its twin from all the other views."""
    views = F.normalize(torch.cat([first, second]))
    logits = (views @ views.T / _SIMCLR_TEMPERATURE).fill_diagonal_(-torch.inf)
    return F.cross_entropy(logits, torch.arange(len(views), device=views.device).roll(len(first)))


def negative_cosine(predicted: torch.Tensor, target: torch.Tensor) -> torch.Tensor:
    """SimSiam's loss (Chen and He 2021), and PFR's. No gradient reaches the target."""
    return -F.cosine_similarity(predicted, target.detach()).mean()


def distance(features: torch.Tensor, target: torch.Tensor) -> torch.Tensor:
    """Feature distillation, for each image, so that its strength does not depend on the batch size."""
    return (features - target.detach()).norm(dim=1).mean()


def _standardised(values: torch.Tensor) -> torch.Tensor:
    variance, mean = torch.var_mean(values, 0, correction=0)
    return (values - mean) * torch.rsqrt((variance + 1e-5) * len(values))
