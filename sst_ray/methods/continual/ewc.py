"""Elastic weight consolidation: Kirkpatrick et al. 2017, "Overcoming catastrophic forgetting in neural networks".

    loss = sum_i F_i * (w_i - old_w_i)^2

A weight's importance F_i stands for the diagonal of the Fisher information.
"""

from collections.abc import Callable

import numpy as np
import torch
from torch import nn

from sst_ray import distributed
from sst_ray.methods.continual.regularizer import Regularizer, Step, TaskStart

_MOST_BATCHES = 50  # that the importance is estimated on


class EWC(Regularizer):
    def on_task_start(self, start: TaskStart) -> None:
        self.previous = {
            name: (parameter.detach().clone(), torch.empty_like(parameter).copy_(start.importance[name]))
            for name, parameter in start.model.backbone.named_parameters()
        }

    def loss(self, step: Step) -> torch.Tensor:
        weights = ((value, *self.previous[name]) for name, value in step.model.backbone.named_parameters())
        return torch.stack([(importance * (value - old).square()).sum() for value, old, importance in weights]).sum()


def updated_importance(
    earlier: dict[str, torch.Tensor], backbone: nn.Module, next_loss: Callable[[], torch.Tensor], steps: int
) -> dict[str, torch.Tensor]:
    """The mean squared gradient of the loss after a task of so many steps, averaged with the earlier tasks'."""
    parameters = dict(backbone.requires_grad_().named_parameters())
    count = int(np.clip(steps // 20, 2, _MOST_BATCHES))
    found = {name: torch.zeros_like(parameter) for name, parameter in parameters.items()}
    for _ in range(count):
        gradients = torch.autograd.grad(next_loss(), list(parameters.values()), materialize_grads=True)
        for name, gradient in zip(parameters, gradients, strict=True):
            found[name] += (distributed.total(gradient) / distributed.world()).square() / count
    return {name: (new.cpu() + earlier.get(name, new).cpu()) / 2 for name, new in found.items()}
