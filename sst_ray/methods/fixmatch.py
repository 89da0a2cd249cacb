"""Sohn et al. 2020, "FixMatch: Simplifying Semi-Supervised Learning with Consistency and Confidence"."""

from collections.abc import Callable

import numpy as np
import torch
import torch.nn.functional as F
from timm.utils import ModelEmaV3

from sst_ray import distributed
from sst_ray.data.streaming.batches import Batch
from sst_ray.methods.augment import augment
from sst_ray.methods.objective import Setup
from sst_ray.methods.randaugment import RANDAUGMENT_RANDOMS, rand_augment
from sst_ray.methods.supervised import Supervised

SHARES = [7 / 8, 1 / 8]  # of a batch: unlabelled images, then labelled ones
_UNLABELLED, _LABELLED = 0, 1
_THRESHOLD = 0.95
_AVERAGE_DECAY = 0.999


class FixMatch(Supervised):
    """The class that the model is sure of on a weak view of an image is the target for a strong view of it.

    The weak view is the schedule's `augment`. The model that results is the moving average of the weights.
    """

    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        # With the warm-up, the average after n steps is of about the last n^(2/3), so a short run leaves its start.
        self.average = ModelEmaV3(self.model, _AVERAGE_DECAY, use_warmup=True).requires_grad_(False)

    def forward(self, batches: list[Batch], random: np.random.Generator) -> torch.Tensor:
        views = [
            self._view(batches, _LABELLED, random, self.schedule.augment),
            self._view(batches, _UNLABELLED, random, self.schedule.augment),
            self._strong_view(batches[_UNLABELLED], random),
        ]
        # One pass, as in the authors' code: BatchNorm must see the three kinds of view together.
        labelled, weak, strong = self.model(torch.cat(views)).float().split([len(view) for view in views])
        supervised = self._losses(labelled, self._targets(batches, _LABELLED))
        consistency = consistency_losses(weak, strong) * self._on_device(batches[_UNLABELLED].readable)
        loss = supervised.sum() / self.sizes[_LABELLED] + consistency.sum() / self.sizes[_UNLABELLED]
        return loss * distributed.world()

    def after_step(self, step: int) -> None:
        self.average.update(self.model, step)

    def conclude(self, next_loss: Callable[[], torch.Tensor], steps: int) -> None:
        self.model.load_state_dict(self.average.module.state_dict())

    def _strong_view(self, batch: Batch, random: np.random.Generator) -> torch.Tensor:
        """RandAugment and Cutout, on a weak view of its own."""
        pixels, size = self._on_device(batch.pixels), self.model.description.size
        with torch.autocast(pixels.device.type, enabled=False):
            images = augment(pixels, self._randoms(_UNLABELLED, random), size, self.schedule.augment)
            return self.model.normalise(rand_augment(images, self._randoms(_UNLABELLED, random, RANDAUGMENT_RANDOMS)))


def consistency_losses(weak: torch.Tensor, strong: torch.Tensor) -> torch.Tensor:
    """Each image's term of the paper's unsupervised loss, from the logits of its two views."""
    confidence, pseudo_labels = weak.detach().softmax(1).max(1)
    return F.cross_entropy(strong, pseudo_labels, reduction="none") * (confidence >= _THRESHOLD)
