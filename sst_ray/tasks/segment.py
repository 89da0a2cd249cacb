"""Semantic segmentation: one class for each pixel, with cross-entropy and mean IoU."""

from typing import Any

import numpy as np
import torch

from sst_ray import distributed
from sst_ray.data.images.encoding import IGNORED
from sst_ray.tasks.dense_task import DenseTask

_BALANCE = 0.4  # a class weighs as its share of the batch to this negative power; in the paper, all weigh alike


class Segment(DenseTask):
    def targets(self, stored: torch.Tensor) -> torch.Tensor:
        return (stored == torch.arange(len(self.classes), device=stored.device)).float()

    def pseudo_targets(self, outputs: torch.Tensor, hard: bool) -> torch.Tensor:
        return self.targets(outputs.argmax(-1, keepdim=True)) if hard else outputs.softmax(-1)

    def losses(self, outputs: torch.Tensor, targets: torch.Tensor) -> torch.Tensor:
        return -(targets * outputs.log_softmax(-1)).sum(-1)

    def weights(self, targets: torch.Tensor) -> torch.Tensor:
        pixels = distributed.total(targets.sum((0, 1)))
        power = 0 if self.as_in_paper else -_BALANCE
        return targets @ (pixels / pixels.sum().clamp(min=1) + 0.05 / len(pixels)) ** power

    def labels(self, outputs: torch.Tensor) -> np.ndarray:
        return outputs.argmax(-1).to(torch.uint8).cpu().numpy()

    @property
    def statistics_length(self) -> int:
        return 3 * len(self.classes)

    def statistics(self, outputs: torch.Tensor, truth: np.ndarray) -> np.ndarray:
        """For each class, the pixels that are right, that have it, and that were given it."""
        predicted, truth = self.labels(outputs)[truth != IGNORED], truth[truth != IGNORED]
        counted = (truth[predicted == truth], truth, predicted)
        return np.concatenate([np.bincount(part, minlength=len(self.classes)) for part in counted])

    def main_metric(self, sums: np.ndarray) -> np.ndarray:
        """A class that is neither present nor predicted is left out."""
        right, present, given = np.split(sums, 3, -1)
        union = present + given - right
        return np.asarray((right / union.clip(1)).sum(-1) / (union > 0).sum(-1).clip(1))

    def other_metrics(self, sums: np.ndarray) -> dict[str, Any]:
        right, present, given = np.split(sums, 3)
        each = zip(self.classes, right, present + given - right, strict=True)
        return {
            "pixel_accuracy": float(right.sum() / max(1, present.sum())),
            "iou": {name: float(hits / union) if union else None for name, hits, union in each},
        }
