"""The settings of `train`."""

import re
from typing import Annotated, Literal, Self

from pydantic import BeforeValidator, Field, NonNegativeInt, PositiveFloat, PositiveInt, model_validator

from sst_ray import storage
from sst_ray.config.schedule import Schedule, Strict
from sst_ray.data.options import ReadOptions

_UNIT_SECONDS = {"s": 1, "m": 60, "h": 3600, "d": 86400}


def _to_seconds(value: object) -> object:
    if not isinstance(value, str):
        return value
    if not re.fullmatch(r"(\d+(\.\d+)?[smhd])+", value):
        raise ValueError(f"{value!r} is not a duration; write it as 90s, 10m or 12h")
    return sum(float(number) * _UNIT_SECONDS[unit] for number, unit in re.findall(r"([\d.]+)(\w)", value))


def _to_location(value: object) -> object:
    return storage.absolute(value) if isinstance(value, str) or hasattr(value, "__fspath__") else value  # type: ignore[arg-type]


def _to_init(value: object) -> object:
    return value if value in ("pretrained", "scratch") else _to_location(value)


Duration = Annotated[PositiveFloat, BeforeValidator(_to_seconds)]
Location = Annotated[str, BeforeValidator(_to_location)]
Size = Annotated[int, Field(ge=8, le=2048)]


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


class TrainSettings(Strict):
    labeled: Location
    unlabeled: Annotated[
        list[Location], Field(min_length=1), BeforeValidator(lambda v: v if isinstance(v, list | tuple) else [v])
    ]
    val: Location | None = None
    test: Location | None = None
    out: Location
    shots: PositiveInt | None = None
    data: ReadOptions = ReadOptions()

    task: Literal["classify"] = "classify"
    preset: Literal["auto", "soft", "paper", "fixmatch"] = "auto"
    init: Annotated[str, BeforeValidator(_to_init)] = "pretrained"
    model: str | None = None
    size: Size | None = None
    seed: Annotated[NonNegativeInt, Field(lt=1 << 62)] = 0
    auto: Auto = Auto()

    baseline_model: str | None = None
    supervised: Schedule = Schedule()  # the baseline's training, and each fine-tuning that names no other
    pretrain: Schedule = Schedule()  # what each round's own `pretrain` changes
    rounds: list[Round] = Field(default_factory=list)
    pseudo_labels: Literal["hard", "soft"] = "soft"
    crop: Annotated[float, Field(gt=0.5, le=1)] = 1.0

    time: Duration | None = None
    max_cost: PositiveFloat | None = None
    price: PositiveFloat | None = None

    workers: PositiveInt | None = None
    label_actors_per_gpu: PositiveInt = 1
    address: str | None = None
    inline: bool = False
    precision: Literal["auto", "fp32", "bf16", "fp16"] = "auto"
    checkpoint_every: Duration = 120
    feed_memory_mb: PositiveInt = 2048  # decoded images that each worker holds

    @model_validator(mode="after")
    def _agree(self) -> Self:
        if self.max_cost and not self.price:
            raise ValueError("--max-cost needs --price, the cost of the whole cluster in dollars an hour")
        if self.inline and (self.address or (self.workers or 1) > 1):
            raise ValueError("--inline runs in this one process, so leave out --workers and --address")
        if twice := [source for source in self.unlabeled if self.unlabeled.count(source) > 1]:
            raise ValueError(f"--unlabeled {twice[0]} is given twice; set `rounds` to cut one source into slices")
        return self

    @property
    def budget(self) -> float | None:
        """The seconds that --time and --max-cost allow."""
        affordable = self.max_cost / self.price * 3600 if self.max_cost and self.price else None
        return min((limit for limit in (self.time, affordable) if limit), default=None)
