"""The settings that `train` and `continual` have in common."""

import re
from collections.abc import Sequence
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import (
    BeforeValidator,
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    model_validator,
)

from sst_ray import storage
from sst_ray.config.schedule import Strict
from sst_ray.data.options import ReadOptions
from sst_ray.errors import InputError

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
Locations = Annotated[list[Location], BeforeValidator(lambda v: v if isinstance(v, list | tuple) else [v])]
Backend = Literal["auto", "gloo"]
Size = Annotated[int, Field(ge=8, le=2048)]
Seed = Annotated[NonNegativeInt, Field(lt=1 << 62)]


class Stated(Strict):
    """Speeds and sizes that --dry-run is given, instead of measuring this machine and listing the sources."""

    step_seconds: dict[str, PositiveFloat] = Field(default_factory=dict)  # by model, for a batch on all workers
    label_rate: dict[str, PositiveFloat] = Field(default_factory=dict)  # by model: images a second, on all workers
    stream: list[PositiveInt] = Field(default_factory=list)  # the images of each unlabelled source or task
    labeled: PositiveInt = 1000
    test: NonNegativeInt = 0
    classes: PositiveInt = 100
    side: Size = 256


class Budgeted(Strict):
    """Where a command runs and writes, and what it may spend."""

    out: Location
    seed: Seed = 0
    time: Duration | None = None
    max_cost: PositiveFloat | None = None
    price: PositiveFloat | None = None
    node_prices: dict[str, NonNegativeFloat] = Field(default_factory=dict)  # by node group, or "gpu" and "cpu"
    workers: PositiveInt | None = None
    address: str | None = None
    backend: Backend = "auto"

    @model_validator(mode="after")
    def _priced(self) -> Self:
        if self.max_cost and not self.price:
            raise ValueError("--max-cost needs --price, the cost of the whole cluster in dollars an hour")
        return self

    @property
    def budget(self) -> float | None:
        """The seconds that --time and --max-cost allow."""
        affordable = self.max_cost / self.price * 3600 if self.max_cost and self.price else None
        return min((limit for limit in (self.time, affordable) if limit), default=None)


class RunSettings(Budgeted):
    command: ClassVar[str]
    source_keys: ClassVar[set[str]]

    read: ReadOptions = ReadOptions()
    index: Location | None = None  # the folder for shard indexes and embeddings, if runs are to share them
    init: Annotated[str, BeforeValidator(_to_init)] = "pretrained"
    model: str | None = None
    size: Size | None = None
    framing: Literal["whole", "centre"] = "whole"
    estimate: Stated = Stated()

    label_actors_per_gpu: PositiveInt = 1
    inline: bool = False
    precision: Literal["auto", "fp32", "bf16", "fp16"] = "auto"
    compile: bool = False
    checkpoint_every: Duration = 120
    feed_memory_mb: PositiveInt = 2048  # decoded images that each worker holds

    @model_validator(mode="after")
    def _in_one_place(self) -> Self:
        if self.inline and (self.address or (self.workers or 1) > 1):
            raise ValueError("--inline runs in this one process, so leave out --workers and --address")
        return self

    @property
    def sources(self) -> list[str]:
        raise NotImplementedError

    @property
    def plans_itself(self) -> bool:
        """Whether the run's length comes from a budget, so that it needs one."""
        raise NotImplementedError

    @property
    def preset_values(self) -> dict[str, Any]:
        raise NotImplementedError

    @property
    def unused(self) -> dict[str, str]:
        """Key paths that have no effect with the other settings, each with the reason."""
        raise NotImplementedError

    def changed(self) -> list[str]:
        """The key paths that differ from the preset. A run's config.yaml names the others too."""
        usual = flattened(self.model_construct().model_dump(warnings=False)) | flattened(self.preset_values)
        return [path for path, value in flattened(self.model_dump()).items() if value != usual.get(path)]


def flattened(tree: dict[str, Any]) -> dict[str, Any]:
    """Nested settings by their key paths."""
    paths: dict[str, Any] = {}
    for key, value in tree.items():
        paths |= (
            {f"{key}.{path}": v for path, v in flattened(value).items()} if isinstance(value, dict) else {key: value}
        )
    return paths


def refuse_dropped(runs: Sequence[RunSettings]) -> None:
    """A setting must have an effect on a run, or on one of the trials of a sweep."""
    unused = [settings.unused for settings in runs]
    for path in dict.fromkeys(path for settings in runs for path in settings.changed()):
        reasons = [each.get(path) or each.get(path.partition(".")[0]) for each in unused]
        if all(reasons):
            raise InputError(f"Setting `{path}` has no effect, as {reasons[0]}. Leave it out.")
