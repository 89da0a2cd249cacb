"""`auto`'s heads over many draws of few labels: `python -m benchmarks.few_labels SRC [--draws N]`.

Each draw takes some classes of a labelled source, a few labels of each, and a stream with a given mix. The images that
are left give the true accuracy, with the classes weighted as in the stream.
"""

import argparse
import itertools
from pathlib import Path
from unittest import mock

import numpy as np
import torch

from benchmarks.speed.markdown import markdown
from sst_ray.data.images.load import load, typical_side
from sst_ray.data.rows import counts, split
from sst_ray.data.sources.source import list_source
from sst_ray.data.streaming import shots
from sst_ray.evaluation.metrics import after_choosing
from sst_ray.evaluation.validation import Labels
from sst_ray.methods.embeddings import label_propagation as spread
from sst_ray.methods.embeddings.linear import Projection
from sst_ray.methods.embeddings.probe import block_choices, fit_probes
from sst_ray.methods.embeddings.relatedness import relatedness
from sst_ray.models.spec import ModelSpec
from sst_ray.tasks.image_predictor import ImagePredictor
from sst_ray.tasks.registry import scale_of
from sst_ray.tasks.targets import class_numbers

TAPS = [3, 5, 7, 9, 10, 11]
CLASSES, LABELS = (2, 4, 6), (3, 5, 10, 20)
MIXES = {
    "even": lambda classes: np.full(classes, min(150, 600 // classes)),
    "3 to 1": lambda classes: np.geomspace(150, 50, classes),
    "10 to 1": lambda classes: np.geomspace(200, 20, classes),
    "one common class": lambda classes: np.array([200] + [10] * (classes - 1)),
}


def embedded(source: str, size: int) -> tuple[torch.Tensor, torch.Tensor]:
    rows = shots.draw(list_source(str(Path(source).resolve()), role="labeled").rows, 500, 0)[0]
    classes, spec = sorted(counts(rows["label"])), ModelSpec.of("dinov2-small", "pretrained")
    description = spec.describe(classes, typical_side(rows), size).model_copy(update={"taps": TAPS})
    engine = ImagePredictor(spec.build(description, 0))
    parts = [engine(load(piece, description.square).pixels).embeddings for piece in split(rows, 256)]
    return torch.from_numpy(np.concatenate(parts)), torch.from_numpy(class_numbers(rows, classes))


def one_draw(embeddings, truth, sizes, each, random):
    """The true accuracy of the baseline, of a head that assumes an even mix and of the delivered one, and so on."""
    chosen = random.permutation(int(truth.max()) + 1)[: len(sizes)]
    parts = [
        np.split(random.permutation(np.flatnonzero(truth == number)), [each, each + int(size)])
        for number, size in zip(chosen, sizes, strict=True)
    ]
    given, stream = (embeddings[np.concatenate([part[at] for part in parts])].float() for at in (0, 1))
    labels, true_mix = Labels(torch.arange(len(sizes)).repeat_interleave(each), len(sizes)), sizes / sizes.sum()

    def recalls(head):
        return np.array(
            [(head(embeddings[part[2]].float()).argmax(1) == at).float().mean() for at, part in enumerate(parts)]
        )

    probes = fit_probes(given, labels, len(TAPS))
    taps = next(probe.choice for probe in probes if probe.choice != "last")
    projection = Projection.of(torch.cat([given, stream]), block_choices(len(TAPS), given.shape[1])[taps])
    points = projection(stream)
    if judge := relatedness(projection(given), points):
        points = points[judge(points)[:, 0] > 0]
    if len(points) < 20:  # the run would deliver its baseline
        return *[recalls(probes[0].head) @ true_mix] * 3, 0, np.nan
    propagation = spread.LabelPropagation(projection(given), points)
    with mock.patch.object(spread, "estimate_mix", return_value=torch.full([len(sizes)], 1 / len(sizes))):
        evened = propagation.propagate_labels(labels.targets).head
    fitted, held_out = propagation.cross_validate(labels)
    heads = probes[0].head, *(projection.absorbed(head, given.shape[1]) for head in (evened, fitted.head))
    baseline, forced, refitted = map(recalls, heads)
    before, after = (labels.scored(scores).mixed(fitted.mix.numpy()) for scores in (probes[0].held_out, held_out))
    check, final = (after, refitted) if after.beats(before) else (before, baseline)
    interval = after_choosing(check.estimate(1), scale_of("accuracy"), 2).get("accuracy_interval")
    covered = interval[0] <= final @ true_mix <= interval[1] + 1e-6 if interval else np.nan
    return baseline @ true_mix, forced @ true_mix, final @ true_mix, final.mean() - baseline.mean(), covered


def table(embeddings, truth, draws):
    lines = [["Stream", "Baseline", "Taken as even", "Delivered", "Gain", "Worst", "Balanced gain", "Covered"]]
    for number, (name, sizes) in enumerate(MIXES.items()):
        cases = itertools.product(CLASSES, LABELS, range(draws))
        found = [
            one_draw(embeddings, truth, sizes(case[0]), case[1], np.random.default_rng([number, *case]))
            for case in cases
        ]
        baseline, forced, final, balanced, covered = np.array(found).T
        gains = 100 * (final - baseline)
        means = [f"{each.mean():.1%}" for each in (baseline, forced, final)]
        changes = f"{gains.mean():+.1f} ± {gains.std():.1f}", f"{gains.min():+.1f}", f"{100 * balanced.mean():+.1f}"
        lines.append([name, *means, *changes, f"{np.nansum(covered):.0f} of {np.isfinite(covered).sum()}"])
    return markdown(lines)


def main() -> None:
    parser = argparse.ArgumentParser()
    parser.add_argument("source", help="with at least 250 labelled images in each of 6 or more classes")
    parser.add_argument("--size", type=int, default=84)
    parser.add_argument("--draws", type=int, default=4, help="for each mix, number of classes and number of labels")
    given = parser.parse_args()
    print(table(*embedded(given.source, given.size), given.draws))


if __name__ == "__main__":
    main()
