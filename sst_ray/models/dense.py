"""Networks that give outputs for any points of an image: a light pyramid on a timm backbone, and PixelNet."""

import torch
import torch.nn.functional as F
from timm.models import VGG, VisionTransformer
from torch import nn

from sst_ray.errors import InputError
from sst_ray.models.description import Description
from sst_ray.models.network import Network

_WIDTH = 64
_DETAIL_WIDTH = 32
_HYPERCOLUMN_WIDTH = 4096
_FC6_MARGIN = 3  # of its 7 by 7 filter, so that its map covers the image


class DenseNetwork(Network):
    """A network with outputs for every point of an image."""

    head: nn.Sequential
    points = 4096  # that a training step samples from each image

    @property
    def output_count(self) -> int:
        return len(self.description.classes) or 3

    @property
    def output_layers(self) -> list[nn.Module]:
        """Those whose outputs mean something else in another task."""
        return [self.head[-1]]

    def feature_maps(self, images: torch.Tensor) -> list[torch.Tensor]:
        """Feature maps of images with values from 0 to 255, of any shape, at the scale that they are read at."""
        raise NotImplementedError

    def outputs_at(self, maps: list[torch.Tensor], points: torch.Tensor) -> torch.Tensor:
        """(images, points, outputs) for points (images, points, 2) given as x and y from -1 to 1."""
        sampled = [F.grid_sample(part.float(), points[:, None], "bilinear", "border", False) for part in maps]
        return torch.cat(sampled, 1)[:, :, 0].transpose(1, 2)

    def _input(self, images: torch.Tensor, multiple: int) -> torch.Tensor:
        """Sides are multiples of the stride, so that every map covers exactly the image."""
        scale = self.description.size / self.description.read_size
        shape = [multiple * max(1, round(side * scale / multiple)) for side in images.shape[2:]]
        images = F.interpolate((images - self.mean) / self.std, shape, mode="bilinear")
        return images.to(next(self.backbone.parameters()).dtype, memory_format=torch.channels_last)


