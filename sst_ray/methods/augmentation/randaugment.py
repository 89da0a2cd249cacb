"""RandAugment (Cubuk et al. 2020) and Cutout (DeVries and Taylor 2017), on whole batches on the device.

The operations, their ranges and their chances are those of the code of FixMatch's authors. Images are square floats
(images, 3, side, side) from 0 to 255. All choices are made on the host, which therefore never waits for the device.
"""

from collections.abc import Callable
from functools import partial

import numpy as np
import torch
import torch.nn.functional as F
from torchvision.transforms.v2 import functional as transforms

from sst_ray import devices
from sst_ray.methods.augmentation.augment import GREY, cutout_mask, tensor_like, warp

_LAYERS = 2  # operations that are drawn for each image
_CHANCE = 0.5  # that a drawn operation is applied
_MAGNITUDES = np.arange(1, 10) / 10
_RANDOMS_PER_LAYER = 4
RANDAUGMENT_RANDOMS = _LAYERS * _RANDOMS_PER_LAYER + 2  # for each image; the last two place Cutout's square

_MOST_DEGREES, _MOST_SHEAR, _MOST_SHIFT = 30, 0.3, 10 / 32  # the shift is a share of the side
_LEAST_FACTOR, _MOST_FACTOR = 0.1, 1.9  # of brightness, colour, contrast and sharpness
_MOST_BITS = 4  # that posterising keeps

# Takes images and a magnitude from -1 to 1 for each. Only the geometric operations heed its sign.
Operation = Callable[[torch.Tensor, np.ndarray], torch.Tensor]


def rand_augment(images: torch.Tensor, randoms: np.ndarray) -> torch.Tensor:
    """`randoms` are (images, RANDAUGMENT_RANDOMS), in [0, 1)."""
    images = images.clamp(0, 255)
    for choice, chance, level, sign in randoms[:, :-2].T.reshape(_LAYERS, _RANDOMS_PER_LAYER, -1):
        numbers = (choice * len(OPERATIONS)).astype(int)
        magnitudes = _MAGNITUDES[(level * len(_MAGNITUDES)).astype(int)] * np.where(sign < 0.5, -1, 1)
        for number, operation in enumerate(OPERATIONS.values()):
            chosen = np.flatnonzero((numbers == number) & (chance < _CHANCE))
            if len(chosen):
                places = devices.moved(chosen, images.device)
                images[places] = operation(images[places], magnitudes[chosen]).clamp(0, 255)
    across, down = _each(images, randoms[:, -2]), _each(images, randoms[:, -1])
    return images.masked_fill(cutout_mask(images, across, down), GREY)


def _auto_contrast(images: torch.Tensor, magnitudes: np.ndarray) -> torch.Tensor:
    least, most = images.amin((2, 3), keepdim=True), images.amax((2, 3), keepdim=True)
    return torch.where(most - least >= 1, (images - least) * 255 / (most - least), images)


def _equalize(images: torch.Tensor, magnitudes: np.ndarray) -> torch.Tensor:
    return transforms.equalize(images.round().byte()).to(images.dtype)  # type: ignore[no-any-return]


def _posterize(images: torch.Tensor, magnitudes: np.ndarray) -> torch.Tensor:
    bits = _MOST_BITS - np.floor(_MOST_BITS * abs(magnitudes))
    step = _each(images, 2 ** (8 - bits))
    return (images.round() / step).floor() * step


def _solarize(images: torch.Tensor, magnitudes: np.ndarray) -> torch.Tensor:
    return torch.where(images >= _each(images, 256 * (1 - abs(magnitudes))), 255 - images, images)


def _enhance(
    without: Callable[[torch.Tensor], torch.Tensor], images: torch.Tensor, magnitudes: np.ndarray
) -> torch.Tensor:
    """Scales an image's difference from itself `without` some quality, such as its colour."""
    factors = _LEAST_FACTOR + (_MOST_FACTOR - _LEAST_FACTOR) * abs(magnitudes)
    return torch.lerp(without(images), images, _each(images, factors))


def _mean_grey(images: torch.Tensor) -> torch.Tensor:
    return transforms.rgb_to_grayscale(images).mean((2, 3), keepdim=True)  # type: ignore[no-any-return]


def _smoothed(images: torch.Tensor) -> torch.Tensor:
    """Pillow's SMOOTH filter, in which a pixel counts five times and each of its eight neighbours once."""
    return (9 * F.avg_pool2d(images, 3, 1, 1, count_include_pad=False) + 4 * images) / 13


def _rotate(images: torch.Tensor, magnitudes: np.ndarray) -> torch.Tensor:
    angles = np.radians(_MOST_DEGREES * magnitudes)
    cos, sin, zero = np.cos(angles), np.sin(angles), np.zeros_like(angles)
    return _warp(images, np.array([[cos, -sin, zero], [sin, cos, zero]]).transpose(2, 0, 1))


def _shear(axis: int, images: torch.Tensor, magnitudes: np.ndarray) -> torch.Tensor:
    maps = np.tile(np.eye(2, 3), (len(images), 1, 1))
    maps[:, axis, 1 - axis] = _MOST_SHEAR * magnitudes
    return _warp(images, maps)


def _translate(axis: int, images: torch.Tensor, magnitudes: np.ndarray) -> torch.Tensor:
    maps = np.tile(np.eye(2, 3), (len(images), 1, 1))
    maps[:, axis, 2] = 2 * _MOST_SHIFT * magnitudes  # coordinates run from -1 to 1
    return _warp(images, maps)


def _warp(images: torch.Tensor, maps: np.ndarray) -> torch.Tensor:
    """What comes from outside the image is grey."""
    return warp(images - GREY, maps, (images.shape[2], images.shape[3]), "nearest", padding="zeros") + GREY


def _each(images: torch.Tensor, numbers: np.ndarray) -> torch.Tensor:
    return tensor_like(images, numbers)[:, None, None, None]


OPERATIONS: dict[str, Operation] = {
    "identity": lambda images, _: images,
    "auto_contrast": _auto_contrast,
    "equalize": _equalize,
    "posterize": _posterize,
    "solarize": _solarize,
    "brightness": partial(_enhance, torch.zeros_like),
    "colour": partial(_enhance, transforms.rgb_to_grayscale),
    "contrast": partial(_enhance, _mean_grey),
    "sharpness": partial(_enhance, _smoothed),
    "rotate": _rotate,
    "shear_x": partial(_shear, 0),
    "shear_y": partial(_shear, 1),
    "translate_x": partial(_translate, 0),
    "translate_y": partial(_translate, 1),
}
