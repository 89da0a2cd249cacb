"""Feature distillation (FD), the PFR paper's form of Li and Hoiem 2017, "Learning without Forgetting".

    loss = ||f_t(x) - f_(t-1)(x)||

It is a mean over images, so that its strength does not depend on the batch size.
"""

import torch

from sst_ray.methods.continual.regularizer import FrozenBackbone, Regularizer, Step, TaskStart
from sst_ray.methods.self_supervised.pretext import gather_batch


class FeatureDistillation(Regularizer):
    def on_task_start(self, start: TaskStart) -> None:
        self.previous = FrozenBackbone(start)

    def loss(self, step: Step) -> torch.Tensor:
        return (gather_batch(step.features) - gather_batch(self.previous(step))).norm(dim=1).mean()
