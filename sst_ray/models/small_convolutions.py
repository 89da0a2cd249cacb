"""On a CPU in bf16, convolving a tiny map and its gradient takes two to three times as long as a matrix product."""

import torch
import torch.nn.functional as F
from torch import nn

_MOST_POSITIONS = 9  # of the output


def multiply_small_maps(network: nn.Module) -> None:
    """Has 3x3 convolutions use a matrix product for tiny maps, in place. Parameters keep their names."""
    for part in network.modules():
        if type(part) is nn.Conv2d:
            form = part.kernel_size, part.padding, part.dilation, part.groups, part.padding_mode
            if form == ((3, 3), (1, 1), (1, 1), 1, "zeros"):
                part.__class__ = _Convolution


class _Convolution(nn.Conv2d):
    def forward(self, maps: torch.Tensor) -> torch.Tensor:
        (height, width), (down, across) = maps.shape[2:], self.stride
        if -(-height // down) * -(-width // across) > _MOST_POSITIONS:
            return super().forward(maps)
        padded = F.pad(maps.permute(0, 2, 3, 1), (0, 0, 1, 1, 1, 1))
        shifted = [padded[:, y : y + height : down, x : x + width : across] for y in range(3) for x in range(3)]
        kernels = self.weight.permute(0, 2, 3, 1).flatten(1)
        return F.linear(torch.cat(shifted, 3), kernels, self.bias).permute(0, 3, 1, 2)
