"""Two lists for the user: images worth labelling next, and given labels that look wrong."""

import numpy as np
import pyarrow as pa

from sst_ray import storage
from sst_ray.evaluation.class_scores import ClassScores
from sst_ray.evaluation.metrics import tempered
from sst_ray.recipes.label_next import write_label_next
from sst_ray.recipes.task import TrainRun
from sst_ray.reporting.tables import csv_bytes
from sst_ray.tasks.targets import matrix

MOST_LISTED = 100


def write_least_sure(run: TrainRun, labels: pa.Table) -> None:
    scores = matrix(labels, "top_scores")
    write_label_next(run, labels.take(np.argsort(scores[:, 0] - scores[:, 1], kind="stable")[:MOST_LISTED]))


def write_doubtful_labels(run: TrainRun, held_out: ClassScores) -> None:
    """Labels that a model which never saw them disagrees with, the least believable first."""
    scores = tempered(held_out.scores, held_out.best_temperature())
    rows = run.inputs.labeled if held_out.places is None else run.inputs.labeled.take(held_out.places)
    belief = scores[np.arange(len(scores)), held_out.truth]
    doubted = [at for at in np.argsort(belief, kind="stable") if not held_out.right[at]][:MOST_LISTED]
    lines = [
        [
            *(rows[name][at].as_py() for name in ("source", "key", "label")),
            round(float(belief[at]), 4),
            run.inputs.classes[scores[at].argmax()],
            round(float(scores[at].max()), 4),
        ]
        for at in doubted
    ]
    header = ["source", "key", "label", "label_score", "guess", "guess_score"]
    storage.write_bytes(f"{run.settings.out}/doubtful_labels.csv", csv_bytes([header, *lines]))
