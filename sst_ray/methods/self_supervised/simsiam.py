"""Chen and He 2021, "Exploring Simple Siamese Representation Learning".

    loss = -(cos(predictor(z_1), stop_gradient(z_2)) + cos(predictor(z_2), stop_gradient(z_1))) / 2

z_1 and z_2 are the projections of two views of one image.
"""

import torch
import torch.nn.functional as F
from torch import nn

from sst_ray.methods.self_supervised.pretext import Pretext, gather_batch, gather_views, mlp


class SimSiam(Pretext):
    def __init__(self, features: int, width: int) -> None:
        super().__init__()
        layers = mlp(features, width, width, width, bias=False)
        self.projector, self.width = nn.Sequential(*layers, nn.BatchNorm1d(width, affine=False)), width
        self.predictor = mlp(width, width // 4, width)

    def forward(self, projected: torch.Tensor) -> torch.Tensor:
        first, second = gather_views(projected.detach())
        return self.loss(gather_batch(self.predictor(projected)), torch.cat([second, first]))

    @staticmethod
    def loss(first: torch.Tensor, second: torch.Tensor) -> torch.Tensor:
        return -F.cosine_similarity(first, second.detach()).mean()
