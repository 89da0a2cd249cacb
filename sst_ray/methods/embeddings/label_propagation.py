"""Label propagation on embeddings: Zhou et al. 2004, "Learning with Local and Global Consistency".

    F <- alpha * S @ F + (1 - alpha) * Y

S is the graph of nearest neighbours, here with rows that sum to 1. Y holds the true labels and a linear head's scores
for the stream. A pass iterates this, sharpens F into soft labels and refits the head to them. The first passes leave
the classes' shares free. The class mix is estimated from them, and the later passes are aligned to it.
"""

import warnings
from typing import NamedTuple

import torch
import torch.nn.functional as F

from sst_ray.evaluation.validation import Labels
from sst_ray.methods.embeddings.class_mix import align_to_mix, estimate_mix
from sst_ray.methods.embeddings.linear import Head, discriminant, fit_discriminant, logit_scale
from sst_ray.methods.embeddings.probe import CONFIDENCE

NEIGHBOURS = 10
FREE_PASSES, ALIGNED_PASSES = 2, 2
SMOOTHING = 0.85  # alpha: the share of an image's scores that comes from its neighbours
_SEED_CONFIDENCE = 0.92  # softer seeds leak from a common class into the rare ones
_SHRINK_IMAGES = 500  # the covariance of a short stream is shrunk more, or the head would overfit it
_LABEL_WEIGHT = 10.0  # a true label counts as this many pseudo-labels
_REFINING_STEPS = 10  # more would learn the pseudo-labels' mistakes
_REFINING_MARGIN = 1  # standard errors


class Propagation(NamedTuple):
    head: Head  # it takes all classes as equally likely, so that rare ones are still found
    soft: torch.Tensor  # the stream's soft labels
    mix: torch.Tensor  # each class's estimated share of the stream


class LabelPropagation:
    def __init__(self, labelled: torch.Tensor, stream: torch.Tensor) -> None:
        self.labelled, self.stream = labelled, stream
        self.scatter = stream.T @ stream
        self.shrink = min(1.0, max(0.05, _SHRINK_IMAGES / len(stream)))
        values, vectors = torch.linalg.eigh(self.scatter + labelled.T @ labelled)
        whitening = (vectors * values.clamp(min=1e-4 * values[-1]) ** -0.35)[:, -256:]
        self.graph = _neighbour_graph(F.normalize(torch.cat([labelled, stream]) @ whitening, dim=1))

    def propagate_labels(self, targets: torch.Tensor) -> Propagation:
        """A labelled image whose target is all zero is held out."""
        known = targets.sum(1) > 0
        points, given = self.labelled[known], targets[known]
        scatter = self.scatter + _LABEL_WEIGHT * points.T @ points

        def one_pass(head: Head, mix: torch.Tensor | None) -> tuple[Head, torch.Tensor]:
            logits = head(self.stream)
            predicted = (logits * logit_scale(logits, _SEED_CONFIDENCE)).softmax(1)
            scores = seeds = torch.cat([_LABEL_WEIGHT * targets, align_to_mix(predicted, mix)])
            for _ in range(5):
                scores = torch.lerp(seeds, self.graph @ scores, SMOOTHING)
            soft = align_to_mix(scores[len(targets) :] ** 3, mix)
            sums = soft.T @ self.stream + _LABEL_WEIGHT * given.T @ points
            return discriminant(sums, soft.sum(0) + _LABEL_WEIGHT * given.sum(0), scatter, self.shrink), soft

        head = fit_discriminant(points, given, 3.0)
        first_labels = head(self.stream).argmax(1)
        for _ in range(FREE_PASSES):
            head, soft = one_pass(head, None)
        changed = float((soft.argmax(1) != first_labels).float().mean())
        mix = estimate_mix(soft.sum(0), changed, given.sum(0))
        for _ in range(ALIGNED_PASSES):
            head, soft = one_pass(head, mix)
        return Propagation(self._on_common_scale(head), soft, mix)

    def refined(self, targets: torch.Tensor, found: Propagation) -> Head:
        """The head after a few steps of logistic regression. That helps where classes overlap, and can harm."""
        points, head, soft = torch.cat([self.labelled, self.stream]), found.head, found.soft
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

    def cross_validate(self, labels: Labels) -> tuple[Propagation, torch.Tensor]:
        """With the plain or the refined head, whichever cross-validates better; and that head's held-out scores."""
        targets = labels.targets
        plain, refined = torch.full([2, *targets.shape], 1 / labels.classes)
        for held in labels.folds:
            known = targets * ~held[:, None]
            found = self.propagate_labels(known)
            for scores, head in ((plain, found.head), (refined, self.refined(known, found))):
                scores[held] = head(self.labelled[held]).softmax(1)
        found = self.propagate_labels(targets)
        mix = found.mix.numpy()
        if labels.scored(refined).mixed(mix).beats(labels.scored(plain).mixed(mix), _REFINING_MARGIN):
            return found._replace(head=self.refined(targets, found)), refined
        return found, plain

    def student_head(self, soft: torch.Tensor) -> Head:
        """A head that learns from the soft labels alone, as a student does."""
        return self._on_common_scale(discriminant(soft.T @ self.stream, soft.sum(0), self.scatter, self.shrink))

    def _on_common_scale(self, head: Head) -> Head:
        return head.scaled(logit_scale(head(self.stream), CONFIDENCE))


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
