"""Label propagation on embeddings: Zhou et al. 2004, "Learning with Local and Global Consistency".

The first soft labels are the classes' personalised PageRank. Then each pass fits a linear head to the soft labels,
diffuses its scores over the graph, sharpens them and aligns them to the class mix.
"""

from functools import cached_property
from typing import NamedTuple

import torch

from sst_ray.evaluation.validation import Labels
from sst_ray.methods.embeddings.class_mix import align_to_mix
from sst_ray.methods.embeddings.graph import NeighbourGraph
from sst_ray.methods.embeddings.linear import Head, discriminant, fit_discriminant, logistic_steps, logit_scale
from sst_ray.methods.embeddings.probe import CONFIDENCE

_FREE_PASSES, _ALIGNED_PASSES = 2, 3
SHARPENING = 3  # a power of the scores
_SEED_CONFIDENCE = 0.92  # softer seeds leak from a common class into the rare ones
_SEED_WEIGHT, _LABEL_WEIGHT = 10.0, 5.0  # of a true label against a pseudo-label, on the graph and in the head
_LABEL_WEIGHT_WITHOUT_GRAPH = 15.0
_FEW_ERRORS, _FEWER_ERRORS = 0.2, 0.9  # held-out errors on the graph: of all labels, and of those of the probe
_SHRINK_IMAGES = 500  # the covariance of a short stream is shrunk more, or the head would overfit it
_PROBE_SHRINK, _PROBE_CONFIDENCE = 1.5, 0.7
_PROBE_IMAGES, _MOST_PROBE_SHARE = 2, 0.3
_GRAPH_SHARES = {"unchecked": 0.85, "helps": 0.7, "does not help": 0.15}


class Propagation(NamedTuple):
    head: Head  # it has no prior of its own, so that rare classes are still found
    soft: torch.Tensor  # the stream's soft labels


class Mixes(NamedTuple):
    """The class mix, as estimated without the graph and on it."""

    plain: torch.Tensor
    on_graph: torch.Tensor


class LabelPropagation:
    """Methods that take a `fold` leave its labels out. With None they use all."""

    def __init__(self, labelled: torch.Tensor, labels: Labels, stream: torch.Tensor) -> None:
        self.labelled, self.labels, self.stream = labelled, labels, stream
        self.graph = NeighbourGraph(labelled, stream)
        self.shrink = min(1.0, max(0.05, _SHRINK_IMAGES / len(stream)))
        self._pageranks: dict[int | None, torch.Tensor] = {}

    def blended(self, mixes: Mixes, graph_share: float, fold: int | None = None) -> Propagation:
        """The weighted mean of the heads with and without the graph, whose mistakes differ, and of the probe.

        The probe counts only where the stream has few images a class.
        """
        plain = self.propagate_labels(mixes.plain, fold, on_graph=False)
        on_graph = self.propagate_labels(mixes.on_graph, fold)
        labels, images = (len(points) / self.labels.classes for points in (self.labelled, self.stream))
        probe_share = min(_MOST_PROBE_SHARE, _PROBE_IMAGES * labels**0.5 / (_PROBE_IMAGES + images))
        head = plain.head.lerp(on_graph.head, graph_share).lerp(self._on_common_scale(self.probe(fold)), probe_share)
        return Propagation(self._on_common_scale(head), plain.soft.lerp(on_graph.soft, graph_share))

    def propagate_labels(self, mix: torch.Tensor | None, fold: int | None = None, on_graph: bool = True) -> Propagation:
        """Without a mix the classes' shares are free. Without the graph, this is self-training from the probe."""
        first = self.log_pagerank(fold) if on_graph else self.probe_logits(fold)
        soft = align_to_mix((SHARPENING * first[len(self.labelled) :]).softmax(1), mix)
        return self.passes(self._fitted(soft, fold, on_graph), mix, fold, on_graph)

    def refined(self, found: Propagation, fold: int | None = None) -> Head:
        """The head after a few steps of logistic regression. That helps where classes overlap, and can harm."""
        wanted = torch.cat([_SEED_WEIGHT * self._targets(fold), (found.soft + found.head(self.stream).softmax(1)) / 2])
        return self._on_common_scale(logistic_steps(found.head, torch.cat([self.labelled, self.stream]), wanted))

    def student_head(self, soft: torch.Tensor) -> Head:
        """A head that learns from the soft labels alone, as a student does."""
        return self._on_common_scale(discriminant(soft.T @ self.stream, soft.sum(0), self._scatter, self.shrink))

    def graph_share(self) -> float:
        """Little where neighbours share other things than their class, as one part's images with several defects do."""
        if not self.labels.folds:
            return _GRAPH_SHARES["unchecked"]
        count, truth, errors = len(self.labelled), self.labels.truth, torch.zeros(2)
        for fold, held in enumerate(self.labels.folds):
            for at, logits in enumerate((self.log_pagerank(fold), self.probe_logits(fold))):
                errors[at] += (logits[:count][held].argmax(1) != truth[held]).sum()
        by_graph, by_probe = errors.tolist()
        has_few = by_graph <= _FEW_ERRORS * int(self.labels.validated.sum())
        return _GRAPH_SHARES["helps" if has_few or by_graph + 1 <= _FEWER_ERRORS * (by_probe + 1) else "does not help"]

    def passes(self, head: Head, mix: torch.Tensor | None, fold: int | None, on_graph: bool) -> Propagation:
        for _ in range(_FREE_PASSES if mix is None else _ALIGNED_PASSES):
            logits = head(self.stream)
            soft = align_to_mix((logits * logit_scale(logits, _SEED_CONFIDENCE)).softmax(1), mix)
            if on_graph:
                seeds = torch.cat([_SEED_WEIGHT * self._targets(fold), soft])
                scores = self.graph.diffuse(seeds)[len(self.labelled) :]
                soft = align_to_mix(scores**SHARPENING, mix)
            head = self._fitted(soft, fold, on_graph)
        return Propagation(self._on_common_scale(head), soft)

    def _fitted(self, soft: torch.Tensor, fold: int | None, on_graph: bool) -> Head:
        weights = (_LABEL_WEIGHT if on_graph else _LABEL_WEIGHT_WITHOUT_GRAPH) * self._targets(fold)
        sums = soft.T @ self.stream + weights.T @ self.labelled
        scatter = self._scatter + (weights.sum(1, keepdim=True) * self.labelled).T @ self.labelled
        return discriminant(sums, soft.sum(0) + weights.sum(0), scatter, self.shrink)

    @cached_property
    def _scatter(self) -> torch.Tensor:
        return self.stream.T @ self.stream

    def _targets(self, fold: int | None) -> torch.Tensor:
        return self.labels.targets if fold is None else self.labels.targets * ~self.labels.folds[fold][:, None]

    def log_pagerank(self, fold: int | None) -> torch.Tensor:
        if fold not in self._pageranks:
            self._pageranks[fold] = (self.graph.pagerank(self._targets(fold)) + 1e-3).log()
        return self._pageranks[fold]

    def probe(self, fold: int | None) -> Head:
        targets = self._targets(fold)
        return fit_discriminant(self.labelled[targets.any(1)], targets[targets.any(1)], _PROBE_SHRINK)

    def probe_logits(self, fold: int | None) -> torch.Tensor:
        head = self.probe(fold)
        logits = torch.cat([head(self.labelled), head(self.stream)])
        return logits * logit_scale(logits, _PROBE_CONFIDENCE)

    def _on_common_scale(self, head: Head) -> Head:
        return head.scaled(logit_scale(head(self.stream), CONFIDENCE))
