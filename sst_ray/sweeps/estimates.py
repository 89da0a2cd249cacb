"""`sweep --dry-run`: each trial's stages, with those that trials have in common counted once."""

from dataclasses import replace
from typing import Any

from sst_ray.config.sweep import SweepSettings
from sst_ray.recipes.estimates import Line, lines_of, priced, within
from sst_ray.recipes.gauge import Gauge
from sst_ray.reporting.words import duration, parameters
from sst_ray.runtime.base import RAY_START_SECONDS, TRAINER_START_SECONDS
from sst_ray.runtime.environment import configure_ray


def estimate_sweep(sweep: SweepSettings) -> dict[str, Any]:
    configure_ray(sweep.address)
    from sst_ray.sweeps.search import known_points

    lines: dict[str, Line] = {}
    alone, measured = 0.0, dict[str, Any]()
    for point in known_points(sweep):
        settings = sweep.settings_at(point).but(inline=(sweep.workers or 1) == 1, address=sweep.address)
        gauge = Gauge(settings, measured)
        for line in lines_of(gauge):
            if line.identity:
                alone += line.seconds
                lines.setdefault(line.identity, replace(line, name=f"{parameters(point.params)}: {line.name}"))
    start = Line("start", seconds=RAY_START_SECONDS + TRAINER_START_SECONDS)
    shared = sum(line.seconds for line in lines.values())
    notes = [
        gauge.method,
        f"{sweep.trial_count:,} trials take {duration(alone)} apart, and {duration(shared)} by sharing stages.",
        "This is for one trial at a time, with none stopped early.",
    ]
    return priced(within([start, *lines.values()], sweep.budget), sweep, notes)
