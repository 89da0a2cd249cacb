"""A run that trains a classifier."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import pyarrow as pa
import torch

from sst_ray.config.train import TrainSettings
from sst_ray.data.images.load import typical_side
from sst_ray.data.images.near_copies import near_copy_groups
from sst_ray.data.options import Role
from sst_ray.data.streaming import shots
from sst_ray.engine.predict import Predict
from sst_ray.engine.predictor import Outputs
from sst_ray.evaluation import metrics
from sst_ray.evaluation.base import Evaluation
from sst_ray.evaluation.class_scores import ClassScores
from sst_ray.evaluation.validation import Labels
from sst_ray.recipes.self_training import SelfTraining, TrainInputs, read_sets
from sst_ray.run.inputs import Sources, classes_of, joined, refuse_unknown_classes
from sst_ray.run.labelling import SOFT_TOP, in_order_of, pseudo_labels
from sst_ray.tasks.targets import class_numbers, dense_scores, with_hard_targets


@dataclass
class Run(SelfTraining):
    scoring_outputs = Outputs(top=100)

    @cached_property
    def labels(self) -> Labels:
        return labels_of(
            self.inputs.labeled,
            self.inputs.classes,
        )

    def teach(self, name: str, teacher: str, rows: pa.Table, deadline: float | None) -> tuple[pa.Table, dict[str, Any]]:
        outputs = Outputs(top=SOFT_TOP if self.settings.pseudo_labels == "soft" else 1, signature=True)
        label = self.prediction(name, teacher, rows, outputs, may_stop=deadline is not None, int8=True)
        label.deadline = deadline or label.deadline
        self.on_pool(label)
        return pseudo_labels(self, label), {}

    def judged(self, stage: Predict, rows: pa.Table) -> ClassScores:
        table = in_order_of(rows, stage.result(["key", "top", "top_scores"]))
        return ClassScores(dense_scores(table, len(self.inputs.classes)), class_numbers(rows, self.inputs.classes))

    def illustrate(self, roles: dict[str, str], judged: Evaluation) -> None:
        assert isinstance(judged, ClassScores)
        pairs = metrics.confusions(judged.scores.argmax(1), judged.truth)
        self.summary.attach("confusions.json", {"classes": self.inputs.classes, "pairs": pairs})


def read_inputs(settings: TrainSettings, sources: Sources) -> TrainInputs:
    def labelled(source: str, role: Role) -> pa.Table:
        return sources.labelled(source, role, f"--{role}")

    labeled = joined([labelled(source, "labeled") for source in settings.labeled], sources.skipped)
    if settings.shots:
        labeled = shots.draw(labeled, settings.shots, settings.seed)[0]
    classes_of(labeled, "--labeled")
    sets = read_sets(sources, settings, labelled, labeled)
    classes = classes_of(sets["labeled"], "--labeled")
    for role in ("val", "test"):
        if sets[role] is not None:
            refuse_unknown_classes(sets[role], classes, f"--{role}")
    labeled = sets.pop("labeled")
    if settings.hold_out and sets["val"] is None:
        held = labels_of(labeled, classes).a_fifth.numpy()
        labeled, sets["val"] = labeled.filter(~held), labeled.filter(held) if held.any() else None
    side = typical_side(labeled, settings.framing)
    return TrainInputs(classes=classes, side=side, labeled=with_hard_targets(labeled, classes), **sets)


def labels_of(rows: pa.Table, classes: list[str]) -> Labels:
    groups = near_copy_groups(rows)
    return Labels(torch.from_numpy(class_numbers(rows, classes)), len(classes), torch.from_numpy(groups))
