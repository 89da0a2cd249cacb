"""The cases of the grid, and every method's accuracy on one."""

import warnings
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F

from benchmarks.streams.embeddings import DataSet
from benchmarks.streams.ours import auto_heads
from benchmarks.streams.peers import PEERS
from sst_ray.evaluation.metrics import after_choosing
from sst_ray.evaluation.validation import Labels
from sst_ray.methods.embeddings.linear import Projection, fit_discriminant
from sst_ray.tasks.registry import scale_of

LABELS = (1, 4, 20, 50)
STREAMS = ("even", "10 to 1", "100 to 1", "open", "mostly unrelated", "unrelated")
_MOST_STREAM, _TEST_SHARE, _MOST_TEST = 1500, 0.25, 200


class Case(NamedTuple):
    data: str
    classes: int
    labels: int  # a class
    stream: str
    draw: int


def cases_of(name: str, data: DataSet, classes: int, draws: int) -> list[Case]:
    """Those that its classes have enough images for."""
    least = np.sort(np.bincount(data.truth))[-classes]
    return [
        Case(name, classes, labels, stream, draw)
        for labels in LABELS
        for stream in STREAMS
        for draw in range(draws)
        if labels <= least / 3 and (stream != "100 to 1" or np.bincount(data.truth).max() >= 200)
    ]


def accuracies(case: Case, data: DataSet, unrelated: torch.Tensor) -> dict[str, float]:
    """On test images mixed as the stream is. An open stream also has the data set's other classes, or half of them."""
    random, have = np.random.default_rng([case.draw, case.labels, STREAMS.index(case.stream)]), np.bincount(data.truth)
    chosen = random.permutation(np.flatnonzero(have >= np.sort(have)[-case.classes]))
    count = case.classes if case.stream != "open" else min(case.classes, (len(chosen) + 1) // 2)
    own = chosen[:count][np.argsort(-have[chosen[:count]], kind="stable")]
    places = [random.permutation(np.flatnonzero(data.truth == number)) for number in own]
    tests = [each[len(each) - min(_MOST_TEST, int(_TEST_SHARE * len(each))) :] for each in places]
    pools = [each[case.labels : len(each) - len(test)] for each, test in zip(places, tests, strict=True)]
    shares = np.geomspace(1, {"10 to 1": 0.1, "100 to 1": 0.01}.get(case.stream, 1), count)
    budget = _MOST_STREAM // {"open": 2, "mostly unrelated": 4}.get(case.stream, 1)
    largest = min(budget / shares.sum(), *(len(pool) / share for pool, share in zip(pools, shares, strict=True)))
    sizes = np.maximum(1, (largest * shares).astype(int))
    mix, sizes = sizes / sizes.sum(), sizes * (case.stream != "unrelated")
    related = data.embeddings[np.concatenate([pool[:size] for pool, size in zip(pools, sizes, strict=True)])]
    others = data.embeddings[np.isin(data.truth, chosen[count : 2 * count])] if case.stream == "open" else unrelated
    wanted = {"open": len(related), "mostly unrelated": 3 * len(related), "unrelated": _MOST_STREAM}.get(case.stream, 0)
    stream = torch.cat([related, others[random.permutation(len(others))[:wanted]]])
    labelled = data.embeddings[np.concatenate([each[: case.labels] for each in places])]
    truth, test = np.arange(count).repeat(case.labels), data.embeddings[np.concatenate(tests)].float()
    test_truth = np.arange(count).repeat(list(map(len, tests)))

    def recalls(predicted):
        return np.bincount(test_truth, np.asarray(predicted) == test_truth) / np.bincount(test_truth)

    heads = auto_heads(labelled, Labels(torch.from_numpy(truth), count), stream)
    baseline, delivered = (recalls(head(test).argmax(1)) for head in heads[:2])
    found = {"Baseline": baseline @ mix, "auto": delivered @ mix, "balanced gain": (delivered - baseline).mean()}
    interval = after_choosing(heads.check.estimate(1), scale_of("accuracy"), 2).get("accuracy_interval")
    found["covered"] = interval[0] <= found["auto"] <= interval[1] + 1e-6 if interval else np.nan

    projection = Projection.of(torch.cat([labelled, stream]), heads.choice.with_stream)
    given, unlabelled, judged = (F.normalize(projection(each)) for each in (labelled, stream, test))
    with warnings.catch_warnings(action="ignore"):
        found |= {name: recalls(peer(given, truth, unlabelled)(judged)) @ mix for name, peer in PEERS.items()}
    points, classes = projection(torch.cat([labelled, related])), np.r_[truth, np.arange(count).repeat(sizes)]
    head = fit_discriminant(points, F.one_hot(torch.from_numpy(classes)).float(), min(1, 500 / len(points)))
    return found | {"All labels": recalls((head(projection(test)) + torch.from_numpy(mix).log()).argmax(1)) @ mix}


def run_case(load, case: Case):
    torch.set_num_threads(1)
    unrelated = load({"Tiny ImageNet": "EuroSAT", "tiles": "photos"}.get(case.data, "Tiny ImageNet"))
    return accuracies(case, load(case.data), unrelated.embeddings)
