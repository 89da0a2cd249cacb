"""A sweep's `space` as Tune's `param_space`, and the searcher that goes through it."""

import itertools
import json
from typing import Any

import optuna
from ray import tune
from ray.tune.search import BasicVariantGenerator, ConcurrencyLimiter, Repeater, SearchAlgorithm, SearchGenerator
from ray.tune.search.optuna import OptunaSearch
from ray.tune.search.repeater import TRIAL_INDEX

from sst_ray import storage
from sst_ray.config.sweep import Dimension, Point, SweepSettings


def param_space(sweep: SweepSettings) -> dict[str, Any]:
    space = {_name(key): _domain(dimension, sweep.draws) for key, dimension in sweep.space.items()}
    return space if sweep.draws else {"seed": tune.grid_search(sweep.all_seeds)} | space


def point_of(sweep: SweepSettings, config: dict[str, Any]) -> Point:
    params = {key: config[_name(key)] for key in sweep.space}
    params |= {key: d.choices[_labels(d).index(params[key])] for key, d in sweep.space.items() if not d.ends}
    return Point(params, sweep.seed if "seed" in params else config["seed"])


def searcher(sweep: SweepSettings, sign: int, url: str, at_once: int) -> SearchAlgorithm:
    if not sweep.draws:
        return BasicVariantGenerator(max_concurrent=at_once)
    return SearchGenerator(ConcurrencyLimiter(Draws(sweep, sign, url), at_once))


def known_points(sweep: SweepSettings, url: str | None = None) -> list[Point]:
    """All that the searcher will try. Of TPE's, those stored at `url`; without one, those it draws with no results."""
    if not sweep.draws:
        return [Point(point.params, seed) for point in sweep.extremes() for seed in sweep.all_seeds]
    draws = Draws(sweep, 1, url)
    draws.set_search_properties(None, None, param_space(sweep))
    count = min(sweep.trial_count, len(draws.stored) * draws.repeat) if draws.url else sweep.trial_count
    return [point_of(sweep, draws.suggest(str(number))) for number in range(count)]


class Draws(Repeater):
    """Tries each of Optuna's draws with every seed. Random draws follow from the seed; TPE's are stored at `url`."""

    def __init__(self, sweep: SweepSettings, sign: int, url: str | None) -> None:
        optuna.logging.set_verbosity(optuna.logging.ERROR)
        self.url = url if sweep.search == "optuna" else None
        self.stored: list[dict[str, Any]] = (storage.read_json(self.url) if self.url else None) or []
        self._seeds, self._drawn = sweep.all_seeds, 0
        self._lists = {_name(key): _labels(dimension) for key, dimension in sweep.space.items() if not dimension.ends}
        first = [draw | {key: values[draw[key]] for key, values in self._lists.items()} for draw in self.stored]
        if sweep.search == "grid":  # it fixes the lists' values, and leaves the ranges to be drawn
            first = [dict(zip(self._lists, values, strict=True)) for values in itertools.product(*self._lists.values())]
            first *= sweep.samples
        studies = optuna.storages.InMemoryStorage()
        study = optuna.create_study(storage=studies, direction="maximize" if sign > 0 else "minimize")
        for params in first:
            study.enqueue_trial(params)
        seed = (sweep.seed + len(self.stored)) % (1 << 32)  # or a resumed search would make its first draws again
        tpe = optuna.samplers.TPESampler(seed=seed, n_startup_trials=5, constant_liar=True)
        sampler = tpe if sweep.search == "optuna" else optuna.samplers.RandomSampler(seed)
        mode = "max" if sign > 0 else "min"
        search = OptunaSearch(None, "check", mode, sampler=sampler, study_name=study.study_name, storage=studies)
        super().__init__(search, repeat=len(self._seeds))

    def suggest(self, trial_id: str) -> dict[str, Any]:
        config = super().suggest(trial_id) or {}
        repeat = config.pop(TRIAL_INDEX)
        self._drawn += repeat == 0
        if self.url and self._drawn > len(self.stored):
            self.stored.append(config | {key: values.index(config[key]) for key, values in self._lists.items()})
            storage.write_json(self.url, self.stored)
        return {"seed": self._seeds[repeat]} | config


def _domain(dimension: Dimension, drawn: bool) -> Any:
    if not dimension.ends:
        return (tune.choice if drawn else tune.grid_search)(_labels(dimension))
    low, high = dimension.ends
    if isinstance(low, int) and isinstance(high, int):
        return (tune.lograndint if dimension.log_range else tune.randint)(low, high + 1)
    return (tune.loguniform if dimension.log_range else tune.uniform)(low, high)


def _name(key: str) -> str:
    return key.replace("/", "|")  # a slash is Tune's sign for nesting


def _labels(dimension: Dimension) -> list[Any]:
    """Tune would take the parts of a list or a mapping for parameters of their own, so it gets those as JSON."""
    return [json.dumps(value) if isinstance(value, list | dict) else value for value in dimension.choices]
