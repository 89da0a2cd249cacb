"""One trial: an ordinary run that keeps its stages in the sweep's folder, and reports to Tune."""

import contextlib
import math
import sys
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

import torch
from ray import tune

from sst_ray import devices, storage
from sst_ray.config.run import RunSettings
from sst_ray.engine.stage import Stage
from sst_ray.errors import InputError, RunError
from sst_ray.locks import lock_at
from sst_ray.recipes.command import run_command
from sst_ray.run.context import RunContext, TrialStopped
from sst_ray.runtime.cluster import call_on
from sst_ray.sweeps.plan import LAST_STAGES_SECONDS, TrialResources
from sst_ray.sweeps.results import FINISHED, RESULT, figures

_POLL_SECONDS = 0.3


@dataclass(kw_only=True)
class TrialContext(RunContext):
    settings: RunSettings
    driver_node: str
    resources: TrialResources
    _milestones: list[dict[str, Any]] = field(default_factory=list)
    _stopped_by_tune: bool = False

    @property
    def name(self) -> str:
        return self.settings.out.rpartition("/")[2]

    def run(self) -> None:
        """A finished trial only reports again, so that a resumed sweep's searcher and scheduler know of it."""
        with self._locked(self.name):  # a search may draw a point twice
            result = storage.read_json(f"{self.settings.out}/{RESULT}") or {}
            if reused := result.get("status") in FINISHED:
                for milestone in result.get("milestones", []):
                    tune.report(milestone | {"reused": True})
            else:
                result = self._train()
                storage.write_json(f"{self.settings.out}/{RESULT}", result)
        if self._stopped_by_tune:
            sys.exit(0)  # as `tune.report` was about to
        reached = [milestone["progress"] for milestone in result.get("milestones", [])]
        last = self._metrics() | {"progress": 1.0 if result["status"] == "done" else max(reached, default=0.0)}
        tune.report(last | {"reused": reused} | ({} if result["status"] in FINISHED else {"check": math.nan}))
        if result["status"] == "failed":
            raise RunError(result["error"])

    def milestone(self, progress: float, value: float, error: float) -> None:
        if progress < 1:
            self._milestones.append(
                self._metrics() | {"progress": round(progress, 3), "check": value, "check_error": error}
            )
            try:
                tune.report(self._milestones[-1] | {"reused": False})
            except SystemExit:
                self._stopped_by_tune = True
                raise TrialStopped(f"it was behind the others {progress:.0%} of the way through") from None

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
                    storage.write_json(f"{stage.folder}/{RESULT}", self.name)
                break
            time.sleep(_POLL_SECONDS)
        return time.time() - start

    def agreed(self, about: Any, measure: Callable[[], float]) -> float:
        name = storage.digest(about)
        url = f"{self.home}/rates/{name}.json"
        with self._locked(name):
            if not storage.exists(url):
                storage.write_json(url, measure())
            return float(storage.read_json(url))

    def _train(self) -> dict[str, Any]:
        torch.set_num_threads(self.resources.threads)
        status, reason = "done", None
        try:
            if "GPU" in self.resources.each:
                devices.use_assigned_gpu(self.settings.backend)
            run_command(self.settings, time.time(), self)
        except TrialStopped as stop:
            status, reason = "stopped", f"Stopped, as {stop}."
        except Exception as error:
            known = isinstance(error, InputError | RunError)
            status, reason = "failed", str(error if known else RunError(f"{type(error).__name__}: {error}"))
        return {"status": status, "error": reason, "milestones": self._milestones}

    def _metrics(self) -> dict[str, Any]:
        run, price = figures(storage.read_json(f"{self.settings.out}/summary.json") or {}), self.settings.price
        return {key: value for key, value in run["metrics"].items() if isinstance(value, float)} | {
            "trial": self.name,
            "check": math.nan if run["check"] is None else run["check"],
            "seconds": run["seconds"],
            "cost_usd": price and round(price * run["seconds"] / 3600, 6),
        }

    @contextlib.contextmanager
    def _locked(self, name: str) -> Iterator[None]:
        lock = lock_at(f"{self.home}/locks/{name}")
        while not lock.take():
            time.sleep(_POLL_SECONDS)
        try:
            yield
        finally:
            lock.release()
