"""Outlier exposure (Hein et al. 2019) for a linear head, so that it is not confident about noise.

Logits grow with an embedding's distance from the labelled ones, so no temperature can do that.
"""

import numpy as np
import torch
from PIL import Image

from sst_ray.methods.embeddings.linear import Head

_MOST_INLIERS = 1000
_SHRINK = 0.1
_OUTLIER_WEIGHT = 0.1  # of all outliers against all inliers


def noise_images(count: int, side: int) -> np.ndarray:
    """Grey and coloured, drawn at several sizes and resized as a photo is, so that some are faint and some coarse."""
    random, images = np.random.default_rng(0), []
    for number, scale in enumerate(np.geomspace(0.25, 6, count)):
        cells = max(8, round(side * scale))
        shape = cells, cells, (3, 1)[number % 2]
        values = random.normal(random.uniform(80, 176), 50, shape) if number % 3 == 2 else random.uniform(0, 256, shape)
        pixels = np.broadcast_to(values.clip(0, 255).astype(np.uint8), (cells, cells, 3))
        images.append(np.asarray(Image.fromarray(pixels).resize((side, side), Image.Resampling.BICUBIC)))
    return np.stack(images)


def with_outlier_exposure(head: Head, outliers: torch.Tensor, inliers: torch.Tensor) -> Head:
    """The head with even logits for the outliers, and as little change for the inliers, by least squares."""
    known = inliers[:: 1 + len(inliers) // _MOST_INLIERS].double()
    centre = known.mean(0)
    points = torch.cat([outliers.double(), known]) - centre
    logits = head(outliers.float()).double()
    changes = torch.cat([logits.mean(1, keepdim=True) - logits, logits.new_zeros(len(known), logits.shape[1])])
    slack = torch.tensor([len(outliers) / _OUTLIER_WEIGHT] * len(outliers) + [len(known)] * len(known))
    ridge = _SHRINK * known.var(0).mean() + 1e-9
    weight = points.T @ torch.linalg.solve(points @ points.T + ridge * slack.diag(), changes)
    return Head(head.weight + weight.float(), head.bias - (centre @ weight).float())
