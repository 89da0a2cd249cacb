"""Tasks that label every pixel. Their labels and predictions are 8-bit images."""

from abc import abstractmethod

import numpy as np
import pyarrow as pa
import torch

from sst_ray.evaluation.bootstrap import AdditiveMetrics, BootstrapEvaluation
from sst_ray.tasks.targets import matrix
from sst_ray.tasks.task import Task

STATISTICS = "tally"  # the stored column that holds each image's `statistics`


class DenseTask(Task, AdditiveMetrics):
    evaluation_columns = [STATISTICS]  # noqa: RUF012

    @abstractmethod
    def targets(self, stored: torch.Tensor) -> torch.Tensor:
        """From the 8-bit channels of a label. A target that is all zero counts for nothing."""

    @abstractmethod
    def pseudo_targets(self, outputs: torch.Tensor, hard: bool) -> torch.Tensor:
        """From a teacher's outputs."""

    def rotated(self, targets: torch.Tensor, rotations: torch.Tensor) -> torch.Tensor:
        """Targets (images, points, outputs) once each image is mirrored or rotated by its 2 by 2 matrix."""
        return targets

    def weights(self, targets: torch.Tensor) -> torch.Tensor:
        """How much each point counts in the loss."""
        return targets.any(-1).float()

    @abstractmethod
    def labels(self, outputs: torch.Tensor) -> np.ndarray:
        """The 8-bit prediction."""

    @property
    @abstractmethod
    def statistics_length(self) -> int: ...

    @abstractmethod
    def statistics(self, outputs: torch.Tensor, truth: np.ndarray) -> np.ndarray:
        """Sums over the valid pixels, which can be added up over regions and images. The metrics follow from them."""

    def evaluation(self, predictions: pa.Table, rows: pa.Table) -> BootstrapEvaluation:
        return BootstrapEvaluation(self, matrix(predictions, STATISTICS))