class FeaturePyramid(DenseNetwork):
    """A feature pyramid network (Lin et al. 2017): each level is brought to one width, and added to the next finer."""

    def __init__(self, description: Description, backbone: nn.Module) -> None:
        super().__init__(description, backbone)
        if not hasattr(backbone, "forward_intermediates"):
            raise InputError(f"{description.architecture} gives no feature maps. Name another --model for pixel tasks.")
        self.is_transformer = isinstance(backbone, VisionTransformer)
        self.multiple = backbone.patch_embed.patch_size[0] if isinstance(backbone, VisionTransformer) else 16
        with torch.no_grad():
            self.eval()
            widths = [level.shape[1] for level in self.levels(torch.zeros(1, 3, *[description.read_size] * 2))]
        # A transformer's tokens are too coarse for edges, so two small convolutions look at the pixels.
        self.details = nn.ModuleList(
            [_block(3, _DETAIL_WIDTH // 2, 3, 2), _block(_DETAIL_WIDTH // 2, _DETAIL_WIDTH, 3, 2)] * self.is_transformer
        )
        widths = [_DETAIL_WIDTH, *widths] if self.is_transformer else widths
        self.across = nn.ModuleList(_block(width, _WIDTH * (1 + (at > 0)), 1) for at, width in enumerate(widths))
        self.merge = nn.ModuleList(
            _block(2 * _WIDTH, 2 * _WIDTH if at > 1 else _WIDTH, 3 if at > 1 or self.is_transformer else 1)
            for at in range(1, len(widths))
        )
        self.head = nn.Sequential(_block(_WIDTH, _WIDTH, 3), nn.Conv2d(_WIDTH, self.output_count, 1))
        if self.is_transformer:  # corrects the outputs at twice their resolution, where thin things are
            fine = _DETAIL_WIDTH // 2
            self.to_fine = nn.Conv2d(_WIDTH, fine, 1)
            self.fine = nn.Sequential(_block(fine, fine, 3), nn.Conv2d(fine, self.output_count, 1))

    @property
    def output_layers(self) -> list[nn.Module]:
        return [self.head[-1], self.fine[-1]] if self.is_transformer else [self.head[-1]]

    def levels(self, images: torch.Tensor) -> list[torch.Tensor]:
        """The backbone's maps, finest first."""
        inputs, backbone = self._input(images, self.multiple), self.backbone
        if isinstance(backbone, VisionTransformer):
            depth = len(backbone.blocks)
            blocks = sorted({(depth * quarter - 1) // 4 for quarter in (2, 3, 4)})
            return [torch.cat(backbone.forward_intermediates(inputs, blocks, norm=True, intermediates_only=True), 1)]  # type: ignore[arg-type]
        return list(backbone.forward_intermediates(inputs, intermediates_only=True))[-4:]  # type: ignore[operator]

    def feature_maps(self, images: torch.Tensor) -> list[torch.Tensor]:
        return self.decode(images, self.levels(images))

    def decode(self, images: torch.Tensor, levels: list[torch.Tensor]) -> list[torch.Tensor]:
        if self.is_transformer:
            finest = self.details[0](((images - self.mean) / self.std).contiguous(memory_format=torch.channels_last))
            levels = [self.details[1](finest), *levels]
        merged = self.across[-1](levels[-1])
        for at in reversed(range(len(levels) - 1)):
            merged = _added(self.across[at](levels[at]), self.merge[at](merged))
        hidden = self.head[0](merged)
        outputs = self.head[1](hidden)
        return [_added(self.fine(_added(finest, self.to_fine(hidden))), outputs) if self.is_transformer else outputs]


class PixelNet(DenseNetwork):
    """Bansal et al. 2017: three wide layers on the hypercolumn of a VGG's five blocks and its seventh layer."""

    points = 2000

    def __init__(self, description: Description, backbone: VGG) -> None:
        super().__init__(description, backbone)
        widths = [int(level["num_chs"]) for level in backbone.feature_info[:5]]  # type: ignore[call-overload]
        self.norms = nn.ModuleList(nn.BatchNorm2d(backbone.head_hidden_size) for _ in range(2))
        layers: list[nn.Module] = []
        for width in (sum(widths) + backbone.head_hidden_size, _HYPERCOLUMN_WIDTH, _HYPERCOLUMN_WIDTH):
            layers += [nn.Linear(width, _HYPERCOLUMN_WIDTH), nn.ReLU()]
        self.head = nn.Sequential(*layers, nn.Linear(_HYPERCOLUMN_WIDTH, self.output_count))

    def feature_maps(self, images: torch.Tensor) -> list[torch.Tensor]:
        assert isinstance(self.backbone, VGG)
        values, found, top = self._input(images, 32), [], self.backbone.pre_logits
        for layer in self.backbone.features:
            if isinstance(layer, nn.MaxPool2d):
                found.append(values)
            values = layer(values)
        values = self.norms[0](top.fc1(F.pad(values, [_FC6_MARGIN] * 4))).relu()
        return [*found, self.norms[1](top.fc2(values)).relu()]

    def outputs_at(self, maps: list[torch.Tensor], points: torch.Tensor) -> torch.Tensor:
        return self.head(super().outputs_at(maps, points)).float()  # type: ignore[no-any-return]


def dense_network(description: Description, backbone: nn.Module) -> DenseNetwork:
    return PixelNet(description, backbone) if isinstance(backbone, VGG) else FeaturePyramid(description, backbone)


def _added(finer: torch.Tensor, coarser: torch.Tensor) -> torch.Tensor:
    return finer + F.interpolate(coarser, finer.shape[2:], mode="bilinear")


def _block(inputs: int, outputs: int, side: int, stride: int = 1) -> nn.Module:
    convolution = nn.Conv2d(inputs, outputs, side, stride, side // 2, bias=False)
    return nn.Sequential(convolution, nn.BatchNorm2d(outputs), nn.ReLU(inplace=True))
