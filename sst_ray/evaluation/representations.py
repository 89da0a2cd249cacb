"""Measures of a backbone that learns task after task: collapse and forgetting."""

import torch
import torch.nn.functional as F


def _spread_and_rank(features: torch.Tensor) -> tuple[float, float]:
    """How far apart the images' directions are, and the effective number of dimensions that they use (RankMe)."""
    directions = F.normalize(features.float().nan_to_num(0, 0, 0))
    values = torch.linalg.svdvals(directions - directions.mean(0))
    shares = values / values.sum().clamp(min=1e-12)
    return float(values.norm() / len(features) ** 0.5), float(torch.special.entr(shares).sum().exp())


def has_collapsed(features: torch.Tensor, before: torch.Tensor) -> bool:
    """Whether the same images' features have shrunk to nearly a point, or to a few of their dimensions."""
    (spread, rank), (old_spread, old_rank) = _spread_and_rank(features), _spread_and_rank(before)
    return spread < 0.05 * old_spread or rank - 1 < 0.1 * (old_rank - 1)


def forgetting(matrix: list[list[float]]) -> float | None:
    """The mean drop from each earlier task's best accuracy. `matrix[k][j]` is that on task j after task k."""
    drops = [max(row[task] for row in matrix[:-1]) - matrix[-1][task] for task in range(len(matrix) - 1)]
    return sum(drops) / len(drops) if drops else None
