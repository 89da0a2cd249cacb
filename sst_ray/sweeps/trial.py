"""One trial: an ordinary run, whose stages are in its sweep's folder."""

import contextlib
import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

from sst_ray import devices, storage
from sst_ray.config.run import RunSettings
from sst_ray.engine.stage import Stage
from sst_ray.errors import InputError, RunError
from sst_ray.locks import lock_at
from sst_ray.recipes.session import carry_out
from sst_ray.run.context import RunContext, TrialStopped
from sst_ray.runtime.cluster import call_on

RESULT = "trial.json"
LAST_STAGES_SECONDS = 15  # after `ends`, for scoring what was trained
_LEAST_RIVALS = 2
_LEAST_PROGRESS = 0.2


@dataclass(kw_only=True)
class TrialContext(RunContext):
    name: str
    race: str | None  # the folder in which comparable trials leave their scores, if poor ones are to stop
    sign: int
    driver_node: str

    def on_driver_node(self, work: Callable[[], None]) -> None:
        call_on(self.driver_node, work)

    def claim(self, stage: Stage, claims: contextlib.ExitStack) -> float:
        start, lock = time.time(), lock_at(f"{self.home}/locks/{stage.key}")
        while not stage.record():
            if time.time() > self.ends + LAST_STAGES_SECONDS:
                raise TrialStopped("the sweep's budget ran out")
            if lock.take():
                claims.callback(lock.release)
                if not stage.record():
                    storage.write_json(f"{stage.folder}/trial.json", self.name)
                break
            time.sleep(0.3)
        return time.time() - start

    def agreed(self, about: Any, measure: Callable[[], float]) -> float:
        name = storage.digest(about)
        url, lock = f"{self.home}/rates/{name}.json", lock_at(f"{self.home}/locks/{name}")
        while not lock.take():
            time.sleep(0.3)
        try:
            if not storage.exists(url):
                storage.write_json(url, measure())
            return float(storage.read_json(url))
        finally:
            lock.release()

    def milestone(self, progress: float, value: float, error: float) -> None:
        """A trial stops if it is a standard error behind the median of those that came to the very same point."""
        if self.race is None or not _LEAST_PROGRESS <= progress < 1:
            return
        folder = f"{self.race}/{progress:.3f}"
        names = storage.names_in(folder)
        if self.name in names:  # it passed this point before the sweep was resumed
            return
        others = [storage.read_json(f"{folder}/{name}") for name in names if not name.startswith(".")]
        storage.write_json(f"{folder}/{self.name}", value)
        if len(others) >= _LEAST_RIVALS and self.sign * (statistics.median(others) - value) > error:
            raise TrialStopped(f"it was behind the others {progress:.0%} of the way through")


def run_trial(settings: RunSettings, rivals: TrialContext, threads: int, gpus: bool) -> None:
    """Writes how it ended to its folder. A failure is a result too."""
    torch.set_num_threads(threads)
    status, reason = "done", None
    try:
        if gpus and settings.inline:
            devices.use_assigned_gpu(settings.backend)
        carry_out(settings, time.time(), rivals)
    except TrialStopped as ending:
        status, reason = "stopped", f"Stopped, as {ending}."
    except Exception as error:
        known = isinstance(error, InputError | RunError)
        status, reason = "failed", str(error) if known else f"{type(error).__name__}: {error}"
    stages = {
        stage["key"]: stage for stage in (storage.read_json(f"{settings.out}/summary.json") or {}).get("stages", [])
    }
    borrowed = [
        s["seconds"]
        for key, s in stages.items()
        if storage.read_json(f"{rivals.home}/stages/{key}/trial.json") != rivals.name
    ]
    storage.write_json(
        f"{settings.out}/{RESULT}", {"status": status, "error": reason, "borrowed_seconds": sum(borrowed)}
    )
