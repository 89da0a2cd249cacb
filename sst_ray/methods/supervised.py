"""Supervised learning, on true labels or on a teacher's pseudo-labels.

This is Learn(H, S), Eq. 1 of Lin, Ramanan and Bansal 2021, "Streaming Self-Training via Domain-Agnostic Unlabeled
Images": the task's loss between each image's target and the network's output.
"""

import numpy as np
import torch

from sst_ray import distributed
from sst_ray.data.streaming.batches import Batch
from sst_ray.methods.objective import ImageObjective, Losses, Setup
from sst_ray.tasks.image_task import ImageTask
from sst_ray.tasks.targets import scattered, top_arrays


class Supervised(ImageObjective):
    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        self.task = ImageTask.of(self.model.description)
        self.targets = {
            part: top_arrays(table) for part, table in enumerate(setup.tables) if "top" in table.column_names
        }

    def compile_model(self, device: torch.device) -> None:
        # A CUDA graph reuses its outputs' memory, so it suits only an objective that calls the model once a step.
        graphed = device.type == "cuda" and type(self) is Supervised and distributed.world() * self.micro_batches == 1
        self.model.compile(mode="reduce-overhead" if graphed else None)

    def forward(self, batches: list[Batch], random: np.random.Generator) -> Losses:
        parts = range(len(batches))
        views = [self._view(batches, part, random, self.schedule.augment) for part in parts]
        logits = self.model(torch.cat(views)).split([len(view) for view in views])
        losses = torch.cat([self._supervised_losses(logits[part], batches, part) for part in parts])
        return {"supervised": losses.sum() * distributed.world() / sum(self.sizes)}

    def _supervised_losses(self, logits: torch.Tensor, batches: list[Batch], part: int) -> torch.Tensor:
        """The loss of each image of one table's batch, which is 0 if it is unreadable."""
        batch, (classes, scores) = batches[part], self.targets[part]
        stored = scattered(classes[batch.rows], scores[batch.rows], logits.shape[1])
        targets = self._on_device(self.task.targets(stored, self.schedule.smoothing))
        return self.task.losses(logits.float(), targets) * self._on_device(batch.readable)

    def _mean(self, losses: torch.Tensor, part: int) -> torch.Tensor:
        """Over all workers' images of one table."""
        return losses.sum() / self.sizes[part] * distributed.world()
