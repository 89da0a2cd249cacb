"""Advice for the user: images worth labelling next, given labels that look wrong, and how much time would do."""

import math

import numpy as np
import pyarrow as pa

from sst_ray import storage
from sst_ray.evaluation.class_scores import ClassScores
from sst_ray.evaluation.metrics import tempered
from sst_ray.planning.students import enough_to_distill
from sst_ray.recipes.label_next import write_label_next
from sst_ray.recipes.task import TrainRun
from sst_ray.reporting.tables import csv_bytes
from sst_ray.tasks.targets import matrix

MOST_LISTED = 100
_TIME_SLACK = 1.2  # fine-tuning gets longer too


def note_time_limit(run: TrainRun, stream_images: int) -> bool:
    """Says so if the last student saw too few images to catch up with its teacher. Returns whether it did."""
    fits = [stage for stage in run.summary.content["stages"] if stage["name"].endswith("/pretrain")]
    enough = enough_to_distill(stream_images)
    if not (fits and run.clock.budget and 0 < fits[-1]["images"] < enough):
        return False
    seen, seconds = fits[-1]["images"], fits[-1]["seconds"]
    minutes = math.ceil((run.clock.budget + _TIME_SLACK * seconds * (enough / seen - 1)) / 60)
    run.monitor.note(
        f"Time was the limit: the student saw {seen:,} images, and needs about {enough:,} to come near its teacher. "
        f"That would take --time {minutes}m."
    )
    return True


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
