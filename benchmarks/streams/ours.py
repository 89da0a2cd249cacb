"""The heads of `auto`, as a run fits and chooses them."""

import tempfile
from dataclasses import dataclass
from typing import NamedTuple

import torch

from benchmarks.streams.embeddings import TAPS
from sst_ray.evaluation.class_scores import ClassScores
from sst_ray.evaluation.validation import Labels
from sst_ray.methods.embeddings.linear import Head
from sst_ray.methods.embeddings.probe import ProbeChoice, choice_for_stream, fit_probes
from sst_ray.methods.embeddings.stream import EmbeddedStream
from sst_ray.methods.embeddings.stream_head import StreamHead, fit_to_stream, is_better_bet


@dataclass
class InMemory:
    held: torch.Tensor

    def __len__(self):
        return len(self.held)

    def embeddings(self):
        return self.held


class Heads(NamedTuple):
    baseline: Head
    delivered: Head
    check: ClassScores  # of the delivered one
    choice: ProbeChoice
    fitted: StreamHead | None


def in_this_process(functions):
    return (function() for function in functions)


def auto_heads(labelled: torch.Tensor, labels: Labels, stream: torch.Tensor) -> Heads:
    probes = fit_probes(labelled, labels, len(TAPS))
    choice = ProbeChoice.named(probes[0].choice, choice_for_stream(probes), len(TAPS), labelled.shape[1])
    baseline, before = probes[0].head, labels.scored(probes[0].held_out)
    with tempfile.TemporaryDirectory() as scratch:
        pieces = EmbeddedStream(list(map(InMemory, stream.split(1024))), in_this_process, scratch)
        fitted = fit_to_stream(labelled, labels, choice, before, pieces)
    if fitted and is_better_bet(after := labels.scored(fitted.held_out), before, fitted.mix):
        return Heads(baseline, fitted.head, after.mixed(fitted.mix), choice, fitted)
    return Heads(baseline, baseline, before.mixed(fitted and fitted.mix), choice, fitted)
