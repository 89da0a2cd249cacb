"""Projected Functional Regularization (PFR).

Gomez-Villa et al. 2022, "Continually Learning Self-Supervised Representations with Projected Functional
Regularization". On task t, the self-supervised loss gets the further term

    lambda * -cos(m(f_t(x)), f_(t-1)(x))

f_t is the backbone and f_(t-1) its frozen copy from the end of the previous task. The temporal projector m, here
`predictor`, is trained with the backbone. New features cost nothing as long as m can still recover the old ones.
"""

import torch
import torch.nn.functional as F

from sst_ray.methods.continual.regularizer import FrozenBackbone, Regularizer, Step, TaskStart
from sst_ray.methods.self_supervised.pretext import Pretext, gather_batch, mlp


class PFR(Regularizer):
    def __init__(self, features: int, pretext: Pretext) -> None:
        super().__init__(features, pretext)
        self.predictor = mlp(features, features // 2, features)

    def on_task_start(self, start: TaskStart) -> None:
        self.previous = FrozenBackbone(start)

    def loss(self, step: Step) -> torch.Tensor:
        predicted, old = gather_batch(self.predictor(step.features)), gather_batch(self.previous(step))
        return -F.cosine_similarity(predicted, old).mean()
