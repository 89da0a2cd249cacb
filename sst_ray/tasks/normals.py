"""Surface normals, with x to the right and y up."""

from typing import Any

import numpy as np
import torch
import torch.nn.functional as F

from sst_ray.data.images.encoding import normals_as_bytes
from sst_ray.tasks.pixel_task import PixelTask

_BINS_PER_DEGREE = 4  # so that each threshold is the edge of a bin
_BINS = 180 * _BINS_PER_DEGREE
_THRESHOLDS = (11.25, 22.5, 30)


class Normals(PixelTask):
    metric = "mean_angle"
    tally_length = 2 + _BINS

    def __init__(self, classes: list[str], squared: bool = False) -> None:
        """The paper's loss is `squared`. The plain distance is nearer to the angle that is scored."""
        super().__init__(classes)
        self.squared = squared

    def targets(self, stored: torch.Tensor) -> torch.Tensor:
        return F.normalize(stored / 127.5 - 1, dim=-1) * stored.any(-1, keepdim=True)

    def pseudo_targets(self, outputs: torch.Tensor, hard: bool) -> torch.Tensor:
        return F.normalize(outputs, dim=-1)

    def turned(self, targets: torch.Tensor, turns: torch.Tensor) -> torch.Tensor:
        y_down = 1.0 - 2 * torch.arange(2, device=targets.device)
        return torch.cat([(targets[..., :2] * y_down) @ turns.mT * y_down, targets[..., 2:]], -1)

    def losses(self, outputs: torch.Tensor, targets: torch.Tensor) -> torch.Tensor:
        squares = (F.normalize(outputs, dim=-1) - targets).square().sum(-1)
        return squares if self.squared else (squares + 1e-4).sqrt()

    def labels(self, outputs: torch.Tensor) -> np.ndarray:
        return normals_as_bytes(F.normalize(outputs, dim=-1).cpu().numpy())

    def tally(self, outputs: torch.Tensor, truth: np.ndarray) -> np.ndarray:
        """The sum of the angles and of their squares, then a histogram of them."""
        cosines = (F.normalize(outputs, dim=-1).cpu().numpy() * truth).sum(-1, np.float64)[truth.any(-1)]
        angles = np.degrees(np.arccos(cosines.clip(-1, 1)))
        bins = np.bincount(np.minimum(angles * _BINS_PER_DEGREE, _BINS - 1).astype(int), minlength=_BINS)
        return np.concatenate([[angles.sum(), np.square(angles).sum()], bins])

    def score(self, tallies: np.ndarray) -> np.ndarray:
        return np.asarray(tallies[..., 0] / tallies[..., 2:].sum(-1).clip(1))

    def metrics(self, tally: np.ndarray) -> dict[str, Any]:
        count, edges = max(1, tally[2:].sum()), np.linspace(0, 180, _BINS + 1)
        below = np.concatenate([[0], tally[2:].cumsum()]) / count
        return {
            "median_angle": float(np.interp(0.5, below, edges)),
            "rmse_angle": float((tally[1] / count) ** 0.5),
            **{f"within_{angle:g}": float(np.interp(angle, edges, below)) for angle in _THRESHOLDS},
        }
