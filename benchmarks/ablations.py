"""What each ingredient of `auto`'s refit is worth: `python -m benchmarks.ablations TEST LABELED=RUN ...`.

Each head is fitted again from the embeddings that a finished run stored, with one ingredient left out.
"""

import contextlib
import functools
import json
import sys
from pathlib import Path
from unittest import mock

import numpy as np
import pyarrow.parquet as pq
import torch

from benchmarks.speed.markdown import markdown
from sst_ray.data.images.load import load
from sst_ray.data.sources.source import list_source
from sst_ray.methods.embeddings import label_propagation as spread
from sst_ray.methods.embeddings.linear import Projection
from sst_ray.methods.embeddings.probe import block_choices
from sst_ray.methods.embeddings.relatedness import relatedness
from sst_ray.models.store import load_model
from sst_ray.recipes.classify.backbone import embeddings_of
from sst_ray.recipes.classify.task import labels_of
from sst_ray.run.labelling import in_order_of
from sst_ray.tasks.image_predictor import ImagePredictor
from sst_ray.tasks.targets import class_numbers

WITHOUT = {
    "nothing": {},
    "smoothing over neighbours": {"SMOOTHING": 0.0},
    "aligning to the class mix": {"FREE_PASSES": 4, "ALIGNED_PASSES": 0},
    "refining": {"_REFINING_MARGIN": np.inf},
    "the earlier blocks": {},
    "the filter": {},
}


def accuracies(test: str, labeled: str, run: Path) -> list[float]:
    summary, model = json.loads((run / "summary.json").read_text()), load_model(str(run / "model"))
    folders = {stage["name"]: run / "stages" / stage["key"] for stage in summary["stages"]}
    size, classes = model.description.size, model.description.classes
    rows = list_source(labeled, role="labeled").rows
    given = embeddings_of(in_order_of(rows, pq.read_table(folders[f"baseline/embed-{size}px"] / "labels")))
    stream, like = (
        embeddings_of(pq.read_table(folders[f"round-1/{name}"] / "labels")) for name in ("label", "compare")
    )
    taps = json.loads((folders[f"baseline/probe-{size}px"] / "record.json").read_text())["taps_for_stream"]
    labels = labels_of(rows)
    judges = list_source(test, role="test").rows
    if size not in _embedded(test):
        _embedded(test)[size] = torch.from_numpy(
            ImagePredictor(model)(load(judges, model.description.square).pixels)[1]
        )

    def accuracy(left_out: str) -> float:
        choices = block_choices(len(model.description.taps), given.shape[1])
        projection = Projection.of(
            torch.cat([given, stream]), choices["last" if left_out == "the earlier blocks" else taps]
        )
        points = projection(stream)
        if left_out != "the filter" and (judge := relatedness(projection(like), points)):
            points = points[judge(points)[:, 0] > 0]
        with mock.patch.multiple(spread, **WITHOUT[left_out]) if WITHOUT[left_out] else contextlib.nullcontext():
            head = spread.LabelPropagation(projection(given), points).cross_validate(labels)[0].head
        return float(
            np.mean(head(projection(_embedded(test)[size])).argmax(1).numpy() == class_numbers(judges, classes))
        )

    return list(map(accuracy, WITHOUT))


@functools.cache
def _embedded(test: str) -> dict[int, torch.Tensor]:
    """By input size; the runs must have the same teacher."""
    return {}


def main() -> None:
    test, *pairs = sys.argv[1:]
    runs = [(str(Path(labeled).resolve()), Path(run)) for labeled, run in (pair.split("=") for pair in pairs)]
    columns = [accuracies(str(Path(test).resolve()), labeled, run) for labeled, run in runs]
    lines = [[name, *(f"{value:.1%}" for value in values)] for name, *values in zip(WITHOUT, *columns, strict=True)]
    print(markdown([["Left out", *(run.name for _, run in runs)], *lines]))


if __name__ == "__main__":
    main()
