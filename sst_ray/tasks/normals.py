"""Surface normals, with x to the right and y up."""

from typing import Any

import numpy as np
import torch
import torch.nn.functional as F

from sst_ray.data.images.encoding import normals_as_bytes
from sst_ray.tasks.dense_task import DenseTask

_BINS_PER_DEGREE = 4  # so that each threshold is the edge of a bin
_BINS = 180 * _BINS_PER_DEGREE
_THRESHOLDS = (11.25, 22.5, 30)


class Normals(DenseTask):
    statistics_length = 2 + _BINS

    def targets(self, stored: torch.Tensor) -> torch.Tensor:
        return F.normalize(stored / 127.5 - 1, dim=-1) * stored.any(-1, keepdim=True)

    def pseudo_targets(self, outputs: torch.Tensor, hard: bool) -> torch.Tensor:
        return F.normalize(outputs, dim=-1)

    def rotated(self, targets: torch.Tensor, rotations: torch.Tensor) -> torch.Tensor:
        y_down = 1.0 - 2 * torch.arange(2, device=targets.device)
        return torch.cat([(targets[..., :2] * y_down) @ rotations.mT * y_down, targets[..., 2:]], -1)

    def losses(self, outputs: torch.Tensor, targets: torch.Tensor) -> torch.Tensor:
        """The paper's is the squared distance. The plain distance is nearer to the angle that is scored."""
        squares = (F.normalize(outputs, dim=-1) - targets).square().sum(-1)
        return squares if self.as_in_paper else (squares + 1e-4).sqrt()

    def labels(self, outputs: torch.Tensor) -> np.ndarray:
        return normals_as_bytes(F.normalize(outputs, dim=-1).cpu().numpy())

    def statistics(self, outputs: torch.Tensor, truth: np.ndarray) -> np.ndarray:
        """The sum of the angles and of their squares, then a histogram of them."""
        cosines = (F.normalize(outputs, dim=-1).cpu().numpy() * truth).sum(-1, np.float64)[truth.any(-1)]
        angles = np.degrees(np.arccos(cosines.clip(-1, 1)))
        bins = np.bincount(np.minimum(angles * _BINS_PER_DEGREE, _BINS - 1).astype(int), minlength=_BINS)
        return np.concatenate([[angles.sum(), np.square(angles).sum()], bins])

    def main_metric(self, sums: np.ndarray) -> np.ndarray:
        return np.asarray(sums[..., 0] / sums[..., 2:].sum(-1).clip(1))

    def other_metrics(self, sums: np.ndarray) -> dict[str, Any]:
        count, edges = max(1, sums[2:].sum()), np.linspace(0, 180, _BINS + 1)
        below = np.concatenate([[0], sums[2:].cumsum()]) / count
        return {
            "median_angle": float(np.interp(0.5, below, edges)),
            "rmse_angle": float((sums[1] / count) ** 0.5),
            **{f"within_{angle:g}": float(np.interp(angle, edges, below)) for angle in _THRESHOLDS},
        }
