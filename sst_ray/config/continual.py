"""The settings of `continual`."""

from typing import Annotated, Any, Literal, Self

from pydantic import Field, NonNegativeFloat, PositiveFloat, PositiveInt, model_validator

from sst_ray.config.presets import CONTINUAL_PRESETS
from sst_ray.config.run import Location, Locations, RunSettings
from sst_ray.config.schedule import Schedule, Strict

JOINT_METHODS = ("cj", "joint")  # these train on all tasks so far, so they need the earlier images
_WITH_A_STRENGTH = ("pfr", "fd", "ewc", "cassle")


class Transfer(Strict):
    train: Location
    test: Location


class ContinualSettings(RunSettings):
    command = "continual"
    source_keys = {"task", "data", "probe_train", "probe_val", "probe_test", "transfer"}  # noqa: RUF012

    task: Locations = Field(default_factory=list)
    data: Location | None = None
    split_classes: PositiveInt | None = None  # the number of tasks that `data` is cut into
    probe_train: Location | None = None
    probe_val: Location | None = None
    probe_test: Location | None = None
    probe_shots: PositiveInt | None = None
    probe_lr: PositiveFloat = 5e-3
    transfer: dict[str, Transfer] = Field(default_factory=dict)
    intransigence: bool = False  # also train the joint models that it is measured against

    preset: Literal["auto", "paper"] = "auto"
    objective: Literal["barlow", "simclr", "simsiam"] = "barlow"
    method: Literal["ft", "fd", "ewc", "pfr", "cassle", "cj", "joint"] = "pfr"
    strength: NonNegativeFloat | None = None  # may be given by method, as {pfr: 3}
    schedule: Schedule = Schedule()  # of each task
    backbone_rate: PositiveFloat | None = None  # shares of the schedule's rate, once there is something to remember
    projector_rate: PositiveFloat = 0.8
    projector_width: Annotated[int, Field(ge=8)] = 2048
    freeze_norms: bool | None = None  # BatchNorm keeps its statistics; by default, unless training from scratch

    @model_validator(mode="before")
    @classmethod
    def _strength_of_the_method(cls, given: dict[str, Any]) -> dict[str, Any]:
        if not isinstance(strengths := given.get("strength"), dict):
            return given
        if unknown := [method for method in strengths if method not in _WITH_A_STRENGTH]:
            raise ValueError(
                f"`strength.{unknown[0]}` is unknown; give a number, or one by {'/'.join(_WITH_A_STRENGTH)}"
            )
        return given | {"strength": strengths.get(str(given.get("method", cls.model_fields["method"].default)))}

    @model_validator(mode="after")
    def _agree(self) -> Self:
        if bool(self.task) == bool(self.data) or bool(self.data) != bool(self.split_classes):
            raise ValueError("give the tasks either as --task SRC --task SRC ..., or as --data SRC --split-classes N")
        if twice := [source for source in self.task if self.task.count(source) > 1]:
            raise ValueError(f"--task {twice[0]} is given twice; name each task once")
        if (self.probe_val or self.probe_test) and not (self.probe_train or self.data):
            raise ValueError("--probe-val and --probe-test score a probe, which needs --probe-train to learn from")
        return self

    @property
    def sources(self) -> list[str]:
        others = [source for pair in self.transfer.values() for source in (pair.train, pair.test)]
        given = (*self.task, self.data, self.probe_train, self.probe_val, self.probe_test, *others)
        return [source for source in given if source]

    @property
    def plans_itself(self) -> bool:
        length = self.schedule.epochs, self.schedule.steps, self.schedule.seconds
        return self.preset == "auto" and length == (CONTINUAL_PRESETS["auto"]["schedule"]["epochs"], None, None)

    @property
    def preset_values(self) -> dict[str, Any]:
        return CONTINUAL_PRESETS[self.preset]

    @property
    def unused(self) -> dict[str, str]:
        unused = {"schedule.smoothing": "a self-supervised loss has no labels to smooth"}
        if self.method not in _WITH_A_STRENGTH:
            unused["strength"] = f"--method {self.method} has no regularizer"
        if not (self.probe_train or self.data):
            of_probes = ["probe_shots", "intransigence", *([] if self.transfer else ["probe_lr"])]
            unused |= dict.fromkeys(of_probes, "there is no probe without --probe-train")
        return unused
