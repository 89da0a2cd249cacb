"""Where a person's time would help most."""

import torch
import torch.nn.functional as F


def worth_labelling(points: torch.Tensor, scores: torch.Tensor, count: int) -> list[int]:
    """Images that the teacher is torn over and that stand for many others; no two are alike."""
    top = scores.topk(2).values
    unsure = (top[:, 0] - top[:, 1]).argsort()[: min(4 * count, max(count, len(points) // 5))]
    similarity = F.normalize(points[unsure], dim=1) @ F.normalize(points[unsure], dim=1).T
    covered = torch.zeros(len(unsure))
    chosen: list[int] = []
    for _ in range(min(count, len(unsure))):
        gains = (similarity - covered).clamp(min=0).sum(1)
        gains[chosen] = -1
        chosen.append(int(gains.argmax()))
        covered = torch.maximum(covered, similarity[chosen[-1]])
    return [int(unsure[at]) for at in chosen]
