"""Sohn et al. 2020, "FixMatch: Simplifying Semi-Supervised Learning with Consistency and Confidence".

    loss = H(label, p(weak(x))) + [max q >= threshold] * H(argmax q, p(strong(u))),  where q = p(weak(u))

H is the cross-entropy, x a labelled image and u an unlabelled one.
"""

from collections.abc import Callable

import numpy as np
import torch
import torch.nn.functional as F
from timm.utils import ModelEmaV3

from sst_ray.data.streaming.batches import Batch
from sst_ray.methods.augmentation.augment import augment
from sst_ray.methods.augmentation.randaugment import RANDAUGMENT_RANDOMS, rand_augment
from sst_ray.methods.objective import Losses, Setup
from sst_ray.methods.supervised import Supervised

SHARES = [7 / 8, 1 / 8]  # of a batch: unlabelled images, then labelled ones
UNLABELLED, LABELLED = 0, 1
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

    def forward(self, batches: list[Batch], random: np.random.Generator) -> Losses:
        views = [
            self._view(batches, LABELLED, random, self.schedule.augment),
            self._view(batches, UNLABELLED, random, self.schedule.augment),
            self._strong_view(batches[UNLABELLED], random),
        ]
        # One pass, as in the authors' code: BatchNorm must see the three kinds of view together.
        labelled, weak, strong = self.model(torch.cat(views)).float().split([len(view) for view in views])
        consistency = consistency_losses(weak, strong) * self._on_device(batches[UNLABELLED].readable)
        return {
            "supervised": self._mean(self._supervised_losses(labelled, batches, LABELLED), LABELLED),
            "consistency": self._mean(consistency, UNLABELLED),
        }

    def on_step_end(self, step: int) -> None:
        self.average.update(self.model, step)

    def on_train_end(self, next_losses: Callable[[], Losses], steps: int) -> None:
        self.model.load_state_dict(self.average.module.state_dict())

    def _strong_view(self, batch: Batch, random: np.random.Generator) -> torch.Tensor:
        """RandAugment and Cutout, on a weak view of its own."""
        pixels, size = self._on_device(batch.pixels), self.model.description.size
        with torch.autocast(pixels.device.type, enabled=False):
            images = augment(pixels, self._randoms(UNLABELLED, random), size, self.schedule.augment)
            return self.model.normalise(rand_augment(images, self._randoms(UNLABELLED, random, RANDAUGMENT_RANDOMS)))


def consistency_losses(weak: torch.Tensor, strong: torch.Tensor) -> torch.Tensor:
    """Each image's term of the paper's unsupervised loss, from the logits of its two views."""
    confidence, pseudo_labels = weak.detach().softmax(1).max(1)
    return F.cross_entropy(strong, pseudo_labels, reduction="none") * (confidence >= _THRESHOLD)
