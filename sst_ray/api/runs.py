"""`train` and `continual`: from images to a run folder with a model."""

import os
import time
from typing import Any

from sst_ray.config.resolve import SETTINGS_OF, Assignments, gather
from sst_ray.config.run import refuse_dropped
from sst_ray.run.folder import claimed

Path = str | os.PathLike[str]


def train(
    *,
    config: Path | None = None,
    set: Assignments = (),
    dry_run: bool = False,
    started: float | None = None,
    **flags: Any,
) -> dict[str, Any]:
    """Runs or resumes Streaming Self-Training and returns the summary. Keywords are the flags of `sst-ray train`.

    `started` is the `time.time()` from which the budget counts; by default, now.
    """
    return _run("train", gather(flags, config, set), dry_run, started or time.time())


def continual(
    *,
    config: Path | None = None,
    set: Assignments = (),
    dry_run: bool = False,
    started: float | None = None,
    **flags: Any,
) -> dict[str, Any]:
    """Runs, resumes or extends continual self-supervised learning. Keywords are the flags of `sst-ray continual`."""
    return _run("continual", gather(flags, config, set), dry_run, started or time.time())


def _run(command: str, given: dict[str, Any], dry_run: bool, started: float) -> dict[str, Any]:
    # The recipes are imported late, so that a slip in the settings is reported before torch has loaded.
    settings = SETTINGS_OF[command](given)
    refuse_dropped([settings])
    if dry_run:
        from sst_ray.recipes.dry_run import dry_run as estimate

        return estimate(settings)
    with claimed(settings.out, command, settings.sources):
        from sst_ray.recipes.command import run_command

        return run_command(settings, started)
