"""CaSSLe: Fini et al. 2022, "Self-Supervised Models are Continual Learners".

    loss = L_ssl(predictor(z_t(x)), z_(t-1)(x))

As PFR, but on the projector's output z, and with the self-supervised method's own loss.
"""

import torch

from sst_ray.methods.continual.regularizer import FrozenBackbone, Regularizer, Step, TaskStart
from sst_ray.methods.self_supervised.pretext import Pretext, gather_views, mlp


class CaSSLe(Regularizer):
    def __init__(self, features: int, pretext: Pretext) -> None:
        super().__init__(features, pretext)
        self.predictor = mlp(pretext.width, pretext.width, pretext.width)

    def on_task_start(self, start: TaskStart) -> None:
        self.previous = FrozenBackbone(start, with_projector=True)

    def loss(self, step: Step) -> torch.Tensor:
        old, predicted = gather_views(self.previous(step)), gather_views(self.predictor(step.projected))
        first, second = map(step.pretext.loss, predicted, old)
        return (first + second) / 2
