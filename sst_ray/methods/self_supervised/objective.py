"""One task of continual learning: a self-supervised loss, plus `strength` times a regularizer against forgetting."""

from collections.abc import Callable, Iterator
from typing import Literal

import numpy as np
import safetensors.torch
import torch
from pydantic import Field, NonNegativeFloat, PositiveInt
from torch import nn
from torch.utils.checkpoint import checkpoint

from sst_ray import distributed, storage
from sst_ray.data.streaming.batches import Batch
from sst_ray.methods.continual import ewc
from sst_ray.methods.continual.cassle import CaSSLe
from sst_ray.methods.continual.feature_distillation import FeatureDistillation
from sst_ray.methods.continual.pfr import PFR
from sst_ray.methods.continual.regularizer import Step, TaskStart
from sst_ray.methods.objective import CARRIED, ImageObjective, Losses, Setup
from sst_ray.methods.self_supervised.barlow_twins import BarlowTwins
from sst_ray.methods.self_supervised.simclr import SimCLR
from sst_ray.methods.self_supervised.simsiam import SimSiam

PRETEXTS = {"barlow": BarlowTwins, "simclr": SimCLR, "simsiam": SimSiam}
REGULARIZERS = {"fd": FeatureDistillation, "pfr": PFR, "cassle": CaSSLe, "ewc": ewc.EWC}
_IMPORTANCE = "importance/"


class SelfSupervised(ImageObjective):
    class Options(ImageObjective.Options):
        pretext: Literal["barlow", "simclr", "simsiam"] = Field(alias="objective")
        width: PositiveInt  # of the projector
        regularizer: Literal["fd", "pfr", "cassle", "ewc"] | None = None
        strength: NonNegativeFloat = 1
        backbone_rate: NonNegativeFloat  # a factor of the learning rate; at 0 the backbone is frozen
        projector_rate: NonNegativeFloat
        freeze_norms: bool  # the backbone's BatchNorm statistics
        estimate_importance: bool = Field(alias="weigh")  # after training, for EWC in the next task

    options: Options

    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        options, features = self.options, self.model.head.in_features
        with torch.random.fork_rng(devices=[]):
            torch.manual_seed(setup.seed)
            self.pretext = PRETEXTS[options.pretext](features, options.width)
            kind = REGULARIZERS.get(options.regularizer or "")
            self.regularizer = kind(features, self.pretext) if kind else None
        url = f"{setup.store}/{setup.start}/{CARRIED}"
        carried = safetensors.torch.load(storage.read_bytes(url)) if storage.exists(url) else {}
        self.load_state_dict(carried, strict=False)
        self.importance = {name.removeprefix(_IMPORTANCE): v for name, v in carried.items() if _IMPORTANCE in name}
        self.model.head.requires_grad_(False)
        self.model.backbone.requires_grad_(options.backbone_rate > 0)

    def on_train_start(self, device: torch.device, dtype: torch.dtype) -> None:
        super().on_train_start(device, dtype)
        for part in self.model.backbone.modules():
            if self.options.freeze_norms and isinstance(part, nn.modules.batchnorm._BatchNorm):
                part.eval()
        if self.regularizer:
            self.regularizer.on_task_start(TaskStart(self.model, self.pretext, self.importance, dtype))

    def lr_factor(self, name: str) -> float:
        return self.options.backbone_rate if name.startswith("model.") else self.options.projector_rate

    def split_batches(self, batches: list[Batch]) -> Iterator[tuple[list[Batch], float, bool]]:
        """These losses compare all of a batch's images, so only the backbone works in micro-batches."""
        yield batches, 1.0, True

    def forward(self, batches: list[Batch], random: np.random.Generator) -> Losses:
        inputs = torch.cat([self._view(batches, 0, random, self.schedule.augment) for _ in range(2)])
        features = self._features(inputs)
        projected = self.pretext.projector(features)
        losses = {"self_supervised": self.pretext(projected)}
        if self.regularizer:
            step = Step(inputs, features, projected, self.model, self.pretext, self.micro_batches)
            losses["regularizer"] = self.options.strength * self.regularizer.loss(step)
        return losses

    def _features(self, inputs: torch.Tensor) -> torch.Tensor:
        """A micro-batch's activations are not kept, but computed again in the backward pass."""
        if self.micro_batches == 1:
            return self.model.embed(inputs)

        def embed(part: torch.Tensor) -> torch.Tensor:
            with distributed.batch_norm_scope(part.device):
                return self.model.embed(part)

        parts = inputs.tensor_split(self.micro_batches)
        return torch.cat([checkpoint(embed, part, use_reentrant=False) for part in parts])

    def on_train_end(self, next_losses: Callable[[], Losses], steps: int) -> None:
        if self.options.estimate_importance:
            regularizer, self.regularizer = self.regularizer, None  # so that its BatchNorm statistics stay as they are
            self.importance = ewc.updated_importance(
                self.importance, self.model.backbone, lambda: next_losses()["self_supervised"], steps
            )
            self.regularizer = regularizer

    def carried_state(self) -> dict[str, torch.Tensor]:
        layers = {name: value for name, value in self.state_dict().items() if not name.startswith("model.")}
        importance = self.importance if self.options.estimate_importance else {}
        return layers | {_IMPORTANCE + name: value for name, value in importance.items()}
