"""Active learning: margin sampling, then a greedy choice of representative images (facility location)."""

import torch
import torch.nn.functional as F


def worth_labelling(points: torch.Tensor, scores: torch.Tensor, count: int) -> list[int]:
    """Images whose two best scores are close, and that are similar to many others but not to each other."""
    top = scores.topk(2).values
    uncertain = (top[:, 0] - top[:, 1]).argsort()[: min(4 * count, max(count, len(points) // 5))]
    similarity = F.normalize(points[uncertain], dim=1) @ F.normalize(points[uncertain], dim=1).T
    covered = torch.zeros(len(uncertain))
    chosen: list[int] = []
    for _ in range(min(count, len(uncertain))):
        gains = (similarity - covered).clamp(min=0).sum(1)
        gains[chosen] = -1
        chosen.append(int(gains.argmax()))
        covered = torch.maximum(covered, similarity[chosen[-1]])
    return [int(uncertain[at]) for at in chosen]
