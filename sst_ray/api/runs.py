"""`train`, `distill` and `continual`: from images to a run folder with a model."""

import os
import time
from typing import Any

from sst_ray import storage
from sst_ray.config.distill import INHERITED
from sst_ray.config.resolve import SETTINGS_OF, Assignments, gather, merge, read_settings
from sst_ray.config.run import refuse_dropped
from sst_ray.errors import InputError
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


def distill(
    run: Path,
    *,
    config: Path | None = None,
    set: Assignments = (),
    dry_run: bool = False,
    started: float | None = None,
    **flags: Any,
) -> dict[str, Any]:
    """Teaches a small network from a finished run. Keywords are the flags of `sst-ray distill`."""
    return _run("distill", _with_teacher(run, gather(flags, config, set)), dry_run, started or time.time())


def _with_teacher(run: Path, given: dict[str, Any]) -> dict[str, Any]:
    """The settings, with the run's own images where no others are given."""
    from sst_ray.reporting.stored_run import StoredRun

    stored = StoredRun.at(url := storage.absolute(run))
    summary, theirs = stored.summary, read_settings(f"{url}/config.yaml")
    if summary["command"] not in ("train", "distill") or theirs.get("task") != "classify":
        raise InputError(f"{url} is not a run of `train` for classes, and only those can be distilled.")
    if not summary["final"]:
        raise InputError(f"{url} has no model yet. Repeat its command to finish it.")
    labels = summary.get("pseudo_labels", "")
    reuses = (
        "unlabeled" not in given and summary["final"]["key"] in labels and storage.exists(f"{stored.home}/{labels}")
    )
    inherited = {key: theirs[key] for key in INHERITED if key in theirs}
    return merge(
        inherited | {"teacher_labels": f"{stored.home}/{labels}" if reuses else None}, given | {"teacher": url}
    )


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
