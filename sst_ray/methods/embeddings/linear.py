"""Linear heads in closed form, and the subspace of the embeddings that they are fitted in."""

from dataclasses import dataclass

import torch
import torch.nn.functional as F

_MOST_DIMENSIONS = 768
_MOST_SAMPLES = 2000
_LOGISTIC_STEPS = 10  # more would learn the mistakes of pseudo-labels


@dataclass
class Head:
    """A linear layer, as plain tensors."""

    weight: torch.Tensor  # (dimensions, classes)
    bias: torch.Tensor

    def __call__(self, points: torch.Tensor) -> torch.Tensor:
        return points @ self.weight + self.bias

    def lerp(self, other: "Head", share: float) -> "Head":
        return Head(self.weight.lerp(other.weight, share), self.bias.lerp(other.bias, share))

    def scaled(self, factor: float) -> "Head":
        return Head(self.weight * factor, self.bias * factor)


@dataclass
class Projection:
    """Centres and scales embeddings, and reduces wide ones by PCA. It is affine, so a head can absorb it."""

    columns: torch.Tensor
    centre: torch.Tensor
    basis: torch.Tensor

    @classmethod
    def of(cls, embeddings: torch.Tensor, groups: list[slice]) -> "Projection":
        """Keeps the given groups of columns, each with the same total variance."""
        sample = embeddings[torch.randperm(len(embeddings), generator=torch.Generator().manual_seed(0))[:_MOST_SAMPLES]]
        columns = [torch.arange(embeddings.shape[1])[group] for group in groups]
        sample = sample[:, torch.cat(columns)].float()
        centre = sample.mean(0)
        parts = (sample - centre).split([len(group) for group in columns], 1)
        scales = [
            (part.square().sum(1).mean() * len(parts)).sqrt().clamp(min=1e-9).expand(part.shape[1]) for part in parts
        ]
        scaled = (sample - centre) / torch.cat(scales)
        if scaled.shape[1] <= _MOST_DIMENSIONS:
            basis = torch.eye(scaled.shape[1])
        else:
            values, vectors = torch.linalg.eigh(scaled @ scaled.T)
            kept = values[-_MOST_DIMENSIONS:] >= 1e-5 * values[-1]
            basis = F.normalize(scaled.T @ vectors[:, -_MOST_DIMENSIONS:][:, kept], dim=0)
        return cls(torch.cat(columns), centre, basis / torch.cat(scales)[:, None])

    def __call__(self, embeddings: torch.Tensor) -> torch.Tensor:
        return torch.cat(
            [(part[:, self.columns].float() - self.centre) @ self.basis for part in embeddings.split(4096)]
        )

    def absorbed(self, head: Head, width: int) -> Head:
        """A head on projected points, as one on whole embeddings of this width."""
        inner = self.basis @ head.weight
        weight = torch.zeros(width, inner.shape[1]).index_copy_(0, self.columns, inner)
        return Head(weight, head.bias - self.centre @ inner)


def discriminant(sums: torch.Tensor, counts: torch.Tensor, scatter: torch.Tensor, shrink: float) -> Head:
    """Linear discriminant analysis from each class's sum and count of points and the sum of all outer products.

    `shrink` pulls the covariance towards a sphere. Classes are equally likely, however many points each has.
    """
    means = sums / counts.clamp(min=1e-6)[:, None]
    within = (scatter - sums.T @ means) / counts.sum()
    sphere = within.diagonal().mean().clamp(min=0.02 * scatter.diagonal().mean() / counts.sum() + 1e-12)
    weight = torch.linalg.solve(within + shrink * sphere * torch.eye(len(within)), means.T)
    return Head(weight, -(means * weight.T).sum(1) / 2)


def fit_discriminant(points: torch.Tensor, targets: torch.Tensor, shrink: float) -> Head:
    """Linear discriminant analysis, from targets (points, classes)."""
    return discriminant(targets.T @ points, targets.sum(0), points.T @ points, shrink)


def logit_scale(logits: torch.Tensor, confidence: float) -> float:
    """The inverse temperature that brings the logits' mean top score to `confidence`."""
    sample, low, high = logits[:: 1 + len(logits) // 1000], 1e-4, 1e3
    for _ in range(14):
        middle = (low * high) ** 0.5
        low, high = (low, middle) if (sample * middle).softmax(1).amax(1).mean() > confidence else (middle, high)
    return float(middle)


def logistic_steps(head: Head, points: torch.Tensor, targets: torch.Tensor) -> Head:
    """A few steps of logistic regression from this head. A row of `targets` counts as much as it sums to."""
    targets = targets / targets.sum()
    weight, bias = (part.contiguous().clone().requires_grad_() for part in (head.weight, head.bias))
    optimizer = torch.optim.LBFGS([weight, bias], max_iter=_LOGISTIC_STEPS, line_search_fn="strong_wolfe")

    def loss() -> torch.Tensor:
        optimizer.zero_grad()
        value = -(targets * Head(weight, bias)(points).log_softmax(1)).sum()
        value.backward()
        return value

    optimizer.step(loss)
    return Head(weight.detach(), bias.detach())
