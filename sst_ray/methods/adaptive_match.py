"""FixMatch for short budgets, with two later changes.

Predictions are aligned to the classes' expected shares (distribution alignment; ReMixMatch, Berthelot et al. 2020),
and the threshold is a moving average of the model's confidence (FreeMatch, Wang et al. 2023).
"""

import numpy as np
import torch
import torch.nn.functional as F

from sst_ray import distributed
from sst_ray.config.schedule import Share
from sst_ray.data.streaming.batches import Batch
from sst_ray.methods.fixmatch import LABELLED, UNLABELLED
from sst_ray.methods.objective import Losses, Setup
from sst_ray.methods.supervised import Supervised

_FIRST_THRESHOLD, _MOST_THRESHOLD = 0.7, 0.95
_EMA_RATE = 0.02


class AdaptiveMatch(Supervised):
    class Options(Supervised.Options):
        mix: list[Share] | None = None  # each class's share of the stream; by default they are even

    options: Options
    mix: torch.Tensor
    class_shares: torch.Tensor  # a moving average of the predictions
    threshold: torch.Tensor

    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        classes = self.model.head.out_features
        self.register_buffer("mix", torch.tensor(self.options.mix or [1 / classes] * classes), persistent=False)
        self.register_buffer("class_shares", self.mix.clone())
        self.register_buffer("threshold", torch.tensor(_FIRST_THRESHOLD))

    def forward(self, batches: list[Batch], random: np.random.Generator) -> Losses:
        usual = self.schedule.augment
        weak, strong = usual.but(least_area=0.9, colour=0), usual.but(rotate=15, shear=0.15, colour=0.3, erase=0.5)
        with torch.no_grad():
            scores = self.model(self._view(batches, UNLABELLED, random, weak)).float().softmax(1)
        pseudo_labels, confident = self._pseudo_labels(scores)
        confident &= self._on_device(batches[UNLABELLED].readable)
        views = [self._view(batches, UNLABELLED, random, strong), self._view(batches, LABELLED, random, usual)]
        unlabelled, labelled = self.model(torch.cat(views)).float().split([len(view) for view in views])
        consistency = self.task.losses(unlabelled, F.one_hot(pseudo_labels, unlabelled.shape[1])) * confident
        return {
            "supervised": self._mean(self._supervised_losses(labelled, batches, LABELLED), LABELLED),
            "consistency": self._mean(consistency, UNLABELLED),
        }

    def _pseudo_labels(self, scores: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        """Each image's class, and whether its confidence reaches the threshold."""
        self.class_shares.lerp_(distributed.total(scores.sum(0)) / self.sizes[UNLABELLED], _EMA_RATE)
        alignment = (self.mix / self.class_shares.clamp(min=1e-6)) ** 2
        confidence, classes = F.normalize(scores * alignment, p=1, dim=1).max(1)
        self.threshold.lerp_(distributed.total(confidence.sum()) / self.sizes[UNLABELLED], _EMA_RATE)
        return classes, confidence >= self.threshold.clamp(max=_MOST_THRESHOLD)
