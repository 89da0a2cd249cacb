"""CutMix for pseudo-labelled pixels.

French et al. 2020, "Semi-supervised semantic segmentation needs strong, varied perturbations": a box of one image is
pasted into another, and the teacher's outputs for the two unmixed images are combined in the same way.
"""

import torch
import torch.nn.functional as F


def cutmix(
    views: torch.Tensor, points: torch.Tensor, outputs: torch.Tensor, others: torch.Tensor, randoms: torch.Tensor
) -> tuple[torch.Tensor, torch.Tensor]:
    """The views, each with a square of the one before it, and the teacher's outputs for the points in them.

    `outputs` are those for each view itself, and `others` those for the one before it. `randoms` are (images, 3).
    """
    centres, half_side = 2 * randoms[:, None, :2] - 1, 0.3 + 0.5 * randoms[:, None, 2:]

    def inside(places: torch.Tensor) -> torch.Tensor:
        return ((places - centres).abs() < half_side).all(2, keepdim=True)

    grid = F.affine_grid(torch.eye(2, 3, device=views.device)[None], [1, *views.shape[1:]], False).float()
    pasted = inside(grid.view(1, -1, 2)).view(len(views), 1, *views.shape[2:])
    return torch.where(pasted, views.roll(1, 0), views), torch.where(inside(points), others, outputs)
