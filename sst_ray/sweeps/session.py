"""One command's work on a sweep folder."""

import math
import time
from typing import Any

from sst_ray import storage
from sst_ray.config.resolve import yaml_bytes
from sst_ray.config.run import RunSettings
from sst_ray.config.sweep import SweepSettings
from sst_ray.errors import InputError, RunError
from sst_ray.recipes.command import metric_of, sole_use
from sst_ray.reporting.cost import CostTracker
from sst_ray.reporting.page import write_report
from sst_ray.reporting.progress import Display
from sst_ray.reporting.summary import Summary
from sst_ray.runtime.cluster import connect, node_kinds, node_resources
from sst_ray.runtime.layout import plan_layout
from sst_ray.runtime.shared_paths import refuse_unshared
from sst_ray.sweeps.checks import check_trials
from sst_ray.sweeps.plan import CLOSING_SECONDS, LEAST_BUDGET, SweepPlan, trial_resources
from sst_ray.sweeps.results import TrialTable


def carry_out_sweep(sweep: SweepSettings, extremes: list[RunSettings], started: float) -> dict[str, Any]:
    out, say = sweep.out, Display().say
    if (sweep.budget or LEAST_BUDGET) < LEAST_BUDGET:
        raise InputError(f"The budget is too small for a sweep. The least that will do is --time {LEAST_BUDGET}s.")
    with storage.writing(out):
        data, files = check_trials(extremes, f"{out}/index")
    meter = CostTracker(sweep.price, sweep.node_prices)
    with sole_use(out), connect(sweep.address, f"{out}/ray.log") as local:
        from sst_ray.runtime.autoscaling import MOST_GPUS, wait_for_devices
        from sst_ray.sweeps.tuning import run_trials

        workers, at_once = sweep.workers or 1, min(sweep.trial_count, sweep.parallel or sweep.trial_count)
        ends = started + (sweep.budget or math.inf) - CLOSING_SECONDS
        if not local:
            wait_for_devices(workers, max(workers, min(MOST_GPUS, workers * at_once)), say, budget=ends - time.time())
        plan_layout(node_resources(), workers, local, sweep.backend)  # refuses more workers than there is room for
        refuse_unshared(files, out)
        resources = trial_resources(node_resources(), workers, at_once)
        meter.attach(resources.devices, node_kinds)
        metric = metric_of(extremes[0])
        summary = Summary(out, started, meter, command="sweep", metric=metric, home=".", trials=[], best=None)
        table = TrialTable(summary, resources.at_once, say)
        storage.write_bytes(f"{out}/trials/.sweep", b"")
        storage.write_bytes(f"{out}/config.yaml", yaml_bytes(sweep.model_dump(mode="json", exclude_none=True)))
        say(f"{sweep.trial_count:,} trials, {resources.at_once} at a time")
        status = "failed"
        try:
            run_trials(SweepPlan(sweep, data, resources, local, ends), table, type(extremes[0]))
            status = "done" if table.publish()["best"] else status
        except KeyboardInterrupt:
            status = "interrupted"
            raise
        finally:
            meter.detach()
            table.refresh("interrupted", status=status)
            write_report(out)
    if status == "failed":
        reason = next((trial["error"] for trial in table.trials.values() if trial["error"]), "The budget ran out.")
        raise RunError(f"No trial gave a model. The first ended with: {reason}")
    return table.publish()
