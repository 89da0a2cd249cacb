"""Zbontar et al. 2021, "Barlow Twins: Self-Supervised Learning via Redundancy Reduction". Eq. 1 of the PFR paper.

    loss = sum_i (1 - C_ii)^2 + lambda * sum_(i != j) C_ij^2

C is the cross-correlation, over the batch, between the projections of two views.
"""

import torch

from sst_ray.methods.self_supervised.pretext import Pretext, mlp

_SCALE, _LAMBDA = 0.025, 0.0051


class BarlowTwins(Pretext):
    def __init__(self, features: int, width: int) -> None:
        super().__init__()
        self.projector, self.width = mlp(features, width, width, width, bias=False), width

    @staticmethod
    def loss(first: torch.Tensor, second: torch.Tensor) -> torch.Tensor:
        """C is never formed: its norm follows from two small Gram matrices."""
        with torch.autocast(first.device.type, enabled=False):
            first, second = _standardised(first), _standardised(second)
            diagonal = (first * second).sum(0)
            squares = (first @ first.T * (second @ second.T)).sum()
            return _SCALE * ((1 - diagonal).square().sum() + _LAMBDA * (squares - diagonal.square().sum()))


def _standardised(values: torch.Tensor) -> torch.Tensor:
    variance, mean = torch.var_mean(values, 0, correction=0)
    return (values - mean) * torch.rsqrt((variance + 1e-5) * len(values))
