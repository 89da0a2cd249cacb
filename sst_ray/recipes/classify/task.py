"""The inputs and stages of a run whose task labels whole images."""

from functools import cached_property

import pyarrow as pa
import torch

from sst_ray.config.train import TrainSettings
from sst_ray.data.images.load import typical_side
from sst_ray.data.images.near_copies import near_copy_groups
from sst_ray.data.options import Role
from sst_ray.data.rows import counts
from sst_ray.data.streaming import shots
from sst_ray.engine.predict import Predict
from sst_ray.engine.predictor import Outputs
from sst_ray.evaluation import metrics
from sst_ray.evaluation.base import Evaluation
from sst_ray.evaluation.class_scores import ClassScores
from sst_ray.evaluation.validation import Labels
from sst_ray.planning.plan import RoundPlan
from sst_ray.recipes.task import TaskStages, TrainInputs, read_sets
from sst_ray.run.inputs import Sources, classes_of, joined, refuse_unknown_classes
from sst_ray.run.labelling import SOFT_TOP, pseudo_labels
from sst_ray.tasks.image_task import ImageTask
from sst_ray.tasks.targets import class_numbers


class Classification(TaskStages):
    scoring_outputs = Outputs(top=100)

    @cached_property
    def labels(self) -> Labels:
        return labels_of(self.run.inputs.labeled)

    def label(self, plan: RoundPlan, teacher: str, rows: pa.Table) -> pa.Table:
        outputs = Outputs(top=SOFT_TOP if self.run.settings.pseudo_labels == "soft" else 1, signature=True)
        stage = self.pass_over(plan, f"{plan.name}/label", teacher, rows, outputs, int8=True)
        self.run.stages.on_pool(stage)
        return pseudo_labels(self.run, stage)

    @cached_property
    def held_out(self) -> tuple[pa.Table, pa.Table] | None:
        inputs = self.run.inputs
        if inputs.val is not None or not (held := self.labels.holdout.numpy()).any():
            return None
        return inputs.labeled.filter(~held), inputs.labeled.filter(held)

    def class_scores(self, stage: Predict, rows: pa.Table) -> torch.Tensor:
        results = self.evaluate(stage, rows)
        assert isinstance(results, ClassScores)
        return torch.from_numpy(results.scores)

    def evaluate_held_out(self, stage: Predict) -> ClassScores:
        assert self.held_out
        return self.labels.scored(self.class_scores(stage, self.held_out[1]), self.labels.holdout)

    def illustrate(self, roles: dict[str, str], results: Evaluation) -> None:
        if isinstance(results, ClassScores):
            pairs = metrics.confusions(results.scores.argmax(1), results.truth)
            self.run.summary.attach("confusions.json", {"classes": self.run.inputs.classes, "pairs": pairs})


def read_inputs(settings: TrainSettings, sources: Sources) -> TrainInputs:
    def labelled(source: str, role: Role) -> pa.Table:
        return sources.labelled(source, role, f"--{role}")

    labeled = joined([labelled(source, "labeled") for source in settings.labeled], sources.skipped)
    if settings.shots:
        labeled = shots.draw(labeled, settings.shots, settings.seed)[0]
    classes_of(labeled, "--labeled", settings.task)
    sets = read_sets(sources, settings, labelled, labeled)
    classes = classes_of(sets["labeled"], "--labeled", settings.task)
    for role in ("val", "test"):
        if sets[role] is not None:
            refuse_unknown_classes(sets[role], classes, f"--{role}", settings.task)
    labeled = sets.pop("labeled")
    if settings.hold_out and sets["val"] is None:
        held = labels_of(labeled).holdout.numpy()
        labeled, sets["val"] = labeled.filter(~held), labeled.filter(held) if held.any() else None
    side = typical_side(labeled, settings.framing)
    labeled = ImageTask.named(settings.task, classes).with_targets(labeled)
    return TrainInputs(classes=classes, side=side, labeled=labeled, **sets)


def labels_of(rows: pa.Table) -> Labels:
    """Each distinct label is a class to the folds, also where it names several."""
    labels, groups = sorted(counts(rows["label"])), near_copy_groups(rows)
    return Labels(torch.from_numpy(class_numbers(rows, labels)), len(labels), torch.from_numpy(groups))
