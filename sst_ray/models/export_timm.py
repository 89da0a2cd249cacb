"""A model as a safetensors file whose names are those of timm's own classifier."""

import json
from typing import Any

import timm
import torch

from sst_ray.models.classifier import Classifier
from sst_ray.models.export_common import Activation, metadata, require_same_scores
from sst_ray.models.store import tensors_to_bytes


def timm_bytes(model: Classifier, activation: Activation) -> bytes:
    """The temperature is folded into the head, so the activation of the logits gives the calibrated scores."""
    description = model.description
    arguments: dict[str, Any] = {"num_classes": len(description.classes)}
    config = timm.get_pretrained_cfg(description.architecture)
    if config and config.fixed_input_size:
        arguments["img_size"] = description.size
    network: Any = timm.create_model(description.architecture, **arguments).eval()
    if description.stem_stride:
        network.conv1, network.maxpool = model.backbone.conv1, model.backbone.maxpool
    if description.taps:
        network.head = torch.nn.Linear(model.head.in_features, model.head.out_features)

    # What the backbone lacks is the head, which each family names otherwise. Some have two, or a convolution.
    weights, head = network.state_dict(), model.head.state_dict()
    for name in network.load_state_dict(model.backbone.state_dict(), strict=False).missing_keys:
        own = head.get(name.rpartition(".")[2])
        if own is not None and own.numel() == weights[name].numel():
            weights[name].copy_(own.view_as(weights[name]) / description.temperature)

    def scores(pixels: torch.Tensor) -> torch.Tensor:
        inputs = model.prepare(pixels)
        return activation(network.head(model.embed(inputs)) if description.taps else network(inputs))

    if description.classes:  # a bare backbone is timm's own network
        require_same_scores(model, activation, scores, "Use --format onnx.")
    notes = metadata(description.model_copy(update={"temperature": 1.0}))
    return tensors_to_bytes(weights, {**notes, "arguments": json.dumps(arguments), "format": "pt"})
