"""What each trial of a sweep gets: its settings, and its share of the cluster and of the budget."""

import math
import time
from dataclasses import dataclass

from sst_ray import storage
from sst_ray.config.run import RunSettings
from sst_ray.config.sweep import Point, SweepSettings
from sst_ray.keys import keyed
from sst_ray.models.spec import shared_init
from sst_ray.run.migration import migrated
from sst_ray.runtime.layout import Nodes, cores_of, gpus_of, most_threads

CLOSING_SECONDS = 10
LAST_STAGES_SECONDS = 15  # for scoring what was trained
_START_SECONDS, _LEAST_TRIAL_SECONDS = 35, 45
LEAST_BUDGET = _START_SECONDS + _LEAST_TRIAL_SECONDS + CLOSING_SECONDS
_MOST_THREADS = 4  # that a trial gets while others wait for cores; more of them are less efficient
_NOT_IN_A_NAME = {"out", "address", "price", "node_prices", "time", "max_cost", "backend", "workers", "estimate"}


@dataclass
class TrialResources:
    at_once: int
    threads: int
    each: dict[str, float]  # of a trial's Tune actor
    devices: int  # of the whole cluster


def trial_resources(nodes: Nodes, workers: int, trials: int) -> TrialResources:
    """A trial with one worker runs in its Tune actor. One with more starts a TorchTrainer from there."""
    gpus, cores = gpus_of(nodes), cores_of(nodes)
    if workers > 1:
        return TrialResources(min(trials, max(1, gpus // workers)), 1, {"CPU": 0.01}, gpus or workers)
    if gpus:
        threads = max(1, min(int(node["CPU"] // node["GPU"]) for node in nodes if node.get("GPU")))
        return TrialResources(min(trials, gpus), threads, {"CPU": threads, "GPU": 1}, gpus)
    least = 1 if max(cores) <= _MOST_THREADS else _MOST_THREADS
    threads = max(least, most_threads(cores, trials))
    count = min(trials, sum(node // threads for node in cores))
    return TrialResources(count, threads, {"CPU": threads}, count)


class SweepPlan:
    """`data` changes when the images do. `local` is whether the cluster is this machine."""

    def __init__(self, sweep: SweepSettings, data: str, resources: TrialResources, local: bool, ends: float) -> None:
        self.sweep, self.resources, self._data, self._local = sweep, resources, data, local
        self.training_ends = ends - LAST_STAGES_SECONDS
        identity = storage.digest([sweep.model_dump(mode="json", include={"settings", "command"}), data])
        searched = sweep.model_dump(mode="json", include={"space", "seed"})
        self.draws_url = f"{sweep.out}/plans/{storage.digest([identity, searched])}.json"
        self._trial_seconds = self._share_of_budget(f"{sweep.out}/plans/{identity}.json")

    def has_time(self) -> bool:
        """Whether another trial is worth starting."""
        return self.training_ends - time.time() >= _LEAST_TRIAL_SECONDS / 2

    def name_of(self, point: Point) -> str:
        """The same in every command that would run the same trial."""
        settings = self._budgeted(point)
        content = keyed(settings, mode="json", exclude=_NOT_IN_A_NAME)
        return storage.digest([content, settings.time, point.params, self._data])[:8]

    def settings_at(self, point: Point, out: str, price: float | None) -> RunSettings:
        settings = self._budgeted(point)
        init = settings.init if self._local else shared_init(settings.init, self.sweep.out)
        return settings.but(out=out, price=price or None, inline=(settings.workers or 1) == 1, init=init)

    def _budgeted(self, point: Point) -> RunSettings:
        settings = migrated(self.sweep.settings_at(point), self.sweep.out)
        return settings.but(time=min(filter(None, [settings.time, self._trial_seconds]), default=None))

    def _share_of_budget(self, url: str) -> float | None:
        """It is stored, as it is part of what a trial is."""
        plan, budget = storage.read_json(url), self.sweep.budget
        if plan is None or budget not in (None, plan["budget"]):
            waves = math.ceil(self.sweep.trial_count / self.resources.at_once)
            share = budget and (budget - _START_SECONDS - CLOSING_SECONDS - LAST_STAGES_SECONDS) / waves
            plan = {"budget": budget, "trial_seconds": share and max(_LEAST_TRIAL_SECONDS, round(share - 3))}
            storage.write_json(url, plan)
        return plan["trial_seconds"]  # type: ignore[no-any-return]
