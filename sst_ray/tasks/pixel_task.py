"""What a task that labels every pixel has to say. Everything else is shared."""

from abc import ABC, abstractmethod
from typing import Any

import numpy as np
import torch


class PixelTask(ABC):
    """Outputs and targets are tensors whose last axis has one entry for each of the network's outputs."""

    metric: str  # the main one
    tally_length: int

    def __init__(self, classes: list[str]) -> None:
        self.classes = classes

    @abstractmethod
    def targets(self, stored: torch.Tensor) -> torch.Tensor:
        """From the 8-bit channels of a label. A target that is all zero counts for nothing."""

    @abstractmethod
    def pseudo_targets(self, outputs: torch.Tensor, hard: bool) -> torch.Tensor:
        """From a teacher's outputs."""

    def turned(self, targets: torch.Tensor, turns: torch.Tensor) -> torch.Tensor:
        """Targets (images, points, outputs) once each image is mirrored or rotated by its 2 by 2 matrix."""
        return targets

    @abstractmethod
    def losses(self, outputs: torch.Tensor, targets: torch.Tensor) -> torch.Tensor:
        """One for each point."""

    def weights(self, targets: torch.Tensor) -> torch.Tensor:
        """How much each point counts."""
        return targets.any(-1).float()

    @abstractmethod
    def labels(self, outputs: torch.Tensor) -> np.ndarray:
        """The 8-bit prediction."""

    @abstractmethod
    def tally(self, outputs: torch.Tensor, truth: np.ndarray) -> np.ndarray:
        """Sums over the valid pixels, which can be added up over regions and images."""

    @abstractmethod
    def score(self, tallies: np.ndarray) -> np.ndarray:
        """The main metric of each tally along the last axis."""

    @abstractmethod
    def metrics(self, tally: np.ndarray) -> dict[str, Any]:
        """The others."""
