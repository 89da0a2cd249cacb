"""Training on sampled pixels, against true labels or against a teacher that sees the student's own crop."""

import numpy as np
import torch
import torch.nn.functional as F

from sst_ray import distributed
from sst_ray.data.rows import has_targets
from sst_ray.data.streaming.batches import Batch
from sst_ray.methods.augment import recolour, warp, warps
from sst_ray.methods.objective import Objective, Setup
from sst_ray.models.dense import Dense
from sst_ray.models.store import load_network, model_folder
from sst_ray.tasks.pixelwise import task_of


class Pixelwise(Objective):
    """Options: `teacher`, the key of the model that labels tables without targets; `hard` labels; `as_in_paper` for the
    plain losses; `follow`, the share by which the teacher moves towards the student at each step; `mix`, to paste part
    of one unlabelled crop into another (CutMix, French et al. 2020); `backbone_rate`, its share of the rate.
    """

    model: Dense

    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        self.options = options = setup.options
        self.labelled = [has_targets(table) for table in setup.tables]
        self.task = task_of(self.model.description, options.get("as_in_paper", False))
        self.teacher: Dense | None = None
        if options.get("teacher"):
            teacher = load_network(model_folder(setup.store, options["teacher"]))
            assert isinstance(teacher, Dense)
            self.teacher = teacher.requires_grad_(False)

    def begin(self, device: torch.device, dtype: torch.dtype) -> None:
        super().begin(device, dtype)
        if self.teacher:
            self.teacher.eval()
        self._freeze_unused()

    def rate_share(self, name: str) -> float:
        return float(self.options.get("backbone_rate", 1)) if name.startswith("model.backbone.") else 1.0

    def forward(self, batches: list[Batch], random: np.random.Generator) -> torch.Tensor:
        self._follow()
        views, points, targets = zip(
            *(self._examples(batches, part, random) for part in range(len(batches))), strict=True
        )
        outputs = self.model.at(self.model.maps(torch.cat(views)), torch.cat(points)).split(list(map(len, views)))
        with torch.autocast(outputs[0].device.type, enabled=False):
            # A teacher already favours rare classes, and weighting its soft labels again would make them spread.
            return torch.stack(list(map(self._mean_loss, outputs, targets, self.labelled))).mean()

    def _mean_loss(self, outputs: torch.Tensor, targets: torch.Tensor, balanced: bool) -> torch.Tensor:
        weights = self.task.weights(targets) if balanced else targets.any(-1).float()
        total = distributed.total(weights.sum()).clamp(min=1e-6)  # a mask may be all ignored
        return (self.task.losses(outputs, targets) * weights).sum() * distributed.world() / total

    @torch.no_grad()
    def _examples(self, batches: list[Batch], part: int, random: np.random.Generator) -> tuple[torch.Tensor, ...]:
        """Views, points in them, and the points' targets."""
        crops, views, points, targets = self._crops(batches, part, random)
        if targets is None:
            views, targets = self._taught(crops, views, points, self._randoms(part, random, 3))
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
        maps = warps(randoms, settings, width / height)
        # A crop of the usual area keeps its own pixels, so training and prediction see things at the same scale.
        share = ((1 + settings.least_area) / 2) ** 0.5
        with torch.autocast(channels.device.type, enabled=False):
            crops = warp(channels[:, :3], maps, (round(share * height), round(share * width)), "bilinear")
            targets = self._moved_targets(channels[:, 3:], maps, points) if self.labelled[part] else None
            return crops, recolour(crops, randoms, settings), points, targets

    def _moved_targets(self, stored: torch.Tensor, maps: np.ndarray, points: torch.Tensor) -> torch.Tensor:
        affine = self._on_device(maps)
        origins = points @ affine[:, :, :2].mT + affine[:, None, :, 2]
        values = F.grid_sample(stored, origins[:, None], "nearest", "border", False)[:, :, 0].mT
        sides = np.array(stored.shape[:1:-1], np.float32)
        left, _, right = np.linalg.svd(sides[:, None] * maps[:, :, :2] / sides)  # the turn, without the zoom
        targets = self.task.turned(self.task.targets(values), self._on_device(left @ right).mT)
        return targets * (origins.abs() <= 1).all(2, keepdim=True)

    def _taught(
        self, crops: torch.Tensor, views: torch.Tensor, points: torch.Tensor, randoms: np.ndarray
    ) -> tuple[torch.Tensor, torch.Tensor]:
        assert self.teacher
        scale = self.teacher.description.read_size / self.model.description.read_size
        maps = self.teacher.maps(crops if scale == 1 else F.interpolate(crops, scale_factor=scale, mode="bilinear"))
        outputs = self.teacher.at(maps, points)
        if self.options.get("mix"):
            boxes = self._on_device(randoms.astype(np.float32))
            centres, reach = 2 * boxes[:, None, :2] - 1, 0.3 + 0.5 * boxes[:, None, 2:]
            grid = F.affine_grid(torch.eye(2, 3, device=views.device)[None], [1, *views.shape[1:]], False).float()
            pasted = ((grid.view(1, -1, 2) - centres).abs() < reach).all(2).view(len(views), 1, *views.shape[2:])
            views = torch.where(pasted, views.roll(1, 0), views)
            others = self.teacher.at([part.roll(1, 0) for part in maps], points)
            outputs = torch.where(((points - centres).abs() < reach).all(2, keepdim=True), others, outputs)
        return views, self.task.pseudo_targets(outputs, self.options.get("hard", False))

    @torch.no_grad()
    def _follow(self) -> None:
        if self.teacher and (share := self.options.get("follow")):
            pairs = zip(self.teacher.state_dict().values(), self.model.state_dict(keep_vars=True).values(), strict=True)
            slow, fast = zip(*(pair for pair in pairs if pair[0].is_floating_point()), strict=True)
            torch._foreach_lerp_(slow, fast, share / self.micro_batches)

    def _freeze_unused(self) -> None:
        """Workers wait for a gradient of every trained parameter, and a backbone's last layers may feed no map."""
        if distributed.world() > 1:
            modes = [module.training for module in self.model.modules()]
            size, trained = self.model.description.read_size, [p for p in self.model.parameters() if p.requires_grad]
            maps = self.model.eval().maps(self.model.mean.expand(1, 3, size, size))
            outputs = self.model.at(maps, self.model.mean.new_zeros(1, 1, 2))
            for parameter, gradient in zip(
                trained, torch.autograd.grad(outputs.sum(), trained, allow_unused=True), strict=True
            ):
                parameter.requires_grad_(gradient is not None)
            for module, mode in zip(self.model.modules(), modes, strict=True):
                module.training = mode
