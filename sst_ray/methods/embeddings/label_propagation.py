"""Label propagation on embeddings: Zhou et al. 2004, "Learning with Local and Global Consistency".

The first soft labels are the classes' personalised PageRank. Then each pass fits a linear head to the soft labels,
diffuses its scores over the graph, sharpens them and aligns them to the class mix.
"""

from functools import cached_property
from typing import NamedTuple

import torch
import torch.nn.functional as F

from sst_ray.evaluation.validation import Labels
from sst_ray.methods.embeddings import case_control
from sst_ray.methods.embeddings.class_mix import align_to_mix, beyond_chance, shares_of, unevenness
from sst_ray.methods.embeddings.graph import NeighbourGraph
from sst_ray.methods.embeddings.linear import Head, discriminant, fit_discriminant, logistic_steps, logit_scale
from sst_ray.methods.embeddings.probe import CONFIDENCE

_FREE_PASSES, _ALIGNED_PASSES = 2, 3
_ALPHA, _DIFFUSION_STEPS = 0.85, 5
_TYPICALITY_ALPHA, _TYPICALITY_STEPS, _SIZE_POWER = 0.9, 8, 0.8
_SHARPENING = 3  # a power of the scores
_SEED_CONFIDENCE = 0.92  # softer seeds leak from a common class into the rare ones
_SEED_WEIGHT, _LABEL_WEIGHT = 10.0, 5.0  # of a true label against a pseudo-label, on the graph and in the head
_LABEL_WEIGHT_WITHOUT_GRAPH = 15.0
_FEW_ERRORS, _FEWER_ERRORS = 0.2, 0.9  # held-out errors on the graph: of all labels, and of those of the probe
_SHRINK_IMAGES = 500  # the covariance of a short stream is shrunk more, or the head would overfit it
_PROBE_SHRINK, _SIDES_SHRINK = 1.5, 3.0
_CUT_NOISE, _SAMPLING_NOISE = 0.4, 2.0  # of the unevenness that an even stream shows by chance
_PROBE_IMAGES, _MOST_PROBE_SHARE = 2, 0.3
_GRAPH_SHARES = {"unchecked": 0.85, "helps": 0.7, "does not help": 0.15}
_CLASSES_THAT_DOUBLE_NOISE = 12  # without the graph, which keeps each class from taking over similar ones
_CLEARLY_UNEVEN = 0.2
_LEAST_LABELS_FOR_LIKELIHOOD = 4  # a class


class Propagation(NamedTuple):
    head: Head  # it has no prior of its own, so that rare classes are still found
    soft: torch.Tensor  # the stream's soft labels


