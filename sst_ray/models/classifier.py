"""A timm backbone with a linear head and its own preprocessing."""

import warnings

import torch
import torch.nn.functional as F
from timm.models import VisionTransformer
from torch import nn

from sst_ray.models.description import Description
from sst_ray.models.network import Network
from sst_ray.models.unknown_detector import UnknownDetector


class Classifier(Network):
    def __init__(self, description: Description, backbone: nn.Module) -> None:
        super().__init__(description, backbone)
        width = int(getattr(backbone, "head_hidden_size", None) or backbone.num_features)  # type: ignore[arg-type]
        with warnings.catch_warnings(action="ignore"):  # that a head with no classes is empty
            self.head = nn.Linear(width * (2 * len(description.taps) or 1), len(description.classes))
        rank = description.unknown_rank
        self.unknown = UnknownDetector(self.head.in_features, rank) if rank else None

    def set_detector(self, detector: UnknownDetector | None) -> None:
        self.unknown = detector
        self.description = self.description.model_copy(update={"unknown_rank": detector and len(detector.basis)})

    def is_unknown(self, embeddings: torch.Tensor) -> torch.Tensor:
        """Marks the images that have none of the classes. A model without a detector marks none."""
        return self.unknown(embeddings) if self.unknown else torch.zeros_like(embeddings[:, 0], dtype=torch.bool)

    def prepare(self, pixels: torch.Tensor) -> torch.Tensor:
        """uint8 (images, read_size, read_size, 3) to the network's input, without augmentation."""
        side = self.description.read_size
        margin = round(side * (1 - self.description.crop) / 2)
        return self.normalise(pixels[:, margin : side - margin, margin : side - margin].permute(0, 3, 1, 2).float())

    def normalise(self, images: torch.Tensor) -> torch.Tensor:
        """Square images with values from 0 to 255 to the network's input."""
        images = (images - self.mean) / self.std
        if images.shape[-1] != self.description.size:
            # Bicubic takes twice as long with channels last.
            images = F.interpolate(images.contiguous(), self.description.size, mode="bicubic")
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
