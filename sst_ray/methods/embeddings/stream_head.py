"""Fits a linear head to the labels and a stream of any length.

A search finds the candidates, which are dealt into blocks. In each block, the images of no class are left out and the
labels are propagated. The blocks' heads are averaged. The first block also cross-validates, and so chooses for all.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import numpy as np
import torch

from sst_ray.evaluation.class_scores import ClassScores
from sst_ray.evaluation.validation import Labels
from sst_ray.methods.embeddings.known_images import known_images
from sst_ray.methods.embeddings.label_propagation import LabelPropagation, Propagation
from sst_ray.methods.embeddings.linear import Head, Projection
from sst_ray.methods.embeddings.probe import ProbeChoice
from sst_ray.methods.embeddings.retrieval import LEAST_COSINE, NEAREST, retrieval_head
from sst_ray.methods.embeddings.search import Search
from sst_ray.methods.embeddings.stream import Block, EmbeddedStream, Images
from sst_ray.methods.embeddings.stream_mix import estimate_mixes

SAMPLE_IMAGES = 3000
LEAST_IMAGES = 20
BLOCK_IMAGES, _BLOCK_IMAGES_A_CLASS = 16_000, 50
_MOST_FILTER_PASSES = 3
_LEAST_LABELS_TO_REFINE = 200  # fewer cannot show a gain so small
_REFINING_MARGIN, _UNFILTERED_MARGIN = 0.5, 2  # standard errors, on held-out labels


@dataclass
class StreamHead:
    head: Head  # on whole embeddings
    held_out: torch.Tensor  # each labelled image's scores from a head that did not see it
    related: np.ndarray  # marks the images that it has learned as ones of its classes
    mix: np.ndarray | None = None  # the share of those that each class is estimated to have
    imitation: torch.Tensor | None = None  # the labelled images' scores from a head taught by the soft labels alone
    retrieved: int = 0  # images that are only similar to a class, if it has learned from such
    is_candidate: Callable[[torch.Tensor], torch.Tensor] | None = None  # for a larger teacher to retrieve from


class _Choices(NamedTuple):
    filters: bool = True
    graph_share: float | None = None  # None until the first block has chosen
    refines: bool = False


class _BlockFit(NamedTuple):
    head: Head
    related: np.ndarray  # places in the stream
    mix: torch.Tensor
    choices: _Choices
    held_out: torch.Tensor | None = None
    imitation: torch.Tensor | None = None


def block_images(classes: int) -> int:
    return max(BLOCK_IMAGES, _BLOCK_IMAGES_A_CLASS * classes)


def fit_to_stream(
    labelled: torch.Tensor, labels: Labels, probe: ProbeChoice, baseline: ClassScores, stream: EmbeddedStream
) -> StreamHead | None:
    """None if the stream has nothing to learn from. `baseline` is the probe's cross-validation."""
    if len(stream) < LEAST_IMAGES:
        return None
    sample = stream.sample(stream.everything, SAMPLE_IMAGES)
    search = Search.of(labelled, labels, sample.embeddings, len(stream), probe.with_stream)
    propagated = partial(_propagated, labelled, labels, probe.with_stream, stream)
    best = propagated(stream.marked(search.finds) if search.leaves_out else stream.everything, _Choices())
    related = 0 if best is None else int(best.related.sum())
    if related >= len(stream) / 2 or not labels.folds:
        return best

    def leads(other: StreamHead | None, margin: float) -> bool:
        rivals = [baseline, *([labels.scored(best.held_out)] if best else [])]
        return bool(other) and all(labels.scored(other.held_out).beats(rival, margin) for rival in rivals)  # type: ignore[union-attr]

    # Images from another camera look unrelated, and may still be of the classes.
    if leads(propagated(np.isin(np.arange(len(stream)), sample.places), _Choices(filters=False)), _UNFILTERED_MARGIN):
        return propagated(stream.everything, _Choices(filters=False))
    is_scarce = related < NEAREST * labels.classes
    nearest = fit_to_nearest(labelled, labels, probe, stream, LEAST_COSINE) if is_scarce else None
    return nearest if leads(nearest, 0) else best


