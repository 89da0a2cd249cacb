"""Linear probes on the labels alone, whose layers and shrinkage are chosen by cross-validation."""

from dataclasses import dataclass
from typing import NamedTuple

import torch

from sst_ray.evaluation.validation import Labels
from sst_ray.methods.embeddings.linear import Head, Projection, fit_discriminant, logit_scale

CONFIDENCE = 0.8  # logits are brought to a common scale, from which calibration starts


def block_choices(blocks: int, width: int) -> dict[str, list[slice]]:
    """Groups of an embedding's columns to try, given the number of transformer blocks that it is taken from.

    Early blocks help with images unlike the teacher's own, such as satellite tiles; otherwise they add noise.
    """
    if not blocks:
        return {"all": [slice(width)]}
    step = width // (2 * blocks)
    groups = [slice(start, start + step) for start in range(0, width, step)]  # class token, mean patch, and so on
    return {"all": groups, "late": [*groups[-6::2], groups[-1]], "last": groups[-2:]}


@dataclass
class Probe:
    head: Head  # on whole embeddings
    held_out: torch.Tensor  # each labelled image's scores from a head that did not see it
    loss: float
    choice: str
    shrink: float


class ProbeChoice(NamedTuple):
    """The groups of columns that heads read."""

    alone: list[slice]  # for one that has only the labels' covariance
    with_stream: list[slice]

    @classmethod
    def named(cls, alone: str, with_stream: str, blocks: int, width: int) -> "ProbeChoice":
        return cls(*(block_choices(blocks, width)[name] for name in (alone, with_stream)))


def choice_for_stream(probes: list[Probe]) -> str:
    """With a stream to estimate their covariance from, more blocks do better than the last alone."""
    return next(probe.choice for probe in probes if probe.choice != "last")


def fit_probes(embeddings: torch.Tensor, labels: Labels, blocks: int) -> list[Probe]:
    """A probe for each choice of blocks and shrinkage, best first."""
    targets, width = labels.targets, embeddings.shape[1]
    probes = []
    for choice, groups in block_choices(blocks, width).items():
        projection = Projection.of(embeddings, groups)
        points = projection(embeddings)
        for shrink in (0.1, 1.0, 4.0):
            head, logits = fit_discriminant(points, targets, shrink), torch.zeros_like(targets)
            for held in labels.folds:
                logits[held] = fit_discriminant(points[~held], targets[~held], shrink)(points[held])
            factor = logit_scale(logits[labels.validated] if labels.folds else head(points), CONFIDENCE)
            scores = (logits * factor).softmax(1)
            loss = labels.scored(scores).loss
            probes.append(Probe(projection.absorbed(head.scaled(factor), width), scores, loss, choice, shrink))
    return sorted(probes, key=lambda probe: probe.loss)


def accuracy_kept(embeddings: torch.Tensor, changed: torch.Tensor, labels: Labels) -> float:
    """Held-out accuracy on changed images, such as turned ones, as a share of that on the images as they are."""
    projection = Projection.of(embeddings, [slice(None)])
    points, others, targets = projection(embeddings), projection(changed), labels.targets
    right = torch.zeros(2)
    for held in labels.folds:
        head = fit_discriminant(points[~held], targets[~held], 1.0)
        right += torch.stack([(head(view[held]).argmax(1) == labels.truth[held]).sum() for view in (points, others)])
    return float((right[1] + 1) / (right[0] + 1)) if labels.folds else 0.0
