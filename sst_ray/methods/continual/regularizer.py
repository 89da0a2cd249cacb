"""What a regularizer is given, and the frozen copy of the previous task's backbone that most of them compare with."""

import copy
from functools import partial
from typing import Any, NamedTuple, TypeVar

import torch
from torch import nn

from sst_ray.methods.self_supervised.pretext import Pretext
from sst_ray.models.classifier import Classifier
from sst_ray.models.network import for_inference

M = TypeVar("M", bound=nn.Module)


class TaskStart(NamedTuple):
    """The networks as the previous task left them."""

    model: Classifier
    pretext: Pretext
    importance: dict[str, torch.Tensor]  # of each of the backbone's parameters, if it was estimated
    dtype: torch.dtype  # that this task computes in


class Step(NamedTuple):
    """Both views of this worker's images, and the outputs of the networks that are being trained."""

    inputs: torch.Tensor
    features: torch.Tensor
    projected: torch.Tensor
    model: Classifier
    pretext: Pretext
    micro_batches: int = 1


class Regularizer(nn.Module):
    """In checkpoints and in carried state, a regularizer's `predictor` has the name `back`."""

    def __init__(self, features: int, pretext: Pretext) -> None:
        super().__init__()
        self.register_state_dict_post_hook(partial(_rename, "predictor.", "back."))
        self.register_load_state_dict_pre_hook(partial(_rename, "back.", "predictor."))

    def on_task_start(self, start: TaskStart) -> None:
        """Keeps what `loss` needs of the previous task. That is neither trained nor stored."""
        raise NotImplementedError

    def loss(self, step: Step) -> torch.Tensor:
        raise NotImplementedError


class FrozenBackbone:
    """Not a module, so that it stays out of its owner's parameters and state."""

    def __init__(self, start: TaskStart, with_projector: bool = False) -> None:
        uses_batch_statistics = any(part.training and hasattr(part, "running_mean") for part in start.model.modules())
        self.model = _frozen_copy(start.model) if uses_batch_statistics else for_inference(start.model, start.dtype)
        self.projector = _frozen_copy(start.pretext.projector) if with_projector else nn.Identity()

    @torch.no_grad()
    def __call__(self, step: Step) -> torch.Tensor:
        inputs = step.inputs.to(next(self.model.backbone.parameters()).dtype)
        features = torch.cat([self.model.embed(part) for part in inputs.tensor_split(step.micro_batches)])
        return self.projector(features)  # type: ignore[no-any-return]


def _frozen_copy(module: M) -> M:
    """It normalises by the batch where the original does, but keeps no statistics."""
    frozen = copy.deepcopy(module).requires_grad_(False)
    for part in frozen.modules():
        if isinstance(part, nn.modules.batchnorm._BatchNorm):
            part.track_running_stats = False
        else:
            part.training = False
    return frozen


def _rename(old: str, new: str, module: nn.Module, state: dict[str, Any], prefix: str, *_: Any) -> None:
    for name in [name for name in state if name.startswith(prefix + old)]:
        state[prefix + new + name.removeprefix(prefix + old)] = state.pop(name)
