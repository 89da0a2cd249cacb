"""What every exported file carries, and the check that it must pass."""

import json
from collections.abc import Callable

import torch

from sst_ray.errors import RunError
from sst_ray.models.classifier import Classifier
from sst_ray.models.description import Description

_MOST_SCORE_ERROR = 1e-3
Activation = Callable[[torch.Tensor], torch.Tensor]  # the task's, from logits to scores


def metadata(description: Description) -> dict[str, str]:
    return {
        "architecture": description.architecture,
        "classes": json.dumps(description.classes),
        "description": description.model_dump_json(),
    }


@torch.no_grad()
def require_same_scores(
    model: Classifier, activation: Activation, exported: Callable[[torch.Tensor], torch.Tensor], remedy: str
) -> None:
    """timm has many architectures, and one that converts wrongly must not do so in silence."""
    description = model.description
    shape = (3, description.read_size, description.read_size, 3)
    pixels = torch.randint(256, shape, dtype=torch.uint8, generator=torch.Generator().manual_seed(0))
    expected = activation(model(model.prepare(pixels)) / description.temperature)
    error = float((exported(pixels) - expected).abs().max())
    if not error <= _MOST_SCORE_ERROR:
        raise RunError(f"The exported {description.architecture}'s scores are off by {error:.2g}. {remedy}")
