"""What Streaming Self-Training needs from a kind of task, and the data that all kinds share."""

from abc import abstractmethod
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
from sst_ray.models.origins import Origin
from sst_ray.run.inputs import Inputs, Sources, joined
from sst_ray.run.reserved import Reserved, began_in_format_1, copies, format_1_thumbnails, independent
from sst_ray.run.run import BaseRun

NOTHING_HELPED = "Nothing learned from the stream did better, so the model is the one trained on the labels alone."


@dataclass(kw_only=True)
class TrainInputs(Inputs):
    labeled: pa.Table
    side: int  # the labelled images' usual side

    def describe(self, origin: Origin, size: int | None, crop: float = 1.0) -> Description:
        return origin.describe(self.classes, self.side, size, crop)


@dataclass
class SelfTraining(BaseRun):
    settings: TrainSettings
    inputs: TrainInputs
    scoring_outputs: ClassVar[Outputs]

    @abstractmethod
    def teach(self, name: str, teacher: str, rows: pa.Table, deadline: float | None) -> tuple[pa.Table, dict[str, Any]]:
        """The slice as a student learns it from this teacher, and the options of that student's fit."""

    @property
    def on_labels(self) -> dict[str, Any]:
        """The options of a fit on true labels."""
        return {}

    @abstractmethod
    def judged(self, stage: Predict, rows: pa.Table) -> Evaluation:
        """The results of a finished stage that scored these rows."""

    @abstractmethod
    def illustrate(self, roles: dict[str, str], judged: Evaluation) -> None:
        """Stores what the report shows of the models that have these roles. `judged` is of the delivered one."""


def read_sets(
    sources: Sources, settings: TrainSettings, labelled: Callable[[str, Role], pa.Table], labeled: pa.Table
) -> dict[str, Any]:
    """The fields of `Inputs` other than the classes, with no image both in training and among those that judge."""
    judges = {}
    for role, given in (("val", settings.val), ("test", settings.test)):
        named = dict.fromkeys(sources.given_or_part(given, whole, role) for whole in settings.labeled)  # type: ignore[arg-type]
        if tables := [labelled(source, role) for source in named if source]:  # type: ignore[arg-type]
            judges[role] = joined(tables, sources.skipped)
    stream = [segment for source in settings.unlabeled for segment in sources.stream(source)]
    labeled, marks = sources.readable(labeled)
    signed = {role: sources.readable(rows) for role, rows in judges.items()}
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
        "val": None,
        "test": None,
        **{role: each.rows for role, each in signed.items()},
        "labeled": without(labeled, copied),
        "stream": stream,
        "reserved": reserved,
    }
