"""A head from the labels and each class's nearest images in a web-scale stream (after Liu et al. 2025, SWAT).

Such images look unlike the labelled ones, so each set is centred by itself, and only their statistics are blended.
"""

from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import torch
import torch.nn.functional as F

from sst_ray.evaluation.validation import Labels
from sst_ray.methods.embeddings.linear import Head, Projection, discriminant, logit_scale
from sst_ray.methods.embeddings.probe import CONFIDENCE
from sst_ray.methods.embeddings.search import search_space
from sst_ray.methods.embeddings.stream import EmbeddedStream, Images

NEAREST, _CANDIDATES = 60, 150  # for each class: those that are used, and those that a larger teacher should look at
_NEAREST_FEW = 20
LEAST_COSINE = 0.32  # of those few images to their class, in a stream that has not been searched before
_MOST_OF_STREAM = 0.4
_WORTH_LABELS = 2.5  # the retrieved images of a class count as this many labelled ones
_SHRINK = 1.0


class Retrieved(NamedTuple):
    head: Head  # on whole embeddings
    held_out: torch.Tensor
    images: int
    is_candidate: "_Queries"


@dataclass
class _Queries:
    projection: Projection
    space: Projection
    queries: torch.Tensor  # (folds and one for all labels, classes, dimensions)
    least: torch.Tensor  # the cosine at which each query takes an image

    def cosines(self, embeddings: torch.Tensor) -> torch.Tensor:
        return self.queries @ F.normalize(self.space(embeddings)).T

    def __call__(self, embeddings: torch.Tensor) -> torch.Tensor:
        return (self.cosines(embeddings)[-1] >= self.least[-1, :, None]).any(0)


def retrieval_head(
    labelled: torch.Tensor,
    labels: Labels,
    stream: EmbeddedStream,
    sample: torch.Tensor,
    groups: list[slice],
    least_cosine: float,
) -> Retrieved | None:
    """None if most classes have nothing like them in the stream.

    Each fold retrieves with its own labels alone, or the held-out ones would choose images like themselves.
    """
    projection, space = Projection.of(sample, groups), search_space(sample, groups)
    targets = torch.stack([*(labels.targets * ~held[:, None] for held in labels.folds), labels.targets])
    means = F.normalize(targets, p=1).mT @ space(labelled)
    found = _Queries(projection, space, F.normalize(means - means.mean(1, keepdim=True), dim=2), torch.empty(0))
    best = torch.empty(*means.shape[:2], 0)
    for cosines in stream.apply(partial(_best_cosines, found), stream.everything):
        best = torch.cat([best, cosines], 2).sort(descending=True).values[..., :_CANDIDATES]
    if best[-1, :, :_NEAREST_FEW].mean(1).median() < least_cosine:
        return None
    found.least = best[..., : max(1, min(NEAREST, int(_MOST_OF_STREAM * len(stream) / labels.classes)))][..., -1] - 1e-6
    totals = None
    for parts in stream.apply(partial(_sums, found), stream.everything):
        totals = parts if totals is None else tuple(map(torch.add, totals, parts))
    assert totals
    points = projection(labelled)
    heads = [_blended(points, *each) for each in zip(targets, *totals, strict=True)]
    logits = torch.zeros_like(labels.targets)
    for held, head in zip(labels.folds, heads, strict=False):
        logits[held] = head(points[held])
    factor, found.least = logit_scale(logits[labels.validated], CONFIDENCE), best[..., -1] - 1e-6
    head = projection.absorbed(heads[-1].scaled(factor), labelled.shape[1])
    return Retrieved(head, (factor * logits).softmax(1), int(totals[1][-1].sum()), found)


def _best_cosines(found: _Queries, images: Images) -> torch.Tensor:
    best = [found.cosines(part).topk(min(_CANDIDATES, len(part))).values for part in images.embeddings.split(2048)]
    return torch.cat(best, 2).sort(descending=True).values[..., :_CANDIDATES].clone()


def _sums(found: _Queries, images: Images) -> tuple[torch.Tensor, ...]:
    """For each fold: each class's sum and count of retrieved points, and the sum of their outer products."""
    taken = torch.cat([found.cosines(part) >= found.least[..., None] for part in images.embeddings.split(2048)], 2)
    used = taken.any(1).any(0)
    points, weights = found.projection(images.embeddings[used]), taken[..., used].float()
    return weights @ points, weights.sum(2), (weights.sum(1)[..., None] * points).mT @ points


def _blended(
    points: torch.Tensor, targets: torch.Tensor, sums: torch.Tensor, counts: torch.Tensor, scatter: torch.Tensor
) -> Head:
    own_counts = targets.sum(0)
    own = targets.T @ points / own_counts[:, None]
    residuals = (points - targets @ own)[targets.any(1)]
    theirs = sums / counts.clamp(min=1)[:, None]
    within, their_within = residuals.T @ residuals / len(residuals), (scatter - sums.T @ theirs) / counts.sum()
    centre = own.mean(0)
    theirs = theirs - theirs.mean(0)
    theirs = centre + theirs * (own - centre).norm() / theirs.norm().clamp(min=1e-9)
    means = own.lerp(theirs, (_WORTH_LABELS / (_WORTH_LABELS + own_counts))[:, None])
    within = within + their_within * (within.trace() + 1e-9) / their_within.trace().clamp(min=1e-9)
    return discriminant(means, torch.ones(len(means)), len(means) * within + means.T @ means, _SHRINK)