class LabelPropagation:
    """Methods that take a `fold` leave its labels out. With None they use all."""

    def __init__(self, labelled: torch.Tensor, labels: Labels, stream: torch.Tensor) -> None:
        self.labelled, self.labels, self.stream = labelled, labels, stream
        self.graph = NeighbourGraph(labelled, stream)
        self.shrink = min(1.0, max(0.05, _SHRINK_IMAGES / len(stream)))
        self._pageranks: dict[int | None, torch.Tensor] = {}

    def blended(self, graph_share: float, fold: int | None = None) -> Propagation:
        """The weighted mean of the heads with and without the graph, whose mistakes differ, and of the probe.

        The probe counts only where the stream has few images a class.
        """
        plain, on_graph = (self.propagate_labels(self.mixes[way], fold, way) for way in (False, True))
        labels, images = (len(points) / self.labels.classes for points in (self.labelled, self.stream))
        probe_share = min(_MOST_PROBE_SHARE, _PROBE_IMAGES * labels**0.5 / (_PROBE_IMAGES + images))
        head = plain.head.lerp(on_graph.head, graph_share).lerp(self._on_common_scale(self._probe(fold)), probe_share)
        return Propagation(self._on_common_scale(head), plain.soft.lerp(on_graph.soft, graph_share))

    @cached_property
    def mixes(self) -> list[torch.Tensor]:
        """As estimated without the graph, and on it."""
        on_graph = self._estimate_mix(True, torch.full([self.labels.classes], 1 / self.labels.classes))
        return [self._estimate_mix(False, on_graph), on_graph]

    def propagate_labels(self, mix: torch.Tensor | None, fold: int | None = None, on_graph: bool = True) -> Propagation:
        """Without a mix the classes' shares are free. Without the graph, this is self-training from the probe."""
        first = self._log_pagerank(fold) if on_graph else self._probe_logits(fold)
        soft = align_to_mix((_SHARPENING * first[len(self.labelled) :]).softmax(1), mix)
        return self._passes(self._fitted(soft, fold, on_graph), mix, fold, on_graph)

    def refined(self, found: Propagation, fold: int | None = None) -> Head:
        """The head after a few steps of logistic regression. That helps where classes overlap, and can harm."""
        wanted = torch.cat([_SEED_WEIGHT * self._targets(fold), (found.soft + found.head(self.stream).softmax(1)) / 2])
        return self._on_common_scale(logistic_steps(found.head, torch.cat([self.labelled, self.stream]), wanted))

    def student_head(self, soft: torch.Tensor) -> Head:
        """A head that learns from the soft labels alone, as a student does."""
        return self._on_common_scale(discriminant(soft.T @ self.stream, soft.sum(0), self._scatter, self.shrink))

    def known_images(self) -> torch.Tensor:
        """Marks the stream's images that may have one of the classes. Walks from the labels seldom reach the others."""
        count = len(self.labelled)

        def typicality(fold: int | None) -> tuple[torch.Tensor, torch.Tensor]:
            classes = self.graph.diffuse(self._probe_logits(fold).softmax(1), _ALPHA, _DIFFUSION_STEPS).argmax(1)
            sizes = classes.bincount(minlength=self.labels.classes) + 1  # a common class's walks are spread thin
            densities = (self._log_pagerank(fold) + _SIZE_POWER * sizes.log()).amax(1, keepdim=True)
            return self.graph.diffuse(densities, _TYPICALITY_ALPHA, _TYPICALITY_STEPS)[:, 0], classes

        folds = []
        for fold, held in enumerate(self.labels.folds):
            scores, classes = typicality(fold)
            folds.append(
                (case_control.Fold(scores[:count][held], scores[count:], classes[:count][held]), classes[count:])
            )
        scores = typicality(None)[0][count:]
        known = scores >= scores.quantile(case_control.unknown_share(folds, self.labels.classes))
        if known.all():
            return known
        # The cut also takes the outskirts of the classes. Those look more like the known images than like the others.
        sides = fit_discriminant(self.stream, torch.stack([~known, known], 1).float(), _SIDES_SHRINK)
        return known | (
            self.graph.diffuse(F.pad(sides(self.stream).softmax(1), (0, 0, count, 0)), _ALPHA, _DIFFUSION_STEPS)[
                count:
            ].argmax(1)
            == 1
        )

    def graph_share(self) -> float:
        """Little where neighbours share other things than their class, as one part's images with several defects do."""
        if not self.labels.folds:
            return _GRAPH_SHARES["unchecked"]
        count, truth, errors = len(self.labelled), self.labels.truth, torch.zeros(2)
        for fold, held in enumerate(self.labels.folds):
            for at, logits in enumerate((self._log_pagerank(fold), self._probe_logits(fold))):
                errors[at] += (logits[:count][held].argmax(1) != truth[held]).sum()
        by_graph, by_probe = errors.tolist()
        has_few = by_graph <= _FEW_ERRORS * int(self.labels.validated.sum())
        return _GRAPH_SHARES["helps" if has_few or by_graph + 1 <= _FEWER_ERRORS * (by_probe + 1) else "does not help"]

    def _estimate_mix(self, on_graph: bool, prior: torch.Tensor) -> torch.Tensor:
        """The shares that free passes end with, moved towards the prior or corrected as their unevenness warrants."""
        labels, soft = self.labels, self.propagate_labels(None, on_graph=on_graph).soft
        shares, few = shares_of(soft.sum(0)), float((1 / labels.targets.sum(0).clamp(min=1)).mean())
        cut = self.graph.cut(torch.cat([labels.truth, soft.argmax(1)]))
        chance = _CUT_NOISE * cut * few**0.5 + cut**3 + _SAMPLING_NOISE * labels.classes / len(soft)
        believed = beyond_chance(shares, chance * (1 if on_graph else 1 + labels.classes / _CLASSES_THAT_DOUBLE_NOISE))
        # From 0 for the prior, through 1 for the shares as they are, to 2 for the corrected ones.
        position = believed * (1 + min(1, unevenness(shares) / _CLEARLY_UNEVEN))
        if position <= 1:
            return prior.lerp(shares, position)
        return shares.lerp(self._corrected_shares(soft, on_graph, few), position - 1)

    def _corrected_shares(self, soft: torch.Tensor, on_graph: bool, few: float) -> torch.Tensor:
        """Rare classes take images from common ones. An image on which two starts disagree goes to the commoner."""
        other = self._passes(self._probe(None), None, None, on_graph).soft
        votes = sum(each * shares_of(each.sum(0)) for each in (soft, other))
        shares = shares_of(align_to_mix(votes**_SHARPENING, None).sum(0))  # type: ignore[arg-type]
        if (trust := 1 - _LEAST_LABELS_FOR_LIKELIHOOD * few) <= 0:
            return shares
        count, folds = len(self.labelled), []
        for fold, held in enumerate(self.labels.folds):
            logits = torch.stack([self._log_pagerank(fold), self._probe_logits(fold)], 2)
            folds.append(case_control.Fold(logits[:count][held], logits[count:], self.labels.truth[held]))
        return shares.log().lerp(case_control.likeliest_shares(folds, shares).log(), trust).softmax(0)

    def _passes(self, head: Head, mix: torch.Tensor | None, fold: int | None, on_graph: bool) -> Propagation:
        for _ in range(_FREE_PASSES if mix is None else _ALIGNED_PASSES):
            logits = head(self.stream)
            soft = align_to_mix((logits * logit_scale(logits, _SEED_CONFIDENCE)).softmax(1), mix)
            if on_graph:
                seeds = torch.cat([_SEED_WEIGHT * self._targets(fold), soft])
                scores = self.graph.diffuse(seeds, _ALPHA, _DIFFUSION_STEPS)[len(self.labelled) :]
                soft = align_to_mix(scores**_SHARPENING, mix)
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

    def _log_pagerank(self, fold: int | None) -> torch.Tensor:
        if fold not in self._pageranks:
            self._pageranks[fold] = (self.graph.pagerank(self._targets(fold)) + 1e-3).log()
        return self._pageranks[fold]

    def _probe(self, fold: int | None) -> Head:
        targets = self._targets(fold)
        return fit_discriminant(self.labelled[targets.any(1)], targets[targets.any(1)], _PROBE_SHRINK)

    def _probe_logits(self, fold: int | None) -> torch.Tensor:
        head = self._probe(fold)
        logits = torch.cat([head(self.labelled), head(self.stream)])
        return logits * logit_scale(logits, 0.7)

    def _on_common_scale(self, head: Head) -> Head:
        return head.scaled(logit_scale(head(self.stream), CONFIDENCE))
