"""What a classifier is trained to do. Each loss is a mean over all workers' images."""

import numpy as np
import torch
import torch.nn.functional as F

from sst_ray import distributed
from sst_ray.config.schedule import Augment
from sst_ray.data.streaming.batches import Batch
from sst_ray.methods.objective import OnSquares, Setup
from sst_ray.tasks.targets import top_arrays


class Supervised(OnSquares):
    """Cross-entropy against each table's targets: true labels, or hard or soft pseudo-labels."""

    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        self.targets = {
            part: top_arrays(table) for part, table in enumerate(setup.tables) if "top" in table.column_names
        }

    def speed_up(self, device: torch.device) -> None:
        # A CUDA graph reuses its outputs' memory, so it suits only an objective that calls the model once a step.
        graphed = device.type == "cuda" and type(self) is Supervised and distributed.world() * self.micro_batches == 1
        self.model.compile(mode="reduce-overhead" if graphed else None)

    def forward(self, batches: list[Batch], random: np.random.Generator) -> torch.Tensor:
        parts = range(len(batches))
        inputs = torch.cat([self._view(batches, part, random, self.schedule.augment) for part in parts])
        losses = self._losses(self.model(inputs), torch.cat([self._targets(batches, part) for part in parts]))
        return losses.sum() * distributed.world() / sum(self.sizes)

    def _targets(self, batches: list[Batch], part: int) -> torch.Tensor:
        batch, (classes, scores) = batches[part], self.targets[part]
        dense = np.zeros((len(batch.rows), self.model.head.out_features), np.float32)
        np.put_along_axis(dense, classes[batch.rows], scores[batch.rows], 1)
        dense /= dense.sum(1, keepdims=True)
        dense += self.schedule.smoothing * (1 / dense.shape[1] - dense)
        return self._on_device(dense * batch.readable[:, None])

    @staticmethod
    def _losses(logits: torch.Tensor, targets: torch.Tensor) -> torch.Tensor:
        return -(targets * logits.float().log_softmax(1)).sum(1)


class AdaptiveMatch(Supervised):
    """FixMatch for short budgets. Guesses are aligned to the option `mix`, the classes' shares (ReMixMatch, Berthelot
    et al. 2020), and the threshold follows the mean confidence (FreeMatch, Wang et al. 2023). Tables: stream, labels.
    """

    THRESHOLD = 0.95  # the most that it rises to

    mix: torch.Tensor
    class_shares: torch.Tensor
    threshold: torch.Tensor

    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        classes = self.model.head.out_features
        self.register_buffer("mix", torch.tensor(setup.options.get("mix", [1 / classes] * classes)), persistent=False)
        self.register_buffer("class_shares", self.mix.clone())
        self.register_buffer("threshold", torch.tensor(0.7))

    def forward(self, batches: list[Batch], random: np.random.Generator) -> torch.Tensor:
        weak, strong = self._augments()
        with torch.no_grad():
            guess, trusted = self._guess(self.model(self._view(batches, 0, random, weak)).float().softmax(1))
        trusted &= self._on_device(batches[0].readable)
        views = [self._view(batches, 0, random, strong), self._view(batches, 1, random, self.schedule.augment)]
        logits = self.model(torch.cat(views))
        consistency = self._losses(logits[: len(guess)], F.one_hot(guess, logits.shape[1]) * trusted[:, None])
        supervised = self._losses(logits[len(guess) :], self._targets(batches, 1))
        return (consistency.sum() / self.sizes[0] + supervised.sum() / self.sizes[1]) * distributed.world()

    def _augments(self) -> tuple[Augment, Augment]:
        usual = self.schedule.augment
        return usual.but(least_area=0.9, colour=0), usual.but(rotate=15, shear=0.15, colour=0.3, erase=0.5)

    def _guess(self, scores: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        self.class_shares.lerp_(distributed.total(scores.sum(0)) / self.sizes[0], 0.02)
        boost = (self.mix / self.class_shares.clamp(min=1e-6)) ** 2
        confidence, guess = F.normalize(scores * boost, p=1, dim=1).max(1)
        self.threshold.lerp_(distributed.total(confidence.sum()) / self.sizes[0], 0.02)
        return guess, confidence >= self.threshold.clamp(max=self.THRESHOLD)
