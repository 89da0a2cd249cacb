"""Chen et al. 2020, "A Simple Framework for Contrastive Learning of Visual Representations".

    loss = -log(exp(cos(z_i, z_j) / t) / sum_(k != i) exp(cos(z_i, z_k) / t))

This is NT-Xent: z_i and z_j are the projections of two views of one image, and k runs over the batch's views.
"""

import torch
import torch.nn.functional as F

from sst_ray.methods.self_supervised.pretext import Pretext, mlp

_TEMPERATURE = 0.2


class SimCLR(Pretext):
    def __init__(self, features: int, width: int) -> None:
        super().__init__()
        self.width = min(width, 256)
        self.projector = mlp(features, width, self.width)

    @staticmethod
    def loss(first: torch.Tensor, second: torch.Tensor) -> torch.Tensor:
        with torch.autocast(first.device.type, enabled=False):
            views = F.normalize(torch.cat([first, second]))
            logits = (views @ views.T / _TEMPERATURE).fill_diagonal_(-torch.inf)
            return F.cross_entropy(logits, torch.arange(len(views), device=views.device).roll(len(first)))
