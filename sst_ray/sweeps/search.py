"""Which point of the space to try next."""

import itertools
from collections.abc import Iterator
from typing import Any

import optuna
from optuna.distributions import BaseDistribution, CategoricalDistribution, FloatDistribution, IntDistribution

from sst_ray import storage
from sst_ray.config.sweep import Dimension, Point, SweepSettings


class Search:
    """Grids and random draws follow from the seed. Optuna's depend on results, so they are stored."""

    def __init__(self, settings: SweepSettings, url: str | None = None) -> None:
        optuna.logging.set_verbosity(optuna.logging.ERROR)
        self._settings, self._url = settings, url if settings.search == "optuna" else None
        seed = settings.seed % (1 << 32)
        sampler = optuna.samplers.TPESampler(seed=seed, n_startup_trials=5, constant_liar=True)
        self._study = optuna.create_study(
            sampler=sampler if settings.search == "optuna" else optuna.samplers.RandomSampler(seed),
            direction="maximize",
        )
        self._asked: list[dict[str, Any]] = []
        self._scores: dict[int, list[float | None]] = {}

    def points(self) -> Iterator[tuple[int, Point]]:
        """Each with the number of its draw, which all its seeds share."""
        settings, space = self._settings, self._settings.space
        lists = {key: range(len(d.choices)) for key, d in space.items() if not d.ends and settings.search == "grid"}
        grid = itertools.cycle(dict(zip(lists, places, strict=True)) for places in itertools.product(*lists.values()))
        stored = (storage.read_json(self._url) if self._url else None) or []
        for number in range(settings.trial_count // len(settings.all_seeds)):
            self._study.enqueue_trial(stored[number] if number < len(stored) else next(grid))
            drawn = self._study.ask({key: _distribution(dimension) for key, dimension in space.items()}).params
            self._asked.append(drawn)
            if self._url and number >= len(stored):
                storage.write_json(self._url, self._asked)
            params = {key: drawn[key] if d.ends else d.choices[drawn[key]] for key, d in space.items()}
            yield from ((number, Point(params, seed)) for seed in settings.all_seeds)

    def tell(self, number: int, score: float | None) -> None:
        """More is better. A trial that failed has no score."""
        scores = self._scores.setdefault(number, [])
        scores.append(score)
        if len(scores) == len(self._settings.all_seeds):
            if known := [score for score in scores if score is not None]:
                self._study.tell(number, sum(known) / len(known))
            else:
                self._study.tell(number, state=optuna.trial.TrialState.FAIL)


def _distribution(dimension: Dimension) -> BaseDistribution:
    if not dimension.ends:
        return CategoricalDistribution(range(len(dimension.choices)))
    (low, high), log = dimension.ends, dimension.log_range is not None
    if isinstance(low, int) and isinstance(high, int):
        return IntDistribution(low, high, log)
    return FloatDistribution(low, high, log)
