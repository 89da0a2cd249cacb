"""What Streaming Self-Training needs from a kind of task, and the data that all kinds share."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, ClassVar

import pyarrow as pa

from sst_ray.config.train import TrainSettings
from sst_ray.data.options import Role
from sst_ray.data.rows import skipped_rows, without
from sst_ray.engine.predict import Predict
from sst_ray.engine.predictor import Outputs
from sst_ray.errors import InputError
from sst_ray.evaluation.base import Evaluation
from sst_ray.models.description import Description
from sst_ray.models.spec import ModelSpec
from sst_ray.planning.job import Job
from sst_ray.planning.plan import RoundPlan
from sst_ray.run.inputs import Inputs, Sources, joined
from sst_ray.run.labelling import in_order_of
from sst_ray.run.migration import began_in_format_1
from sst_ray.run.reserved import Reserved, copies, format_1_thumbnails, independent
from sst_ray.run.run import Run
from sst_ray.tasks.task import Task


@dataclass(kw_only=True)
class TrainInputs(Inputs):
    task: str
    labeled: pa.Table
    side: int  # the labelled images' usual side

    def describe(self, spec: ModelSpec, size: int | None, crop: float = 1.0) -> Description:
        return spec.describe(self.classes, self.side, size, crop).model_copy(update={"task": self.task})


TrainRun = Run[TrainSettings, TrainInputs]


def job_of(settings: TrainSettings, inputs: TrainInputs, held_out: int = 0) -> Job:
    return Job(
        settings=settings,
        describe=lambda network: inputs.describe(network.spec, network.size, settings.crop),
        side=inputs.side,
        classes=len(inputs.classes),
        labelled=len(inputs.labeled),
        held_out=held_out,
        val=len(inputs.val or []),
        test=len(inputs.test or []),
    )


@dataclass
class TaskStages(ABC):
    """How a run labels and scores images, which differs between whole-image and pixel tasks."""

    run: TrainRun
    scoring_outputs: ClassVar[Outputs]

    @abstractmethod
    def label(self, plan: RoundPlan, teacher: str, rows: pa.Table) -> pa.Table:
        """The slice as a student learns it from this teacher."""

    def teacher_options(self, teacher: str) -> dict[str, Any]:
        """What the objective of that student's fit needs."""
        return {}

    @property
    @abstractmethod
    def held_out(self) -> tuple[pa.Table, pa.Table] | None:
        """Labels to train on and labels to check on, if there is no --val and some can be spared."""

    def evaluate(self, stage: Predict, rows: pa.Table) -> Evaluation:
        """The results of a finished stage that scored these rows."""
        task = Task.named(self.run.inputs.task, self.run.inputs.classes)
        return task.evaluation(in_order_of(rows, stage.result(["key", *task.evaluation_columns])), rows)

    @abstractmethod
    def evaluate_held_out(self, stage: Predict) -> Evaluation: ...

    @abstractmethod
    def illustrate(self, roles: dict[str, str], results: Evaluation) -> None:
        """Stores what the report shows of the models that have these roles. `results` are of the delivered one."""

    def pass_over(
        self, plan: RoundPlan, name: str, model: str, rows: pa.Table, outputs: Outputs, int8: bool = False
    ) -> Predict:
        """A prediction on a round's slice, which stops at the round's deadline if it has one."""
        stage = self.run.stages.prediction(name, model, rows, outputs, int8=int8)
        if plan.label_reserve is not None:
            stage.may_stop, stage.deadline = True, self.run.clock.deadline(plan.label_reserve)
        return stage


def read_sets(
    sources: Sources, settings: TrainSettings, labelled: Callable[[str, Role], pa.Table], labeled: pa.Table
) -> dict[str, Any]:
    """The fields of `Inputs` other than the classes, with no image both in training and among those that judge."""
    eval_sets = {}
    for role, given in (("val", settings.val), ("test", settings.test)):
        named = dict.fromkeys(sources.given_or_part(given, whole, role) for whole in settings.labeled)  # type: ignore[arg-type]
        if tables := [labelled(source, role) for source in named if source]:  # type: ignore[arg-type]
            eval_sets[role] = joined(tables, sources.skipped)
    stream = [segment for source in settings.unlabeled for segment in sources.stream(source)]
    labeled, marks = sources.readable(labeled)
    signed = {role: sources.readable(rows) for role, rows in eval_sets.items()}
    reserved = {
        f"--{role}": Reserved(theirs, partial(format_1_thumbnails, rows)) for role, (rows, theirs) in signed.items()
    }
    signed = independent(signed, "--", sources.skipped, sources.notes, val_is_named=bool(settings.val))
    copied = copies(marks, reserved)
    if reserved and began_in_format_1(settings.out):  # its finished stages were trained without these
        copied |= copies(format_1_thumbnails(labeled), reserved)
    if len(copied) > len(labeled) / 2:
        raise InputError(
            f"{len(copied)} of the {len(labeled)} images of --labeled are each {next(iter(copied.values()))}. "
            "A model cannot be judged on what it was trained on: give separate images."
        )
    sources.skipped += skipped_rows(labeled, copied)
    return {
        "task": settings.task,
        "val": None,
        "test": None,
        **{role: each.rows for role, each in signed.items()},
        "labeled": without(labeled, copied),
        "stream": stream,
        "reserved": reserved,
    }
