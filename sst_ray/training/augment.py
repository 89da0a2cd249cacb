"""Augmentation of whole batches on the device, with separate random parameters for each image."""

import math

import numpy as np
import torch
import torch.nn.functional as F

from sst_ray.config.schedule import Augment

RANDOMS_PER_IMAGE = 16


def augment(pixels: torch.Tensor, randoms: np.ndarray, size: int, settings: Augment) -> torch.Tensor:
    """uint8 (images, side, side, 3) to floats from 0 to 255, at most `size` a side. `randoms` are in [0, 1)."""
    images = pixels.permute(0, 3, 1, 2).float()
    side = min(size, images.shape[-1])
    warps = torch.from_numpy(_warps(randoms, settings)).to(images)
    grid = F.affine_grid(warps, [len(images), 3, side, side], align_corners=False)
    mode = "bicubic" if side <= 96 and not images.is_mps else "bilinear"  # bilinear blurs what little detail there is
    images = F.grid_sample(images, grid, mode, "reflection", align_corners=False)

    draws = torch.from_numpy(randoms[:, 9:].T.copy()).to(images)[..., None, None, None]
    if settings.colour:
        brightness, contrast, saturation = 1 + settings.colour * (2 * draws[:3] - 1)
        grey = images.mean(1, keepdim=True)
        images = torch.lerp(grey, images, saturation)
        images = (torch.lerp(grey.mean((2, 3), keepdim=True), images, contrast) * brightness).clamp_(0, 255)
    if settings.solarize:
        images = torch.where((draws[3] < settings.solarize) & (images > 128), 255 - images, images)
    if settings.erase:
        places = torch.linspace(0, 1, side, device=images.device)
        inside = ((places - draws[4]).abs() < 0.25) & ((places[:, None] - draws[5]).abs() < 0.25)
        images = images.masked_fill(inside & (draws[6] < settings.erase), 127.0)
    return images


def _warps(randoms: np.ndarray, settings: Augment) -> np.ndarray:
    """One affine map per image, from output coordinates to input coordinates."""
    area, aspect, left, top, flip, upend, transpose, angle, shear = randoms[:, :9].T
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
    extent = np.stack([width, height], 1)
    shift = (1 - extent) * (2 * np.stack([left, top], 1) - 1)
    return np.concatenate([linear * extent[..., None], shift[..., None]], 2).astype(np.float32)
