"""Keeps a linear head from being sure of noise (outlier exposure; Hein et al. 2019).

Logits grow with an embedding's distance from the labelled ones, so no temperature can do that.
"""

import numpy as np
import torch
from PIL import Image

from sst_ray.methods.linear import Head

_MOST_USUAL = 1000
_SHRINK = 0.1
_OUTLIER_WEIGHT = 0.1  # of all outliers against all usual images


def noise_images(count: int, side: int) -> np.ndarray:
    """Grey and coloured, faint and bold, fine and coarse."""
    random, images = np.random.default_rng(0), []
    for number in range(count):
        cells = max(8, round(side * (1, 1, 0.5, 0.25)[number // 2 % 4]))
        shape = cells, cells, (3, 1)[number % 2]
        values = random.uniform(-1.7, 1.7, shape) if number // 8 % 2 else random.normal(size=shape)
        mean, spread = (128, 74) if number < count / 2 else (random.uniform(70, 190), random.uniform(20, 70))
        pixels = np.broadcast_to(mean + spread * values, (cells, cells, 3)).clip(0, 255).astype(np.uint8)
        images.append(Image.fromarray(pixels).resize((side, side), Image.Resampling.BILINEAR))
    return np.stack([np.asarray(image) for image in images])


def unsure_of(head: Head, outliers: torch.Tensor, usual: torch.Tensor) -> Head:
    """The head with even logits for the outliers, and as little change for usual embeddings, by least squares."""
    known = usual[:: 1 + len(usual) // _MOST_USUAL].double()
    centre = known.mean(0)
    points = torch.cat([outliers.double(), known]) - centre
    logits = head(outliers.float()).double()
    changes = torch.cat([logits.mean(1, keepdim=True) - logits, logits.new_zeros(len(known), logits.shape[1])])
    slack = torch.tensor([len(outliers) / _OUTLIER_WEIGHT] * len(outliers) + [len(known)] * len(known))
    ridge = _SHRINK * known.var(0).mean() + 1e-9
    weight = points.T @ torch.linalg.solve(points @ points.T + ridge * slack.diag(), changes)
    return Head(head.weight + weight.float(), head.bias - (centre @ weight).float())
