"""A timm backbone with a linear head and its own preprocessing."""

import timm
import torch
import torch.nn.functional as F
from timm.models import ResNet, VisionTransformer
from torch import nn

from sst_ray.models.description import Description


class Classifier(nn.Module):
    mean: torch.Tensor
    std: torch.Tensor

    def __init__(self, description: Description, backbone: nn.Module) -> None:
        super().__init__()
        self.description = description
        self.backbone = backbone
        width = int(getattr(backbone, "head_hidden_size", None) or backbone.num_features)  # type: ignore[arg-type]
        self.head = nn.Linear(width * (2 * len(description.taps) or 1), len(description.classes))
        for name in ("mean", "std"):
            values = torch.tensor(getattr(description, name), device="cpu").view(1, 3, 1, 1) * 255
            self.register_buffer(name, values, persistent=False)

    def prepare(self, pixels: torch.Tensor) -> torch.Tensor:
        """uint8 (images, read_size, read_size, 3) to the network's input, without augmentation."""
        side = self.description.read_size
        margin = round(side * (1 - self.description.crop) / 2)
        return self.normalise(pixels[:, margin : side - margin, margin : side - margin].permute(0, 3, 1, 2).float())

    def normalise(self, images: torch.Tensor) -> torch.Tensor:
        """Square images with values from 0 to 255 to the network's input."""
        images = (images - self.mean) / self.std
        if images.shape[-1] != self.description.size:
            images = F.interpolate(images, self.description.size, mode="bicubic")
        return images.contiguous(memory_format=torch.channels_last)

    def embed(self, inputs: torch.Tensor) -> torch.Tensor:
        if not self.description.taps:
            return self.backbone(inputs)
        assert isinstance(self.backbone, VisionTransformer)
        vit, pooled = self.backbone, []
        tokens = vit.norm_pre(vit._pos_embed(vit.patch_embed(inputs)))
        for depth, block in enumerate(vit.blocks):
            tokens = block(tokens)
            if depth in self.description.taps:
                normed = vit.norm(tokens)
                pooled += [normed[:, 0], normed[:, vit.num_prefix_tokens :].mean(1)]
        return torch.cat(pooled, 1)

    def forward(self, inputs: torch.Tensor) -> torch.Tensor:
        return self.head(self.embed(inputs))


def make_backbone(description: Description, pretrained: bool = False, weights_file: str | None = None) -> nn.Module:
    config = timm.get_pretrained_cfg(description.architecture)
    options: dict[str, object] = {"img_size": description.size} if config and config.fixed_input_size else {}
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
