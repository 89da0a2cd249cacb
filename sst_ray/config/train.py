"""The settings of `train`."""

from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, PositiveInt, field_serializer, field_validator, model_validator

from sst_ray.config.presets import train_preset
from sst_ray.config.run import Location, Locations, RunSettings, Size, flattened
from sst_ray.config.schedule import Schedule, Strict
from sst_ray.tasks.registry import TASKS

ROUND_KEYS = {"baseline_model", "supervised", "pretrain", "rounds", "pseudo_labels", "crop"}


class Round(Strict):
    """One slice of the stream, and the student that learns from it."""

    model: str | None = None  # by default, the run's `model`
    images: PositiveInt | None = None  # by default, what is left of the current source
    size: Size | None = None
    pretrain: Schedule = Schedule()
    finetune: Schedule | None = None


class Auto(Strict):
    """Choices that the `auto` preset makes by itself unless they are given."""

    teacher: str | None = None
    teacher_size: Size | None = None
    student: str | None = None  # a timm name, "teacher" to fine-tune the teacher, or "none"


class TrainSettings(RunSettings):
    command = "train"
    source_keys = {"labeled", "unlabeled", "val", "test"}  # noqa: RUF012

    labeled: Annotated[Locations, Field(min_length=1)]
    unlabeled: Locations = Field(default_factory=list)
    val: Location | None = None
    test: Location | None = None
    shots: PositiveInt | None = None
    hold_out: bool = False  # without `val`, a fifth of the labels serve as it

    task: str = "classify"
    ignore_label: Annotated[
        list[int | str] | None, BeforeValidator(lambda v: v if isinstance(v, list | None) else [v])
    ] = None
    classes: list[str] | None = None  # of masks: the name of each value from 0 up
    preset: Literal["auto", "soft", "paper", "fixmatch"] = "auto"
    auto: Auto = Auto()

    baseline_model: str | None = None
    supervised: Schedule = Schedule()  # the baseline's training, and each fine-tuning that names no other
    pretrain: Schedule = Schedule()  # what each round's own `pretrain` changes
    rounds: list[Round] = Field(default_factory=list)
    pseudo_labels: Literal["hard", "soft"] = "soft"
    crop: Annotated[float, Field(gt=0.5, le=1)] = 1.0

    @field_validator("task")
    @classmethod
    def _is_registered(cls, task: str) -> str:
        if task not in TASKS:
            raise ValueError(f"{task!r} is not a task; give one of {', '.join(TASKS)}")
        return task

    @model_validator(mode="after")
    def _agree(self) -> Self:
        if twice := [source for source in self.unlabeled if self.unlabeled.count(source) > 1]:
            raise ValueError(f"--unlabeled {twice[0]} is given twice; set `rounds` to cut one source into slices")
        if self.rounds and not self.unlabeled:
            raise ValueError("`rounds` are slices of the stream, and there is none; give --unlabeled")
        if self.preset == "fixmatch" and any(entry.finetune not in (None, self.supervised) for entry in self.rounds):
            raise ValueError("a round's `finetune` has no effect, as FixMatch does not fine-tune; leave it out")
        if self.task != "segment" and (self.ignore_label is not None or self.classes):
            raise ValueError("--ignore-label and `classes` describe masks; add --task segment or leave them out")
        task = TASKS[self.task]
        if self.preset == "auto" and not (task.single_label or task.dense):
            raise ValueError(f"--task {self.task} has no auto preset; give --preset soft")
        if not task.single_label and (self.preset == "fixmatch" or self.shots):
            raise ValueError(f"--shots and --preset fixmatch are for whole-image classes, not for --task {self.task}")
        return self

    @field_serializer("labeled")
    def _one_source_as_text(self, labeled: list[str]) -> str | list[str]:
        return labeled[0] if len(labeled) == 1 else labeled

    @property
    def sources(self) -> list[str]:
        return [source for source in (*self.labeled, self.val, self.test, *self.unlabeled) if source]

    @property
    def is_dense(self) -> bool:
        """Whether the task labels every pixel."""
        return TASKS[self.task].dense

    @property
    def plans_itself(self) -> bool:
        return self.preset == "auto"

    @property
    def preset_values(self) -> dict[str, Any]:
        return train_preset(self.task, self.preset)

    @property
    def unused(self) -> dict[str, str]:
        unused = self._unused_by_auto() if self.preset == "auto" else self._unused_by_rounds()
        if self.is_dense:
            of_classifiers = ["auto", "framing", "crop", "supervised.smoothing", "pretrain.smoothing"]
            unused |= dict.fromkeys(of_classifiers, f"it is for classifiers, not for --task {self.task}")
        return unused

    def _unused_by_auto(self) -> dict[str, str]:
        unused = dict.fromkeys(ROUND_KEYS, "the auto preset plans its own rounds")
        is_teacher = self.model == self.auto.teacher or "dinov2" in str(self.model) or self.init != "pretrained"
        if self.init == "scratch":
            unused["auto"] = "with --init scratch there is no teacher, and --model names the one network"
        elif self.model and not is_teacher and self.auto.student != self.model:
            unused["auto.student"] = f"--model {self.model} is the student"
        return unused

    def _unused_by_rounds(self) -> dict[str, str]:
        unused = {"auto": f"it belongs to --preset auto, and this run's is {self.preset}"}
        if self.preset == "fixmatch":
            unused["pseudo_labels"] = "FixMatch makes its own hard labels as it trains"
        if self.baseline_model and self.rounds and all(entry.model not in (None, self.model) for entry in self.rounds):
            unused["model"] = "`baseline_model` and each of `rounds` name their own"
        for name in ("supervised", "pretrain"):
            schedule, steps = getattr(self, name), self.preset_values.get(name, {}).get("steps")
            if steps and schedule.steps == steps and not schedule.drop_every and not self.rounds:
                unused[f"{name}.epochs"] = f"the preset gives `{name}.steps`, which holds until you set it to null"
        own = [flattened(entry.pretrain.model_dump()) for entry in self.rounds]
        for path, value in flattened(self.pretrain.model_dump()).items():
            if own and all(schedule[path] != value for schedule in own):
                unused[f"pretrain.{path}"] = f"each of `rounds` has its own, such as `rounds.0.pretrain.{path}`"
        return unused
