"""What keeps a backbone from forgetting. Each works with every self-supervised objective."""

import copy
from typing import NamedTuple, TypeVar

import torch
from torch import nn

from sst_ray.methods import views
from sst_ray.methods.pretexts import Pretext, both_views, perceptron
from sst_ray.models.classifier import Classifier
from sst_ray.models.network import for_inference

M = TypeVar("M", bound=nn.Module)


class Step(NamedTuple):
    """Both views of this worker's images, and what the model makes of them."""

    inputs: torch.Tensor
    features: torch.Tensor
    projected: torch.Tensor
    model: Classifier
    pretext: Pretext
    micro_batches: int = 1


class Regularizer(nn.Module):
    def __init__(self, features: int, pretext: Pretext) -> None:
        super().__init__()

    def remember(
        self, model: Classifier, pretext: Pretext, importance: dict[str, torch.Tensor], dtype: torch.dtype
    ) -> None:
        """Takes note of the model as the task finds it. That is no part of the state, and is never trained."""
        self.old = [_frozen(model) if _uses_batch_statistics(model) else for_inference(model, dtype)]

    @torch.no_grad()
    def _old_features(self, step: Step) -> torch.Tensor:
        inputs = step.inputs.to(next(self.old[0].backbone.parameters()).dtype)
        return torch.cat([self.old[0].embed(part) for part in inputs.tensor_split(step.micro_batches)])


class FeatureDistillation(Regularizer):
    def forward(self, step: Step) -> torch.Tensor:
        return views.distance(_whole(step.features), _whole(self._old_features(step)))


class Projected(Regularizer):
    """PFR: the new features need only hold enough for a small network to recover the old ones."""

    def __init__(self, features: int, pretext: Pretext) -> None:
        super().__init__(features, pretext)
        self.back = perceptron(features, features // 2, features)

    def forward(self, step: Step) -> torch.Tensor:
        return views.negative_cosine(_whole(self.back(step.features)), _whole(self._old_features(step)))


class Cassle(Regularizer):
    """Fini et al. 2022: the same idea on the projector's output, with the objective's own loss."""

    def __init__(self, features: int, pretext: Pretext) -> None:
        super().__init__(features, pretext)
        self.back = perceptron(pretext.width, pretext.width, pretext.width)

    def remember(
        self, model: Classifier, pretext: Pretext, importance: dict[str, torch.Tensor], dtype: torch.dtype
    ) -> None:
        super().remember(model, pretext, importance, dtype)
        self.old_projector = [_frozen(pretext.projector)]

    def forward(self, step: Step) -> torch.Tensor:
        with torch.no_grad():
            old = both_views(self.old_projector[0](self._old_features(step)))
        return sum(map(step.pretext.compare, both_views(self.back(step.projected)), old)) / 2  # type: ignore[return-value]


class ElasticWeights(Regularizer):
    """EWC (Kirkpatrick et al. 2017)."""

    def remember(
        self, model: Classifier, pretext: Pretext, importance: dict[str, torch.Tensor], dtype: torch.dtype
    ) -> None:
        self.anchors = {
            name: (parameter.detach().clone(), torch.empty_like(parameter).copy_(importance[name]))
            for name, parameter in model.backbone.named_parameters()
        }

    def forward(self, step: Step) -> torch.Tensor:
        pairs = ((value, *self.anchors[name]) for name, value in step.model.backbone.named_parameters())
        return torch.stack([(weight * (value - old).square()).sum() for value, old, weight in pairs]).sum()


REGULARIZERS = {"fd": FeatureDistillation, "pfr": Projected, "cassle": Cassle, "ewc": ElasticWeights}


def _whole(values: torch.Tensor) -> torch.Tensor:
    return torch.cat(both_views(values))


def _uses_batch_statistics(module: nn.Module) -> bool:
    return any(part.training and hasattr(part, "running_mean") for part in module.modules())


def _frozen(module: M) -> M:
    """A copy that normalises by the batch where the original does, but keeps no statistics."""
    frozen = copy.deepcopy(module).requires_grad_(False)
    for part in frozen.modules():
        if isinstance(part, nn.modules.batchnorm._BatchNorm):
            part.track_running_stats = False
        else:
            part.training = False
    return frozen
