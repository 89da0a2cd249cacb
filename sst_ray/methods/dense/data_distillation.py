"""Radosavovic et al. 2018, "Data Distillation: Towards Omni-Supervised Learning", for a decoder on a frozen backbone.

The teacher is a decoder on the same backbone. A pseudo-label is a mean of its outputs for the student's crop and for
that crop's enlarged mirror image, which shows detail that the student has to learn to infer. Nearly all the time goes
to the backbone, so its maps are kept in a replay buffer and used many times.
"""

import numpy as np
import torch
import torch.nn.functional as F

from sst_ray.data.streaming.batches import Batch
from sst_ray.methods.dense.objective import DenseObjective
from sst_ray.methods.objective import Losses, Setup
from sst_ray.models.dense import FeaturePyramid
from sst_ray.models.network import for_inference

ENLARGEMENT = 1.5
_OWN_VIEW_SHARE = 0.3  # of the teacher's outputs
_SHARPENING = 2.5
_STREAM_SHARE = 0.65  # of the loss
_REPLAYS = 5  # earlier crops that a step takes for each new one
_REPLAY_BYTES = 300 << 20  # for each table
_DROPOUT, _STUDENT_DROPOUT = 0.3, 0.5  # of the backbone's channels

Example = tuple[torch.Tensor, ...]  # a view, its backbone's map, points in it, and their targets


class DataDistillation(DenseObjective):
    """Tables: the stream, if there is a teacher, and the labels. Replay buffers are no part of a checkpoint."""

    model: FeaturePyramid
    teacher: FeaturePyramid | None

    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        self.model.backbone.requires_grad_(False)
        self._replay_buffers: list[list[Example]] = [[] for _ in setup.tables]

    def on_train_start(self, device: torch.device, dtype: torch.dtype) -> None:
        super().on_train_start(device, dtype)
        self._levels = for_inference(self.model, dtype).levels

    def forward(self, batches: list[Batch], random: np.random.Generator) -> Losses:
        new = [self._new_examples(batches, part, random) for part in range(len(batches))]
        chosen = [self._with_replayed(part, examples, random) for part, examples in enumerate(new)]
        views, maps, points, targets = map(torch.stack, zip(*(one for some in chosen for one in some), strict=True))
        maps = maps.contiguous(memory_format=torch.channels_last)
        maps = F.dropout2d(maps, _STUDENT_DROPOUT if self.teacher else _DROPOUT)
        outputs, counts = self.model.outputs_at(self.model.decode(views, [maps]), points), list(map(len, chosen))
        with torch.autocast(outputs.device.type, enabled=False):
            pairs = zip(outputs.split(counts), targets.split(counts), strict=True)
            losses = [self._mean_loss(*pair, balanced=True) for pair in pairs]
        weights = (_STREAM_SHARE, 1 - _STREAM_SHARE) if len(losses) > 1 else (1,)
        return self._named([weight * loss for weight, loss in zip(weights, losses, strict=True)])

    @torch.no_grad()
    def _new_examples(self, batches: list[Batch], part: int, random: np.random.Generator) -> list[Example]:
        crops, views, points, targets = self._crops(batches, part, random)
        (maps,) = self._levels(views)
        if targets is None:
            assert self.teacher
            mirror = torch.diag(2.0 * torch.arange(2, device=points.device) - 1)
            large = F.interpolate(crops.flip(3), scale_factor=ENLARGEMENT, mode="bicubic")
            own = self.teacher.outputs_at(self.teacher.decode(views, [maps]), points)
            other = self.teacher.outputs_at(self.teacher.decode(large, self._levels(large)), points * mirror.diagonal())
            outputs = torch.lerp(self.task.rotated(other, mirror[None]).float(), own, _OWN_VIEW_SHARE)
            targets = self.task.pseudo_targets(_SHARPENING * outputs, hard=False)
        return list(zip(views, maps, points, self._if_readable(targets, batches[part]), strict=True))

    def _with_replayed(self, part: int, new: list[Example], random: np.random.Generator) -> list[Example]:
        earlier = self._replay_buffers[part]
        count = min(len(earlier), _REPLAYS * len(new))
        chosen = [earlier[at] for at in random.choice(len(earlier), count, replace=False)]
        earlier += new
        del earlier[: -max(1, _REPLAY_BYTES // sum(tensor.nbytes for tensor in new[0]))]
        return new + chosen
