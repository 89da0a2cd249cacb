"""`sweep --dry-run`: each trial's stages, with those that trials have in common counted once."""

import math
from dataclasses import replace
from typing import Any

from sst_ray.config.sweep import SweepSettings
from sst_ray.planning.estimates import StageEstimate
from sst_ray.recipes.dry_run import estimated_stages, priced
from sst_ray.reporting.words import duration, parameters
from sst_ray.runtime.base import RAY_START_SECONDS, TRAINER_START_SECONDS
from sst_ray.runtime.environment import configure_ray


def estimate_sweep(sweep: SweepSettings) -> dict[str, Any]:
    configure_ray(sweep.address)
    from sst_ray.sweeps.search import known_points

    stages: dict[str, StageEstimate] = {}
    alone, known = 0.0, dict[str, Any]()
    for point in known_points(sweep):
        settings = sweep.settings_at(point).but(inline=(sweep.workers or 1) == 1, address=sweep.address)
        (_, *of_trial), (method, *_) = estimated_stages(settings, known)
        for stage in of_trial:
            alone += stage.seconds
            stages.setdefault(stage.identity, replace(stage, name=f"{parameters(point.params)}: {stage.name}"))
    start = StageEstimate("start", seconds=RAY_START_SECONDS + TRAINER_START_SECONDS)
    shared = sum(stage.seconds for stage in stages.values())
    notes = [
        method,
        f"{sweep.trial_count:,} trials take {duration(alone)} apart, and {duration(shared)} by sharing stages.",
        "This is for one trial at a time, with none stopped early.",
    ]
    share = ((sweep.budget or math.inf) - start.seconds) / shared
    return priced([start, *(stage.within(share * stage.seconds) for stage in stages.values())], sweep, notes)
