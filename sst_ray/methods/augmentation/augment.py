"""Augmentation of whole batches on the device, with separate random parameters for each image."""

import math

import numpy as np
import torch
import torch.nn.functional as F

from sst_ray import devices
from sst_ray.config.schedule import Augment

GREY = 127.0
RANDOMS_PER_IMAGE = 19
_GEOMETRIC = 9  # the first of an image's random numbers decide its warp, and the others its colours


def augment(pixels: torch.Tensor, randoms: np.ndarray, size: int, settings: Augment) -> torch.Tensor:
    """uint8 (images, side, side, 3) to floats from 0 to 255, at most `size` a side. `randoms` are in [0, 1)."""
    images = pixels.permute(0, 3, 1, 2).float()
    side = min(size, images.shape[-1])
    mode = "bicubic" if side <= 96 and not images.is_mps else "bilinear"  # bilinear blurs what little detail there is
    return recolour(warp(images, affine_maps(randoms, settings), (side, side), mode), randoms, settings)


def warp(
    images: torch.Tensor, maps: np.ndarray, shape: tuple[int, int], mode: str, padding: str = "reflection"
) -> torch.Tensor:
    """Resamples each image through its affine map, to this height and width."""
    grid = F.affine_grid(tensor_like(images, maps), [len(images), 1, *shape], align_corners=False)
    return F.grid_sample(images, grid, mode, padding, align_corners=False)


def recolour(images: torch.Tensor, randoms: np.ndarray, settings: Augment) -> torch.Tensor:
    draws = tensor_like(images, randoms[:, _GEOMETRIC:].T)[..., None, None, None]
    if settings.colour or settings.hue or settings.grey:
        mixes, lifts = (tensor_like(images, part) for part in _colour_maps(randoms, settings))
        lift = lifts[:, None, None] * images.mean((1, 2, 3))[:, None, None]
        images = torch.baddbmm(lift, mixes, images.flatten(2)).view(images.shape).clamp_(0, 255)
    if settings.solarize:
        images = torch.where((draws[3] < settings.solarize) & (images > 128), 255 - images, images)
    if settings.erase:
        images = images.masked_fill(cutout_mask(images, draws[4], draws[5]) & (draws[6] < settings.erase), GREY)
    return images


def cutout_mask(images: torch.Tensor, across: torch.Tensor, down: torch.Tensor) -> torch.Tensor:
    """A square of half the side in each image. Its centre is given as shares of the sides, (images, 1, 1, 1)."""
    rows, columns = (torch.linspace(0, 1, length, device=images.device) for length in images.shape[2:])
    return ((columns - across).abs() < 0.25) & ((rows[:, None] - down).abs() < 0.25)


def tensor_like(images: torch.Tensor, numbers: np.ndarray) -> torch.Tensor:
    """The numbers on the images' device, in their type."""
    return devices.moved(numbers.astype(np.float32), images.device).to(images.dtype)


def _colour_maps(randoms: np.ndarray, settings: Augment) -> tuple[np.ndarray, np.ndarray]:
    """Each image's colour changes as one matrix, and the share of its mean level that is added."""
    draws = randoms[:, _GEOMETRIC:].T
    changed = draws[7] < settings.colour_chance
    brightness, contrast, saturation = 1 + changed * settings.colour * (2 * draws[:3] - 1)
    saturation = (saturation * (draws[8] >= settings.grey))[:, None, None]
    angle = (changed * 2 * np.pi * settings.hue * (2 * draws[9] - 1))[:, None, None]
    grey, around_grey = np.full((3, 3), 1 / 3), np.cross(np.eye(3), np.full(3, 3**-0.5))
    mixes = grey + saturation * (np.cos(angle) * (np.eye(3) - grey) + np.sin(angle) * around_grey)
    return mixes * (brightness * contrast)[:, None, None], brightness * (1 - contrast)


def affine_maps(randoms: np.ndarray, settings: Augment, proportion: float = 1) -> np.ndarray:
    """One affine map per image, from output to input coordinates. `proportion` is the width over the height."""
    area, aspect, left, top, flip, upend, transpose, angle, shear = randoms[:, :_GEOMETRIC].T
    area = 1 - (1 - settings.least_area) * area
    aspect = (4 / 3) ** (2 * aspect - 1) if settings.least_area < 1 else 1
    width, height = np.minimum(1, np.sqrt(area * aspect)), np.minimum(1, np.sqrt(area / aspect))
    angle, shear = math.radians(settings.rotate) * (2 * angle - 1), settings.shear * (2 * shear - 1)
    linear = np.array([[np.cos(angle), shear - np.sin(angle)], [np.sin(angle), np.cos(angle)]]).transpose(2, 0, 1)
    if settings.flip:
        linear[flip < 0.5, :, 0] *= -1
    if settings.turn:
        linear[upend < 0.5, :, 1] *= -1
        linear[transpose < 0.5] = linear[transpose < 0.5, :, ::-1]
    linear *= [[1, 1 / proportion], [proportion, 1]]
    extent = np.stack([width, height], 1)
    shift = (1 - extent) * (2 * np.stack([left, top], 1) - 1)
    return np.concatenate([linear * extent[..., None], shift[..., None]], 2).astype(np.float32)
