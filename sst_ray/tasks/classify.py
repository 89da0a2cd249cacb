"""Classification: one class for each image, with softmax and cross-entropy."""

from typing import Any

import numpy as np
import pyarrow as pa
import torch

from sst_ray.evaluation.class_scores import ClassScores
from sst_ray.evaluation.metrics import classification_metrics
from sst_ray.tasks.image_task import ImageTask
from sst_ray.tasks.targets import class_numbers, dense_scores, with_hard_targets


class Classify(ImageTask):
    def classes_in(self, label: str) -> list[str]:
        return [label]

    def with_targets(self, rows: pa.Table) -> pa.Table:
        return with_hard_targets(rows, self.classes)

    def targets(self, scores: np.ndarray, smoothing: float) -> np.ndarray:
        shares = scores / scores.sum(1, keepdims=True)
        return np.asarray(shares + smoothing * (1 / scores.shape[1] - shares))

    def losses(self, outputs: torch.Tensor, targets: torch.Tensor) -> torch.Tensor:
        return -(targets * outputs.log_softmax(1)).sum(1)

    def scores(self, logits: torch.Tensor) -> torch.Tensor:
        return logits.softmax(1)

    def labels(self, scores: np.ndarray) -> tuple[pa.Array, np.ndarray]:
        return pa.array(self.classes, pa.string()).take(scores.argmax(1)), scores.max(1)

    def evaluation(self, predictions: pa.Table, rows: pa.Table) -> ClassScores:
        return ClassScores(dense_scores(predictions, len(self.classes)), class_numbers(rows, self.classes))

    def metrics(self, predictions: pa.Table, rows: pa.Table) -> dict[str, Any]:
        """From the best class alone, so that memory does not grow with the classes."""
        predicted, truth = class_numbers(predictions, self.classes), class_numbers(rows, self.classes)
        return classification_metrics(predicted, predictions["score"].to_numpy(), truth)
