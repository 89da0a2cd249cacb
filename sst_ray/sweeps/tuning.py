"""Runs a sweep's trials on Ray Tune, which draws, places and stops them, and reuses their processes."""

import math
import os
import tempfile
import time
import warnings
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

from ray import tune
from ray.tune.experiment import Trial
from ray.tune.trainable import wrap_function

from sst_ray import storage
from sst_ray.config.run import RunSettings
from sst_ray.retries import REQUESTS_AT_ONCE
from sst_ray.runtime.cluster import this_node
from sst_ray.runtime.environment import environment
from sst_ray.sweeps.plan import SweepPlan
from sst_ray.sweeps.results import RESULT, TrialTable
from sst_ray.sweeps.scheduler import MedianByMilestone
from sst_ray.sweeps.search import known_points, param_space, point_of, searcher
from sst_ray.sweeps.trial import TrialContext
from sst_ray.threads import map_ahead

_REFRESH_SECONDS = 10
_UNWINDING_SECONDS = 120  # for a stopped trial to write its summary and end its workers


def run_trials(plan: SweepPlan, table: TrialTable, kind: type[RunSettings]) -> None:
    """Tune works in a scratch folder, as it unpickles what it finds there. That is then copied to `tune/`."""
    sweep, resources = plan.sweep, plan.resources
    for point in known_points(sweep, plan.draws_url):
        table.enter(plan.name_of(point), point, "not run")
    if not plan.has_time():
        return
    search = searcher(sweep, table.scale.sign, plan.draws_url, resources.at_once)
    context = partial(TrialContext, sweep.out, plan.training_ends, True, driver_node=this_node(), resources=resources)
    tune_config = tune.TuneConfig(
        search_alg=search,
        scheduler=MedianByMilestone(table.scale.sign) if sweep.stop_early else None,
        num_samples=sweep.trial_count if sweep.draws else 1,
        reuse_actors=True,
    )
    trainable = tune.with_resources(_trainable(sweep.out, kind, context), resources.each)
    with (
        tempfile.TemporaryDirectory(prefix="sweep-", ignore_cleanup_errors=True) as scratch,
        warnings.catch_warnings(action="ignore", category=RuntimeWarning),  # of the mean of failed trials
        environment(
            TUNE_DISABLE_SIGINT_HANDLER="1",  # or Ctrl-C would end the sweep as if it were done
            TUNE_MAX_PENDING_TRIALS_PG=str(resources.at_once),
            RAY_CHDIR_TO_TRIAL_DIR="0",
        ),
    ):
        folder = Path(scratch)
        callback = _Bookkeeping(plan, table, search)
        run_config = tune.RunConfig(folder.name, str(folder.parent), verbose=0, callbacks=[callback])
        try:
            tune.Tuner(trainable, param_space=param_space(sweep), tune_config=tune_config, run_config=run_config).fit()
        finally:
            _copy_experiment(folder, f"{sweep.out}/tune")


def _trainable(home: str, kind: type[RunSettings], context: Callable[..., TrialContext]) -> Any:
    def trial(config: dict[str, Any]) -> None:
        os.environ["TUNE_FUNCTION_THREAD_TIMEOUT_S"] = str(_UNWINDING_SECONDS)
        context(settings=kind.model_validate(storage.read_json(_settings_url(home, config)))).run()

    class SweepTrial(wrap_function(trial)):  # type: ignore[misc]
        def cleanup(self) -> None:
            # This waits for a stopped trial to unwind. Tune would kill it at once, and leak its locks and workers.
            self.reset_config(self.config)
            super().cleanup()

    return SweepTrial


def _settings_url(home: str, config: dict[str, Any]) -> str:
    """The driver resolves a trial's settings, as relative paths and local weights mean nothing on other nodes."""
    return f"{home}/plans/trial-{storage.digest(config)}.json"


def _copy_experiment(folder: Path, url: str) -> None:
    def copy(file: Path) -> None:
        storage.write_bytes(f"{url}/{file.relative_to(folder)}", file.read_bytes())

    storage.remove(url)
    list(map_ahead(copy, filter(Path.is_file, folder.rglob("*")), REQUESTS_AT_ONCE))


class _Bookkeeping(tune.Callback):
    """Keeps the sweep's summary up to date, and ends the search when the budget has no room for another trial."""

    def __init__(self, plan: SweepPlan, table: TrialTable, search: tune.search.SearchAlgorithm) -> None:
        self._plan, self._table, self._search = plan, table, search
        self._refreshed = -math.inf

    def __getstate__(self) -> dict[str, Any]:
        return {}  # Tune pickles its callbacks, but a sweep resumes from its trials' folders

    def on_trial_start(self, iteration: int, trials: list[Trial], trial: Trial, **info: Any) -> None:
        point = point_of(self._plan.sweep, trial.config)
        name = self._plan.name_of(point)
        settings = self._plan.settings_at(point, self._table.folder(name), self._table.cost(3600))
        storage.write_json(_settings_url(self._plan.sweep.out, trial.config), settings.model_dump(mode="json"))
        if self._table.enter(name, point, "running")["status"] == "failed":  # in an earlier command
            storage.remove(f"{settings.out}/{RESULT}")
            self._table.enter(name, point, "running")

    def on_trial_complete(self, iteration: int, trials: list[Trial], trial: Trial, **info: Any) -> None:
        self._conclude(trial, "stopped")  # any other trial has written its own status by now

    def on_trial_error(self, iteration: int, trials: list[Trial], trial: Trial, **info: Any) -> None:
        self._conclude(trial, "failed", "Its process died; ray.log may say why.")

    def on_step_end(self, iteration: int, trials: list[Trial], **info: Any) -> None:
        if not self._plan.has_time():
            self._search.set_finished()
        if time.time() - self._refreshed > _REFRESH_SECONDS:
            self._refreshed = time.time()
            self._table.refresh("running")

    def _conclude(self, trial: Trial, status: str, error: str | None = None) -> None:
        point = point_of(self._plan.sweep, trial.config)
        self._table.conclude(self._plan.name_of(point), point, status, error)
