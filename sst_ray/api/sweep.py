"""`sweep`: the same job under many settings."""

import os
import time
from typing import Any

from sst_ray.api.runs import Path
from sst_ray.config.resolve import Assignments, gather
from sst_ray.config.run import refuse_dropped
from sst_ray.config.sweep import sweep_settings
from sst_ray.run.folder import claimed


def sweep(
    sweep: Path,
    *,
    config: Path | None = None,
    set: Assignments = (),
    dry_run: bool = False,
    started: float | None = None,
    **flags: Any,
) -> dict[str, Any]:
    """Runs or resumes the sweep that a YAML file describes. Keywords are the flags of `sst-ray sweep`."""
    started = started or time.time()
    settings = sweep_settings(os.fspath(sweep), gather(flags, config, set))
    extremes = [settings.settings_at(point) for point in settings.extremes()]
    refuse_dropped(extremes)
    if dry_run:
        from sst_ray.sweeps.estimates import estimate_sweep

        return estimate_sweep(settings)
    with claimed(settings.out, "sweep", {source for trial in extremes for source in trial.sources}):
        from sst_ray.sweeps.session import carry_out_sweep

        return carry_out_sweep(settings, extremes, started)
