"""The task's loss on sampled pixels (PixelNet, Bansal et al. 2017), against true labels or a teacher's pseudo-labels.

The teacher sees the student's own crop. It may be a moving average of the student (Mean Teacher, Tarvainen and Valpola
2017).
"""

import numpy as np
import torch
import torch.nn.functional as F
from pydantic import Field, NonNegativeFloat

from sst_ray import distributed
from sst_ray.config.schedule import Share
from sst_ray.data.rows import has_targets
from sst_ray.data.streaming.batches import Batch
from sst_ray.methods.augmentation.augment import affine_maps, recolour, warp
from sst_ray.methods.dense.cutmix import cutmix
from sst_ray.methods.objective import Losses, Objective, Setup
from sst_ray.models.dense import DenseNetwork
from sst_ray.models.store import load_network, model_folder
from sst_ray.tasks.dense_task import DenseTask


class DenseObjective(Objective):
    class Options(Objective.Options):
        teacher: str | None = None  # the key of the model that labels tables without targets
        hard: bool = False  # pseudo-labels
        as_in_paper: bool = False  # the task's plain loss
        ema_rate: Share = Field(0, alias="follow")  # by which the teacher moves towards the student at each step
        cutmix: bool = Field(False, alias="mix")
        backbone_rate: NonNegativeFloat = 1  # a factor of the learning rate

    options: Options
    model: DenseNetwork

    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        self.labelled = [has_targets(table) for table in setup.tables]
        self.task = DenseTask.of(self.model.description, self.options.as_in_paper)
        self.teacher: DenseNetwork | None = None
        if self.options.teacher:
            teacher = load_network(model_folder(setup.store, self.options.teacher))
            assert isinstance(teacher, DenseNetwork)
            self.teacher = teacher.requires_grad_(False)

    def on_train_start(self, device: torch.device, dtype: torch.dtype) -> None:
        super().on_train_start(device, dtype)
        if self.teacher:
            self.teacher.eval()
        self._freeze_unused()

    def lr_factor(self, name: str) -> float:
        return self.options.backbone_rate if name.startswith("model.backbone.") else 1.0

    def forward(self, batches: list[Batch], random: np.random.Generator) -> Losses:
        self._update_teacher()
        views, points, targets = zip(
            *(self._examples(batches, part, random) for part in range(len(batches))), strict=True
        )
        outputs = self.model.outputs_at(self.model.feature_maps(torch.cat(views)), torch.cat(points)).split(
            list(map(len, views))
        )
        with torch.autocast(outputs[0].device.type, enabled=False):
            # A teacher already favours rare classes, and weighting its soft labels again would make them spread.
            losses = list(map(self._mean_loss, outputs, targets, self.labelled))
        return self._named([loss / len(losses) for loss in losses])

    def _named(self, of_each_table: list[torch.Tensor]) -> Losses:
        losses: Losses = {}
        for labelled, loss in zip(self.labelled, of_each_table, strict=True):
            name = "supervised" if labelled else "pseudo_labels"
            losses[name] = losses.get(name, 0) + loss
        return losses

    def _mean_loss(self, outputs: torch.Tensor, targets: torch.Tensor, balanced: bool) -> torch.Tensor:
        weights = self.task.weights(targets) if balanced else targets.any(-1).float()
        total = distributed.total(weights.sum()).clamp(min=1e-6)  # a mask may be all ignored
        return (self.task.losses(outputs, targets) * weights).sum() * distributed.world() / total

    @torch.no_grad()
    def _examples(self, batches: list[Batch], part: int, random: np.random.Generator) -> tuple[torch.Tensor, ...]:
        """Views, points in them, and the points' targets."""
        crops, views, points, targets = self._crops(batches, part, random)
        if targets is None:
            views, targets = self._pseudo_labelled(crops, views, points, self._randoms(part, random, 3))
        return views, points, self._if_readable(targets, batches[part])

    def _if_readable(self, targets: torch.Tensor, batch: Batch) -> torch.Tensor:
        return targets * self._on_device(batch.readable)[:, None, None]

    def _crops(
        self, batches: list[Batch], part: int, random: np.random.Generator
    ) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor, torch.Tensor | None]:
        """Crops before and after their colours are changed, points in them, and any true targets of those."""
        settings, randoms = self.schedule.augment, self._randoms(part, random)
        points = self._on_device(2 * self._randoms(part, random, 2 * self.model.points).astype(np.float32) - 1)
        points = points.view(len(randoms), -1, 2)
        channels = self._on_device(batches[part].pixels).permute(0, 3, 1, 2).float()
        height, width = channels.shape[2:]
        maps = affine_maps(randoms, settings, width / height)
        # A crop of the usual area keeps its own pixels, so training and prediction see things at the same scale.
        share = ((1 + settings.least_area) / 2) ** 0.5
        with torch.autocast(channels.device.type, enabled=False):
            crops = warp(channels[:, :3], maps, (round(share * height), round(share * width)), "bilinear")
            targets = self._warped_targets(channels[:, 3:], maps, points) if self.labelled[part] else None
            return crops, recolour(crops, randoms, settings), points, targets

    def _warped_targets(self, stored: torch.Tensor, maps: np.ndarray, points: torch.Tensor) -> torch.Tensor:
        """The true targets of points in crops that these affine maps made."""
        affine = self._on_device(maps)
        sources = points @ affine[:, :, :2].mT + affine[:, None, :, 2]
        values = F.grid_sample(stored, sources[:, None], "nearest", "border", False)[:, :, 0].mT
        sides = np.array(stored.shape[:1:-1], np.float32)
        left, _, right = np.linalg.svd(sides[:, None] * maps[:, :, :2] / sides)  # the rotation, without the zoom
        targets = self.task.rotated(self.task.targets(values), self._on_device(left @ right).mT)
        return targets * (sources.abs() <= 1).all(2, keepdim=True)

    def _pseudo_labelled(
        self, crops: torch.Tensor, views: torch.Tensor, points: torch.Tensor, randoms: np.ndarray
    ) -> tuple[torch.Tensor, torch.Tensor]:
        assert self.teacher
        scale = self.teacher.description.read_size / self.model.description.read_size
        maps = self.teacher.feature_maps(
            crops if scale == 1 else F.interpolate(crops, scale_factor=scale, mode="bilinear")
        )
        outputs = self.teacher.outputs_at(maps, points)
        if self.options.cutmix:
            others = self.teacher.outputs_at([part.roll(1, 0) for part in maps], points)
            views, outputs = cutmix(views, points, outputs, others, self._on_device(randoms.astype(np.float32)))
        return views, self.task.pseudo_targets(outputs, self.options.hard)

    @torch.no_grad()
    def _update_teacher(self) -> None:
        if self.teacher and self.options.ema_rate:
            pairs = zip(self.teacher.state_dict().values(), self.model.state_dict(keep_vars=True).values(), strict=True)
            teacher, student = zip(*(pair for pair in pairs if pair[0].is_floating_point()), strict=True)
            torch._foreach_lerp_(teacher, student, self.options.ema_rate / self.micro_batches)

    def _freeze_unused(self) -> None:
        """Workers wait for a gradient of every trained parameter, and a backbone's last layers may feed no map."""
        if distributed.world() > 1:
            modes = [module.training for module in self.model.modules()]
            size, trained = self.model.description.read_size, [p for p in self.model.parameters() if p.requires_grad]
            maps = self.model.eval().feature_maps(self.model.mean.expand(1, 3, size, size))
            outputs = self.model.outputs_at(maps, self.model.mean.new_zeros(1, 1, 2))
            for parameter, gradient in zip(
                trained, torch.autograd.grad(outputs.sum(), trained, allow_unused=True), strict=True
            ):
                parameter.requires_grad_(gradient is not None)
            for module, mode in zip(self.model.modules(), modes, strict=True):
                module.training = mode
