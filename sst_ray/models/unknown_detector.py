"""The part of a classifier that tells whether an image has none of its classes."""

import torch
from torch import nn


class UnknownDetector(nn.Module):
    """An embedding is unknown if it lies far from the subspace of the task's, or among those left out of training."""

    centre: torch.Tensor
    scale: torch.Tensor
    basis: torch.Tensor  # orthonormal rows, or zero ones
    most_residual: torch.Tensor
    left_out_weight: torch.Tensor  # with the bias, a linear score that is positive for images like the left-out ones
    left_out_bias: torch.Tensor

    def __init__(self, width: int, rank: int) -> None:
        super().__init__()
        for name in ("centre", "scale", "left_out_weight"):
            self.register_buffer(name, torch.zeros(width))
        for name in ("most_residual", "left_out_bias"):
            self.register_buffer(name, torch.zeros(()))
        self.register_buffer("basis", torch.zeros(rank, width))

    def residuals(self, embeddings: torch.Tensor) -> torch.Tensor:
        points = (embeddings - self.centre) * self.scale
        return (points - points @ self.basis.T @ self.basis).square().sum(1)

    def is_near(self, embeddings: torch.Tensor) -> torch.Tensor:
        return self.residuals(embeddings) <= self.most_residual

    def forward(self, embeddings: torch.Tensor) -> torch.Tensor:
        return ~self.is_near(embeddings) | (embeddings @ self.left_out_weight + self.left_out_bias > 0)
