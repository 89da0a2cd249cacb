"""Runs trials on Ray Tune, which places them, reuses their processes and outlives their crashes."""

import os
import pickle
import uuid
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Protocol
from unittest import mock

from ray import tune
from ray.tune.search import ConcurrencyLimiter, Searcher

from sst_ray import storage
from sst_ray.runtime.cluster import node_resources, storage_for_ray
from sst_ray.runtime.layout import cores_of, gpus_of, most_threads

_MOST_THREADS = 4  # that a trial gets while others wait for cores; more of them are less efficient


class Queue(Protocol):
    def next(self, ticket: str) -> Callable[[], None] | None:
        """The work of the next trial, if there is one."""

    def ended(self, ticket: str) -> None: ...

    def tick(self) -> None: ...


@dataclass
class Slots:
    count: int
    threads: int
    resources: dict[str, float]
    devices: int  # of the whole cluster


def plan_slots(workers: int, trials: int) -> Slots:
    """A trial with one worker runs in its Tune actor. One with more starts a TorchTrainer from there."""
    nodes = node_resources()
    gpus, cores = gpus_of(nodes), cores_of(nodes)
    if workers > 1:
        return Slots(min(trials, max(1, gpus // workers)), 1, {"CPU": 0.01}, gpus or workers)
    if gpus:
        threads = max(1, min(int(node["CPU"] // node["GPU"]) for node in nodes if node.get("GPU")))
        return Slots(min(trials, gpus), threads, {"CPU": threads, "GPU": 1}, gpus)
    least = 1 if max(cores) <= _MOST_THREADS else _MOST_THREADS
    threads = max(least, most_threads(cores, trials))
    count = min(trials, sum(node // threads for node in cores))
    return Slots(count, threads, {"CPU": threads}, count)


def run_trials(queue: Queue, slots: Slots, scratch: str) -> None:
    """Tune never has to kill a trial, which can leak its workers: a poor one stops itself."""
    name = uuid.uuid4().hex
    environment = {
        "TUNE_DISABLE_SIGINT_HANDLER": "1",  # or Ctrl-C would end the sweep as if it were done
        "TUNE_DISABLE_AUTO_CALLBACK_LOGGERS": "1",
        "TUNE_MAX_PENDING_TRIALS_PG": str(slots.count),
        "RAY_CHDIR_TO_TRIAL_DIR": "0",
    }
    search = ConcurrencyLimiter(_FromQueue(queue), slots.count)
    with mock.patch.dict(os.environ, environment):
        tune.Tuner(
            tune.with_resources(_trial, slots.resources),
            tune_config=tune.TuneConfig(
                search_alg=search, num_samples=-1, reuse_actors=True, trial_dirname_creator=lambda trial: trial.trial_id
            ),
            run_config=tune.RunConfig(name, *storage_for_ray(scratch), verbose=0, callbacks=[_Ticks(queue)]),
        ).fit()
    storage.remove(f"{scratch}/{name}")


def _trial(config: dict[str, Any]) -> dict[str, int]:
    pickle.loads(bytes.fromhex(config["work"]))()
    return {"ended": 1}


class _Unsaved:
    """The run folder is what a sweep resumes from, so Tune's own snapshots hold nothing."""

    def __getstate__(self) -> dict[str, Any]:
        return {}


class _FromQueue(_Unsaved, Searcher):
    def __init__(self, queue: Queue) -> None:
        super().__init__("ended", "max")
        self._queue = queue

    def suggest(self, trial_id: str) -> Any:
        work = self._queue.next(trial_id)
        return {"work": pickle.dumps(work).hex()} if work else Searcher.FINISHED

    def on_trial_complete(self, trial_id: str, result: Any = None, error: bool = False) -> None:
        self._queue.ended(trial_id)

    def save(self, checkpoint_path: str) -> None:
        pass


class _Ticks(_Unsaved, tune.Callback):
    def __init__(self, queue: Queue) -> None:
        self._queue = queue

    def on_step_end(self, iteration: int, trials: Any, **info: Any) -> None:
        self._queue.tick()
