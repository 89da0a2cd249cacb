"""Tasks that label whole images. Tables hold their targets and predictions alike, as scores of classes."""

from abc import abstractmethod

import numpy as np
import pyarrow as pa
import torch

from sst_ray.tasks.targets import with_columns, with_top_scores
from sst_ray.tasks.task import Task


class ImageTask(Task):
    evaluation_columns = ["label", "score", "top", "top_scores"]  # noqa: RUF012

    @abstractmethod
    def classes_in(self, label: str) -> list[str]:
        """The classes that a source's label names."""

    @abstractmethod
    def with_targets(self, rows: pa.Table) -> pa.Table:
        """Labelled rows, with `top` and `top_scores` made from their `label`."""

    @abstractmethod
    def targets(self, scores: np.ndarray, smoothing: float) -> np.ndarray:
        """What `losses` takes, from the stored scores (images, classes) of true labels or of pseudo-labels."""

    @abstractmethod
    def scores(self, logits: torch.Tensor) -> torch.Tensor:
        """Each class's probability."""

    @abstractmethod
    def labels(self, scores: np.ndarray) -> tuple[pa.Array, np.ndarray]:
        """The `label` that is predicted for each image, and its `score`."""

    def with_predictions(self, rows: pa.Table, scores: np.ndarray, top: int) -> pa.Table:
        """Where an image has one class, only the `top` likeliest are kept. Otherwise every score counts."""
        labels, confidence = self.labels(scores)
        rows = with_columns(rows, label=labels, score=pa.array(confidence.astype(np.float32)))
        return with_top_scores(rows, scores, top if self.single_label else len(self.classes))
