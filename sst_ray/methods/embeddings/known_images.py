"""Finds the images of a stream that may have one of the classes. Walks from the labels seldom reach the others."""

import torch
import torch.nn.functional as F

from sst_ray.methods.embeddings.case_control import Fold, unknown_share
from sst_ray.methods.embeddings.label_propagation import LabelPropagation
from sst_ray.methods.embeddings.linear import fit_discriminant

_ALPHA, _STEPS = 0.9, 8  # of the diffusion that evens out typicality among neighbours
_SIZE_POWER = 0.8
_SHRINK = 3.0


def known_images(propagation: LabelPropagation) -> torch.Tensor:
    count, labels, folds = len(propagation.labelled), propagation.labels, []
    for fold, held in enumerate(labels.folds):
        scores, classes = _typicality(propagation, fold)
        folds.append((Fold(scores[:count][held], scores[count:], classes[:count][held]), classes[count:]))
    scores = _typicality(propagation, None)[0][count:]
    known = scores >= scores.quantile(unknown_share(folds, labels.classes))
    if known.all():
        return known
    # The cut also takes the outskirts of the classes. Those look more like the known images than like the others.
    sides = fit_discriminant(propagation.stream, torch.stack([~known, known], 1).float(), _SHRINK)
    votes = propagation.graph.diffuse(F.pad(sides(propagation.stream).softmax(1), (0, 0, count, 0)))
    return known | (votes[count:].argmax(1) == 1)


def _typicality(propagation: LabelPropagation, fold: int | None) -> tuple[torch.Tensor, torch.Tensor]:
    """How typical each point is of the class that suits it best, and its predicted class."""
    graph = propagation.graph
    classes = graph.diffuse(propagation.probe_logits(fold).softmax(1)).argmax(1)
    sizes = classes.bincount(minlength=propagation.labels.classes) + 1  # a common class's walks are spread thin
    densities = (propagation.log_pagerank(fold) + _SIZE_POWER * sizes.log()).amax(1, keepdim=True)
    return graph.diffuse(densities, _ALPHA, _STEPS)[:, 0], classes
