"""What the self-supervised methods share: a projector on the backbone, and a loss between two views' projections."""

from itertools import pairwise

import torch
from torch import nn

from sst_ray import distributed


class Pretext(nn.Module):
    """Each is built from the widths of the backbone's features and of the projector's layers."""

    projector: nn.Module
    width: int  # of the projector's output

    def forward(self, projected: torch.Tensor) -> torch.Tensor:
        return self.loss(*gather_views(projected))

    @staticmethod
    def loss(first: torch.Tensor, second: torch.Tensor) -> torch.Tensor:
        """Between the projections (images, width) of two views of the whole batch."""
        raise NotImplementedError


def mlp(*widths: int, bias: bool = True) -> nn.Sequential:
    """Linear layers, with BatchNorm and ReLU between them."""
    layers: list[nn.Module] = []
    for inputs, outputs in pairwise(widths[:-1]):
        layers += [nn.Linear(inputs, outputs, bias=False), nn.BatchNorm1d(outputs), nn.ReLU(inplace=True)]
    return nn.Sequential(*layers, nn.Linear(widths[-2], widths[-1], bias))


def gather_views(values: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """From this worker's first views followed by its second ones, each view of all workers' images."""
    first, second = distributed.everyones(values.float().unflatten(0, (2, -1)).transpose(0, 1)).unbind(1)
    return first, second


def gather_batch(values: torch.Tensor) -> torch.Tensor:
    """As `gather_views`, in one tensor."""
    return torch.cat(gather_views(values))
