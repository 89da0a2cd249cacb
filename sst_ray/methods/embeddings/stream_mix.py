"""Estimates a stream's class mix from label propagation that leaves the classes' shares free."""

import torch

from sst_ray.methods.embeddings.case_control import Fold, likeliest_shares
from sst_ray.methods.embeddings.class_mix import align_to_mix, beyond_chance, shares_of, unevenness
from sst_ray.methods.embeddings.label_propagation import SHARPENING, LabelPropagation, Mixes

_CUT_NOISE, _SAMPLING_NOISE = 0.4, 2.0  # of the unevenness that an even stream shows by chance
_CLASSES_THAT_DOUBLE_NOISE = 12  # without the graph, which keeps each class from taking over similar ones
_CLEARLY_UNEVEN = 0.2
_LEAST_LABELS_FOR_LIKELIHOOD = 4  # a class


def estimate_mixes(propagation: LabelPropagation) -> Mixes:
    classes = propagation.labels.classes
    on_graph = _estimate(propagation, True, torch.full([classes], 1 / classes))
    return Mixes(_estimate(propagation, False, on_graph), on_graph)


def _estimate(propagation: LabelPropagation, on_graph: bool, prior: torch.Tensor) -> torch.Tensor:
    """The shares that free passes end with, moved towards the prior or corrected as their unevenness warrants."""
    labels, soft = propagation.labels, propagation.propagate_labels(None, on_graph=on_graph).soft
    shares, few = shares_of(soft.sum(0)), float((1 / labels.targets.sum(0).clamp(min=1)).mean())
    cut = propagation.graph.cut(torch.cat([labels.truth, soft.argmax(1)]))
    # Few labels, classes that overlap and a short stream each add to it.
    chance = _CUT_NOISE * cut * few**0.5 + cut**3 + _SAMPLING_NOISE * labels.classes / len(soft)
    believed = beyond_chance(shares, chance * (1 if on_graph else 1 + labels.classes / _CLASSES_THAT_DOUBLE_NOISE))
    # From 0 for the prior, through 1 for the shares as they are, to 2 for the corrected ones.
    position = believed * (1 + min(1, unevenness(shares) / _CLEARLY_UNEVEN))
    if position <= 1:
        return prior.lerp(shares, position)
    return shares.lerp(_corrected(propagation, soft, on_graph, few), position - 1)


def _corrected(propagation: LabelPropagation, soft: torch.Tensor, on_graph: bool, few: float) -> torch.Tensor:
    """Rare classes take images from common ones. An image on which two starts disagree goes to the commoner."""
    other = propagation.passes(propagation.probe(None), None, None, on_graph).soft
    votes = soft * shares_of(soft.sum(0)) + other * shares_of(other.sum(0))
    shares = shares_of(align_to_mix(votes**SHARPENING, None).sum(0))
    if (trust := 1 - _LEAST_LABELS_FOR_LIKELIHOOD * few) <= 0:
        return shares
    count, labels, folds = len(propagation.labelled), propagation.labels, []
    for fold, held in enumerate(labels.folds):
        logits = torch.stack([propagation.log_pagerank(fold), propagation.probe_logits(fold)], 2)
        folds.append(Fold(logits[:count][held], logits[count:], labels.truth[held]))
    return shares.log().lerp(likeliest_shares(folds, shares).log(), trust).softmax(0)
