"""The settings of `sweep`."""

import itertools
import math
from collections.abc import Iterator
from typing import Annotated, Any, Literal, NamedTuple, Self

from pydantic import BeforeValidator, Field, PositiveInt, model_validator

from sst_ray.config.resolve import SETTINGS_OF, assign, merge, read_settings, validated
from sst_ray.config.run import Budgeted, RunSettings, Seed
from sst_ray.config.schedule import Strict
from sst_ray.errors import InputError

MOST_TRIALS = 10_000
_THE_SWEEPS = {"out", "address", "inline", "workers", "backend", "price", "node_prices", "max_cost"}


class Point(NamedTuple):
    params: dict[str, Any]  # as they are shown: a case goes by its name
    seed: int


class Dimension(Strict):
    values: Annotated[list[Any], Field(min_length=1)] | None = None
    cases: Annotated[dict[str, dict[str, Any]], Field(min_length=1)] | None = None  # each sets any number of keys
    range: tuple[int, int] | tuple[float, float] | None = None
    log_range: tuple[int, int] | tuple[float, float] | None = None

    @model_validator(mode="after")
    def _is_one_kind(self) -> Self:
        if sum(kind is not None for kind in (self.values, self.cases, self.range, self.log_range)) != 1:
            raise ValueError("give a list of values, or one of `cases`, `range` and `log_range`")
        if self.ends and not (0 if self.log_range else -math.inf) < self.ends[0] < self.ends[1]:
            raise ValueError("a range is [least, most], and a log range lies above 0")
        return self

    @property
    def ends(self) -> tuple[float, float] | None:
        return self.range or self.log_range

    @property
    def choices(self) -> list[Any]:
        """Of a range, its ends."""
        return list(self.values or self.cases or self.ends or ())


def _to_dimension(given: Any) -> Any:
    if isinstance(given, dict):  # 1.0 must stay a float, where 1 means whole numbers; YAML reads 1e-3 as text
        return {
            k: [float(e) if isinstance(e, str) else e for e in v] if "range" in k and isinstance(v, list) else v
            for k, v in given.items()
        }
    return {"values": given}


class SweepSettings(Budgeted):
    command: Literal["train", "continual"]
    settings: dict[str, Any] = Field(default_factory=dict)
    space: Annotated[dict[str, Annotated[Dimension, BeforeValidator(_to_dimension)]], Field(min_length=1)]
    seeds: Annotated[list[Seed], Field(min_length=1)] | None = None
    search: Literal["grid", "random", "optuna"] = "grid"
    samples: PositiveInt = 10
    stop_early: bool = True
    parallel: PositiveInt | None = None  # trials at once; by default, as many as fit

    @model_validator(mode="after")
    def _is_possible(self) -> Self:
        if fixed := sorted(_THE_SWEEPS & self.space.keys()):
            raise ValueError(f"`{fixed[0]}` belongs to the whole sweep, and cannot be in `space`")
        if self.trial_count > MOST_TRIALS:
            raise ValueError(
                f"the space has {self.trial_count:,} trials, and the most is {MOST_TRIALS:,}; set `search: random`"
            )
        return self

    @property
    def all_seeds(self) -> list[int]:
        return list(dict.fromkeys(self.seeds or [self.seed]))

    @property
    def trial_count(self) -> int:
        """A grid tries every combination of the lists, each with `samples` draws from the ranges if there are any."""
        lists = [len(dimension.choices) for dimension in self.space.values() if not dimension.ends]
        draws = self.samples if self.search != "grid" or len(lists) < len(self.space) else 1
        return len(self.all_seeds) * draws * (math.prod(lists) if self.search == "grid" else 1)

    def corners(self) -> Iterator[Point]:
        """Every combination of values and ends of ranges or, if those are very many, every one of them by itself."""
        choices = [dimension.choices for dimension in self.space.values()]
        combinations: Any = itertools.product(*choices)
        if math.prod(map(len, choices)) > MOST_TRIALS:
            combinations = ([each[at % len(each)] for each in choices] for at in range(max(map(len, choices))))
        return (Point(dict(zip(self.space, values, strict=True)), self.all_seeds[0]) for values in combinations)

    def settings_at(self, point: Point) -> RunSettings:
        given = {**self.settings, "seed": point.seed, "out": self.out, "workers": self.workers}
        given["backend"] = self.backend
        if self.command == "train":
            given.setdefault("hold_out", True)
        try:
            for key, value in point.params.items():
                cases = self.space[key].cases
                given = assign(given, cases[value] if cases else {key: value})
            return SETTINGS_OF[self.command](given)
        except InputError as error:
            raise InputError(f"In the trial with {point.params}: {error}") from error


def sweep_settings(file: str, changes: dict[str, Any]) -> SweepSettings:
    """`changes` come from flags. Those that are not the sweep's own keys are for its trials."""
    own = {key: value for key, value in changes.items() if key in SweepSettings.model_fields}
    given = merge(
        merge(read_settings(file), {"settings": {key: changes[key] for key in changes.keys() - own.keys()}}), own
    )
    if isinstance(inner := given["settings"], dict):
        lifted = {key: inner.pop(key) for key in (_THE_SWEEPS | {"seed"}) & inner.keys()}
        lifted.pop("inline", None)
        given = lifted | given
    return validated(SweepSettings, given)
