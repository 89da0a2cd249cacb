"""One task of continual learning: a self-supervised loss, plus a regularizer against the model as it was."""

from collections.abc import Callable, Iterator

import numpy as np
import safetensors.torch
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from sst_ray import distributed, storage
from sst_ray.data.streaming.batches import Batch
from sst_ray.methods.objective import CARRIED, OnSquares, Setup
from sst_ray.methods.pretexts import PRETEXTS
from sst_ray.methods.regularizers import REGULARIZERS, Step

_IMPORTANCE = "importance/"
_MOST_IMPORTANCE_STEPS = 50


class SelfSupervised(OnSquares):
    """Options: `objective` and `width`; `regularizer` and `strength`; `backbone_rate`, which may be 0, and
    `projector_rate`; `freeze_norms`; and `weigh`, to measure at the end how much each weight matters, for EWC.
    """

    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        self.options = options = setup.options
        features = self.model.head.in_features
        with torch.random.fork_rng(devices=[]):
            torch.manual_seed(setup.seed)
            self.pretext = PRETEXTS[options["objective"]](features, options["width"])
            kind = REGULARIZERS.get(options.get("regularizer", ""))
            self.regularizer = kind(features, self.pretext) if kind else None
        url = f"{setup.store}/{setup.start}/{CARRIED}"
        carried = safetensors.torch.load(storage.read_bytes(url)) if storage.exists(url) else {}
        self.load_state_dict(carried, strict=False)
        self.importance = {name.removeprefix(_IMPORTANCE): v for name, v in carried.items() if _IMPORTANCE in name}
        self.model.head.requires_grad_(False)
        self.model.backbone.requires_grad_(options["backbone_rate"] > 0)

    def begin(self, device: torch.device, dtype: torch.dtype) -> None:
        super().begin(device, dtype)
        for part in self.model.backbone.modules():
            if self.options["freeze_norms"] and isinstance(part, nn.modules.batchnorm._BatchNorm):
                part.eval()
        if self.regularizer:
            self.regularizer.remember(self.model, self.pretext, self.importance, dtype)

    def rate_share(self, name: str) -> float:
        return float(self.options["backbone_rate" if name.startswith("model.") else "projector_rate"])

    def passes(self, batches: list[Batch]) -> Iterator[tuple[list[Batch], float, bool]]:
        """These losses compare all of a batch's images, so only the backbone works in micro-batches."""
        yield batches, 1.0, True

    def forward(self, batches: list[Batch], random: np.random.Generator) -> torch.Tensor:
        inputs = torch.cat([self._view(batches, 0, random, self.schedule.augment) for _ in range(2)])
        features = self._features(inputs)
        projected = self.pretext.projector(features)
        loss: torch.Tensor = self.pretext(projected)
        if self.regularizer:
            step = Step(inputs, features, projected, self.model, self.pretext, self.micro_batches)
            loss = loss + self.options["strength"] * self.regularizer(step)
        return loss

    def _features(self, inputs: torch.Tensor) -> torch.Tensor:
        """A micro-batch's activations are not kept, but computed again in the backward pass."""
        if self.micro_batches == 1:
            return self.model.embed(inputs)

        def embed(part: torch.Tensor) -> torch.Tensor:
            with distributed.batch_norm_scope(part.device):
                return self.model.embed(part)

        parts = inputs.tensor_split(self.micro_batches)
        return torch.cat([checkpoint(embed, part, use_reentrant=False) for part in parts])

    def conclude(self, next_loss: Callable[[], torch.Tensor], steps: int) -> None:
        """Importance is the mean squared gradient of the self-supervised loss, averaged with the earlier tasks'."""
        if not self.options["weigh"]:
            return
        regularizer, self.regularizer = self.regularizer, None
        parameters = dict(self.model.backbone.requires_grad_().named_parameters())
        count = int(np.clip(steps // 20, 2, _MOST_IMPORTANCE_STEPS))
        found = {name: torch.zeros_like(parameter) for name, parameter in parameters.items()}
        for _ in range(count):
            gradients = torch.autograd.grad(next_loss(), list(parameters.values()), materialize_grads=True)
            for name, gradient in zip(parameters, gradients, strict=True):
                found[name] += (distributed.total(gradient) / distributed.world()).square() / count
        self.importance = {name: (new.cpu() + self.importance.get(name, new).cpu()) / 2 for name, new in found.items()}
        self.regularizer = regularizer

    def carried(self) -> dict[str, torch.Tensor]:
        layers = {name: value for name, value in self.state_dict().items() if not name.startswith("model.")}
        return layers | {_IMPORTANCE + name: value for name, value in self.importance.items() if self.options["weigh"]}
