"""`train`: from labelled and unlabelled images to a run folder with a model."""

import contextlib
import os
import time
from collections.abc import Iterable, Mapping
from typing import Any

from sst_ray import storage
from sst_ray.config.resolve import as_yaml, resolve
from sst_ray.config.train import TrainSettings
from sst_ray.errors import InputError
from sst_ray.reporting.words import duration


def train(
    *,
    config: str | os.PathLike[str] | None = None,
    set: Iterable[str] | Mapping[str, Any] = (),
    started: float | None = None,
    **flags: Any,
) -> dict[str, Any]:
    """Runs or resumes Streaming Self-Training and returns the summary. Keywords are the flags of `sst-ray train`.

    `started` is the `time.time()` from which the budget counts; by default, now.
    """
    started = started or time.time()
    settings = resolve(flags, os.fspath(config) if config else None, set)
    _check_out(settings)
    return _carry_out(settings, started)


def _check_out(settings: TrainSettings) -> None:
    out = settings.out
    for source in (settings.labeled, settings.val, settings.test, *settings.unlabeled):
        if source and f"{out}/".startswith(f"{source}/"):
            raise InputError(f"--out {out} is inside the source {source}, and would be read as data. Put it elsewhere.")
    try:
        ours = storage.exists(f"{out}/streams") or storage.exists(f"{out}/index")
        present = {"model", "summary.json", "config.yaml", "report.html"}.intersection(storage.names_in(out))
        if present and not ours:
            raise InputError(f"--out {out} is not a run, and its {min(present)} would be replaced. Name a new folder.")
    except OSError as error:
        raise InputError(f"--out {out} cannot be used: {error}. Name a folder that you can write to.") from error


def _carry_out(settings: TrainSettings, started: float) -> dict[str, Any]:
    # Imported late, so that a slip in the settings is reported before torch has loaded.
    from sst_ray.recipes import auto, rounds, scratch
    from sst_ray.recipes.inputs import read_inputs
    from sst_ray.recipes.plan import plan_phases
    from sst_ray.recipes.run import Run
    from sst_ray.reporting.page import write_report
    from sst_ray.reporting.progress import Display
    from sst_ray.reporting.summary import Summary
    from sst_ray.runtime.base import Runtime
    from sst_ray.runtime.start import open_runtime

    out, display = settings.out, Display()
    try:
        inputs = read_inputs(settings)
        for segment in inputs.stream:
            segment.freeze()
    except OSError as error:
        raise InputError(f"--out {out} cannot be written: {error}. Name a folder that you can write to.") from error
    unlabelled = sum(len(segment.rows) for segment in inputs.stream)
    display.say(
        f"{len(inputs.labeled):,} labelled images in {len(inputs.classes):,} classes, {unlabelled:,} unlabelled"
    )
    summary = Summary(out, started, settings.price)
    summary.skip(inputs.skipped)
    phases = plan_phases(settings, inputs, started)
    if phases[-1].budget and not settings.budget:
        display.say(f"No budget was given, so the plan is for {duration(phases[-1].budget)}. Set one with --time.")

    with contextlib.ExitStack() as resources:

        def start_runtime() -> Runtime:
            opening = open_runtime(
                settings.inline, settings.address, settings.workers, out, settings.label_actors_per_gpu
            )
            runtime = resources.enter_context(opening)
            phases[-1].save()
            storage.write_bytes(f"{out}/config.yaml", as_yaml(settings).encode())
            return runtime

        run = Run(settings, inputs, summary, display, start_runtime, phases[0])
        for note in dict.fromkeys(inputs.notes):
            run.note(note)
        try:
            recipe = rounds if settings.preset != "auto" else scratch if settings.init == "scratch" else auto
            recipe.self_train(run, phases)
        except BaseException as error:
            if "runtime" in vars(run):  # a command that was refused at the door leaves a finished run as it was
                summary.write(status="interrupted" if isinstance(error, KeyboardInterrupt) else "failed")
                write_report(out)
            raise
    storage.write_bytes(f"{out}/config.yaml", as_yaml(settings).encode())
    summary.write(status="done")
    write_report(out)
    return summary.write()  # again, to count the report's time
