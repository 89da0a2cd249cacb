"""Spreads a few labels over a slice of the stream, and fits a head to all of it.

A pass smooths the current head's scores over each image's nearest neighbours (Zhou et al. 2004), sharpens them,
evens out the classes (Sinkhorn) and refits the head.
"""

import warnings

import torch
import torch.nn.functional as F

from sst_ray.tasks.scored import Scored
from sst_ray.teaching.linear import Head, discriminant, fit_labels, folds, sharpness
from sst_ray.teaching.probe import CONFIDENCE, FOLDS

NEIGHBOURS = 10
PASSES = 2
SMOOTHING = 0.85  # the share of an image's scores that comes from its neighbours
MOST_REBALANCE = 8.0  # no class is boosted further, so that a stream whose classes are uneven stays so
_LABEL_WEIGHT = 10.0  # a true label counts as this many guesses
_REFINING_STEPS = 10  # more would learn the guesses' mistakes
_REFINING_MARGIN = 1  # standard errors


class Spreader:
    def __init__(self, labelled: torch.Tensor, stream: torch.Tensor) -> None:
        self.labelled, self.stream = labelled, stream
        self.scatter = stream.T @ stream
        values, vectors = torch.linalg.eigh(self.scatter + labelled.T @ labelled)
        whitening = (vectors * values.clamp(min=1e-4 * values[-1]) ** -0.35)[:, -256:]
        self.graph = _neighbour_graph(F.normalize(torch.cat([labelled, stream]) @ whitening, dim=1))

    def fit(self, targets: torch.Tensor) -> tuple[Head, torch.Tensor]:
        """The head, and the stream's soft labels. A labelled image whose target is all zero is held out."""
        known = targets.sum(1) > 0
        points, given = self.labelled[known], targets[known]
        scatter = self.scatter + _LABEL_WEIGHT * points.T @ points
        head = fit_labels(points, given, 3.0)
        for _ in range(PASSES):
            logits = head(self.stream)
            seeds = torch.cat([_LABEL_WEIGHT * targets, balanced((logits * sharpness(logits, CONFIDENCE)).softmax(1))])
            scores = seeds
            for _ in range(5):
                scores = torch.lerp(seeds, self.graph @ scores, SMOOTHING)
            soft = balanced(scores[len(targets) :] ** 3)
            sums = soft.T @ self.stream + _LABEL_WEIGHT * given.T @ points
            head = discriminant(sums, soft.sum(0) + _LABEL_WEIGHT * given.sum(0), scatter, 0.05)
        return self._on_common_scale(head), soft

    def refined(self, targets: torch.Tensor, head: Head, soft: torch.Tensor) -> Head:
        """`fit`'s head after a few steps of logistic regression. That helps where classes overlap, and can harm."""
        points = torch.cat([self.labelled, self.stream])
        wanted = torch.cat([_LABEL_WEIGHT * targets, (soft + head(self.stream).softmax(1)) / 2])
        wanted /= wanted.sum()
        weight, bias = (part.contiguous().clone().requires_grad_() for part in (head.weight, head.bias))
        optimizer = torch.optim.LBFGS([weight, bias], max_iter=_REFINING_STEPS, line_search_fn="strong_wolfe")

        def loss() -> torch.Tensor:
            optimizer.zero_grad()
            value = -(wanted * Head(weight, bias)(points).log_softmax(1)).sum()
            value.backward()
            return value

        optimizer.step(loss)
        return self._on_common_scale(Head(weight.detach(), bias.detach()))

    def checked(self, truth: torch.Tensor, classes: int) -> tuple[Head, torch.Tensor, Scored]:
        """The plain or the refined head, whichever cross-validates better, the soft labels, and that validation."""
        targets = F.one_hot(truth, classes).float()
        held_out = torch.empty(2, *targets.shape)
        for held in folds(truth, FOLDS):
            known = targets * ~held[:, None]
            head, soft = self.fit(known)
            for scores, each in zip(held_out, (head, self.refined(known, head, soft)), strict=True):
                scores[held] = each(self.labelled[held]).softmax(1)
        plain, refined = (Scored(scores.numpy(), truth.numpy()) for scores in held_out)
        head, soft = self.fit(targets)
        if refined.beats(plain, _REFINING_MARGIN):
            return self.refined(targets, head, soft), soft, refined
        return head, soft, plain

    def imitation(self, soft: torch.Tensor) -> Head:
        """A head that learns from the soft labels alone, as a student does."""
        return self._on_common_scale(discriminant(soft.T @ self.stream, soft.sum(0), self.scatter, 0.05))

    def _on_common_scale(self, head: Head) -> Head:
        return head.scaled(sharpness(head(self.stream), CONFIDENCE))


def balanced(scores: torch.Tensor) -> torch.Tensor:
    scores, boost = F.normalize(scores, p=1, dim=1, eps=1e-30), torch.ones(scores.shape[1])
    for _ in range(5):
        mass = boost * (scores.T @ (1 / (scores @ boost)))
        boost = (boost * mass.mean() / mass.clamp(min=1e-9)).clamp(1 / MOST_REBALANCE, MOST_REBALANCE)
    return F.normalize(scores * boost, p=1, dim=1)


def _neighbour_graph(points: torch.Tensor) -> torch.Tensor:
    """Symmetric links to each point's nearest neighbours; each row sums to 1."""
    count, near = len(points), min(NEIGHBOURS, len(points) - 1)
    found = [(part @ points.T).topk(near + 1) for part in points.split(1 + (1 << 24) // count)]
    weights = torch.cat([part.values for part in found])[:, 1:].clamp(min=1e-3).flatten() ** 3
    links = torch.stack(
        [torch.arange(count).repeat_interleave(near), torch.cat([p.indices for p in found])[:, 1:].flatten()]
    )
    links, weights = torch.cat([links, links.flip(0)], 1), weights.repeat(2)
    weights /= torch.zeros(count).index_add_(0, links[0], weights)[links[0]]
    with warnings.catch_warnings(action="ignore"):  # that sparse tensors are in beta
        return torch.sparse_coo_tensor(links, weights, (count, count)).coalesce().to_sparse_csr()
