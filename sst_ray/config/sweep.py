"""The settings of `sweep`."""

import itertools
import math
from collections.abc import Iterator
from typing import Annotated, Any, Literal, NamedTuple, Self

from pydantic import BeforeValidator, Field, PositiveInt, StrictInt, model_validator

from sst_ray.config.resolve import SETTINGS_OF, assign, merge, read_settings, validated
from sst_ray.config.run import Budgeted, RunSettings, Seed, flattened
from sst_ray.config.schedule import Strict
from sst_ray.errors import InputError

MOST_TRIALS = 10_000
_THE_SWEEPS = {"out", "address", "inline", "workers", "backend", "price", "node_prices", "max_cost"}
Ends = tuple[StrictInt, StrictInt] | tuple[float, float]  # 1.0 stays a float, as 1 means whole numbers


class Point(NamedTuple):
    params: dict[str, Any]  # as they are shown: a case goes by its name
    seed: int


class Dimension(Strict):
    values: Annotated[list[Any], Field(min_length=1)] | None = None
    cases: Annotated[dict[str, dict[str, Any]], Field(min_length=1)] | None = None  # each sets any number of keys
    range: Ends | None = None
    log_range: Ends | None = None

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
    return given if isinstance(given, dict) else {"values": given}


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
        if self.seeds and "seed" in self.space:
            raise ValueError("`seeds` has no effect, as `space` has `seed`; give one of them")
        if self.seeds and self.seed not in (0, *self.seeds) and not self.draws:
            raise ValueError("`seed` has no effect, as the trials use `seeds`; change those instead")
        if self.samples != type(self).model_fields["samples"].default and not self.draws:
            raise ValueError("`samples` has no effect on a grid with no range; set `search: random` or leave it out")
        if self.trial_count > MOST_TRIALS:
            raise ValueError(
                f"the space has {self.trial_count:,} trials, and the most is {MOST_TRIALS:,}; set `search: random`"
            )
        return self

    @property
    def draws(self) -> bool:
        """Whether points are drawn, which is so for all but a grid of lists."""
        return self.search != "grid" or any(dimension.ends for dimension in self.space.values())

    @property
    def searched(self) -> set[str]:
        """The key paths that every trial takes from `space`."""
        paths: set[str] = set()
        for key, dimension in self.space.items():
            changes = dimension.cases.values() if dimension.cases else ({key: value} for value in dimension.choices)
            paths |= set.intersection(*(set(flattened(change)) for change in changes))
        return paths

    @property
    def all_seeds(self) -> list[int]:
        return list(dict.fromkeys(self.seeds or [self.seed]))

    @property
    def trial_count(self) -> int:
        """A grid tries every combination of the lists, each with `samples` draws from the ranges if there are any."""
        lists = [len(dimension.choices) for dimension in self.space.values() if not dimension.ends]
        draws = self.samples if self.draws else 1
        return len(self.all_seeds) * draws * (math.prod(lists) if self.search == "grid" else 1)

    def extremes(self) -> Iterator[Point]:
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
    written, of_trials = read_settings(file), {key: changes[key] for key in changes.keys() - own.keys()}
    given = merge(merge(written, {"settings": of_trials}), own)
    if isinstance(inner := given["settings"], dict):
        lifted = {key: inner.pop(key) for key in (_THE_SWEEPS | {"seed"}) & inner.keys()}
        lifted.pop("inline", None)
        if twice := sorted(key for key in lifted.keys() - own.keys() if lifted[key] != written.get(key, lifted[key])):
            raise InputError(f"`{twice[0]}` is given twice, at the top of {file} and under `settings`. Keep one.")
        given = lifted | given
    settings = validated(SweepSettings, given)
    flagged = flattened(changes).keys() | flattened(own.get("settings") or {}).keys()
    if fixed := sorted(settings.searched & flagged):
        raise InputError(
            f"Setting `{fixed[0]}` has no effect, as every trial takes it from `space` in {file}. Change it there."
        )
    return settings
