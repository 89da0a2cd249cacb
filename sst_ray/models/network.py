"""What all models have: a timm backbone, a description, and their own preprocessing."""

import copy
from itertools import pairwise
from typing import TypeVar

import timm
import torch
from timm.models import ResNet
from timm.models.resnet import BasicBlock, Bottleneck
from torch import nn
from torch.nn.utils import fuse_conv_bn_eval

from sst_ray.models.description import Description


class Network(nn.Module):
    mean: torch.Tensor
    std: torch.Tensor

    def __init__(self, description: Description, backbone: nn.Module) -> None:
        super().__init__()
        self.description = description
        self.backbone = backbone
        for name in ("mean", "std"):
            values = torch.tensor(getattr(description, name), device="cpu").view(1, 3, 1, 1) * 255
            self.register_buffer(name, values, persistent=False)


N = TypeVar("N", bound=Network)


def for_inference(model: N, dtype: torch.dtype) -> N:
    """A copy that only predicts, and does so faster. Its backbone takes inputs of `dtype`."""
    fast = copy.deepcopy(model).eval().requires_grad_(False)
    _fold_batch_norms(fast.backbone)
    fast.backbone.to(dtype=dtype, memory_format=torch.channels_last)  # type: ignore[call-overload]
    return fast


def make_backbone(description: Description, pretrained: bool = False, weights_file: str | None = None) -> nn.Module:
    config = timm.get_pretrained_cfg(description.architecture)
    options: dict[str, object] = {"img_size": description.size} if config and config.fixed_input_size else {}
    if description.is_dense and timm.models.is_model_in_modules(description.architecture, ["vision_transformer"]):
        options["dynamic_img_size"] = True
    if not pretrained and timm.models.is_model_in_modules(description.architecture, ["resnet"]):
        options["zero_init_last"] = False  # plain He initialisation
    if weights_file:
        options["pretrained_cfg_overlay"] = {"file": weights_file, "custom_load": False}
    backbone = timm.create_model(description.architecture, pretrained, num_classes=0, **options)  # type: ignore[arg-type]
    if description.stem_stride:
        assert isinstance(backbone, ResNet)
        stem = nn.Conv2d(3, len(backbone.state_dict()["bn1.weight"]), 3, description.stem_stride, 1, bias=False)
        nn.init.kaiming_normal_(stem.weight, mode="fan_out", nonlinearity="relu")
        backbone.conv1, backbone.maxpool = stem, nn.Identity()  # type: ignore[assignment]
    return backbone


def _fold_batch_norms(network: nn.Module) -> None:
    """Folds each of a ResNet's BatchNorms into the convolution before it."""
    if not isinstance(network, ResNet):
        return  # elsewhere, the order of modules need not be the order of calls
    for module in network.modules():
        if isinstance(module, ResNet | BasicBlock | Bottleneck | nn.Sequential):
            children = list(module.named_children())
            for (first, convolution), (second, norm) in pairwise(children):
                if type(convolution) is nn.Conv2d and type(norm) is nn.BatchNorm2d:
                    setattr(module, first, fuse_conv_bn_eval(convolution, norm))
                    setattr(module, second, nn.Identity())
