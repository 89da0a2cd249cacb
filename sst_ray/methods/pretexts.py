"""The self-supervised objectives: each one's layers on top of the backbone, and its loss."""

from itertools import pairwise

import torch
from torch import nn

from sst_ray import distributed
from sst_ray.methods import views


class Pretext(nn.Module):
    """`compare` takes two views' embeddings of the whole batch."""

    projector: nn.Module
    width: int  # of the projector's output

    def forward(self, projected: torch.Tensor) -> torch.Tensor:
        return self.compare(*both_views(projected))

    def compare(self, first: torch.Tensor, second: torch.Tensor) -> torch.Tensor:
        raise NotImplementedError


class Barlow(Pretext):
    def __init__(self, features: int, width: int) -> None:
        super().__init__()
        self.projector, self.width = perceptron(features, width, width, width, bias=False), width

    def compare(self, first: torch.Tensor, second: torch.Tensor) -> torch.Tensor:
        with torch.autocast(first.device.type, enabled=False):
            return views.barlow(first, second)


class SimCLR(Pretext):
    def __init__(self, features: int, width: int) -> None:
        super().__init__()
        self.width = min(width, 256)
        self.projector = perceptron(features, width, self.width)

    def compare(self, first: torch.Tensor, second: torch.Tensor) -> torch.Tensor:
        with torch.autocast(first.device.type, enabled=False):
            return views.simclr(first, second)


class SimSiam(Pretext):
    def __init__(self, features: int, width: int) -> None:
        super().__init__()
        layers = perceptron(features, width, width, width, bias=False)
        self.projector, self.width = nn.Sequential(*layers, nn.BatchNorm1d(width, affine=False)), width
        self.predictor = perceptron(width, width // 4, width)

    def forward(self, projected: torch.Tensor) -> torch.Tensor:
        first, second = both_views(projected.detach())
        return self.compare(torch.cat(both_views(self.predictor(projected))), torch.cat([second, first]))

    def compare(self, first: torch.Tensor, second: torch.Tensor) -> torch.Tensor:
        return views.negative_cosine(first, second)


PRETEXTS = {"barlow": Barlow, "simclr": SimCLR, "simsiam": SimSiam}


def perceptron(*widths: int, bias: bool = True) -> nn.Sequential:
    layers: list[nn.Module] = []
    for inputs, outputs in pairwise(widths[:-1]):
        layers += [nn.Linear(inputs, outputs, bias=False), nn.BatchNorm1d(outputs), nn.ReLU(inplace=True)]
    return nn.Sequential(*layers, nn.Linear(widths[-2], widths[-1], bias))


def both_views(values: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """From this worker's first views followed by its second ones, each view of all workers' images."""
    first, second = distributed.everyones(values.float().unflatten(0, (2, -1)).transpose(0, 1)).unbind(1)
    return first, second