def fit_to_nearest(
    labelled: torch.Tensor, labels: Labels, probe: ProbeChoice, stream: EmbeddedStream, least_cosine: float = -1
) -> StreamHead | None:
    """For a stream that has only relatives of the classes."""
    sample = stream.sample(stream.everything, SAMPLE_IMAGES).embeddings
    found = retrieval_head(labelled, labels, stream, sample, probe.alone, least_cosine)
    return found and StreamHead(
        found.head, found.held_out, ~stream.everything, None, None, found.images, found.is_candidate
    )


def _propagated(
    labelled: torch.Tensor,
    labels: Labels,
    groups: list[slice],
    stream: EmbeddedStream,
    candidates: np.ndarray,
    choices: _Choices,
) -> StreamHead | None:
    if candidates.sum() < LEAST_IMAGES:
        return None
    projection = Projection.of(torch.cat([labelled, stream.sample(candidates, SAMPLE_IMAGES).embeddings]), groups)
    blocks = stream.blocks(candidates, projection, block_images(labels.classes))
    fit = partial(_fit_block, projection(labelled), labels)
    if not (first := next(stream.map([partial(fit, choices, blocks[0])]))):
        return None
    related, head, mix = ~stream.everything, first.head, first.mix
    related[first.related], images = True, len(first.related)
    for other in filter(None, stream.map([partial(fit, first.choices, block) for block in blocks[1:]])):
        related[other.related], images = True, images + len(other.related)
        share = len(other.related) / images
        head, mix = head.lerp(other.head, share), mix.lerp(other.mix, share)
    return StreamHead(
        projection.absorbed(head, labelled.shape[1]), first.held_out, related, mix.numpy(), first.imitation
    )


def _fit_block(labelled: torch.Tensor, labels: Labels, choices: _Choices, block: Block) -> _BlockFit | None:
    images: Images = block.read()
    propagation = LabelPropagation(labelled, labels, images.embeddings)
    for _ in range(_MOST_FILTER_PASSES if choices.filters else 0):
        if (known := known_images(propagation).numpy()).all():
            break
        if len((images := images.where(known)).places) < LEAST_IMAGES:
            return None
        propagation = LabelPropagation(labelled, labels, images.embeddings)
    graph_share = choices.graph_share or propagation.graph_share()
    mixes = estimate_mixes(propagation)
    found, mix = propagation.blended(mixes, graph_share), mixes.plain.lerp(mixes.on_graph, graph_share)
    held_out = imitation = None
    if choices.graph_share is None:
        held_out, refines = _cross_validated(propagation, partial(propagation.blended, mixes, graph_share), mix)
        choices = choices._replace(graph_share=graph_share, refines=refines)
        imitation = propagation.student_head(found.soft)(labelled).softmax(1)
    head = propagation.refined(found) if choices.refines else found.head
    return _BlockFit(head, images.places, mix, choices, held_out, imitation)


def _cross_validated(
    propagation: LabelPropagation, fit: Callable[[int], Propagation], mix: torch.Tensor
) -> tuple[torch.Tensor, bool]:
    """The held-out scores of the plain or the refined head, and whether the refined one is clearly better."""
    labels = propagation.labels
    plain, refined = torch.full([2, *labels.targets.shape], 1 / labels.classes)
    for fold, held in enumerate(labels.folds):
        found = fit(fold)
        plain[held] = refined[held] = found.head(propagation.labelled[held]).softmax(1)
        if len(labels.truth) >= _LEAST_LABELS_TO_REFINE:
            refined[held] = propagation.refined(found, fold)(propagation.labelled[held]).softmax(1)
    before, after = (labels.scored(scores).mixed(mix.numpy()) for scores in (plain, refined))
    return (refined, True) if after.beats(before, _REFINING_MARGIN) else (plain, False)


def is_better_bet(with_stream: ClassScores, baseline: ClassScores, mix: np.ndarray | None) -> bool:
    """Few labels seldom show a gain that is there, so the stream's head stands unless they show a loss."""
    return not baseline.mixed(mix).beats(with_stream.mixed(mix), 1)
