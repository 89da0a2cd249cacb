"""One command's work on a run folder: checks, the lock, the runtime, the recipe and the closing files."""

import contextlib
import math
import posixpath
import time
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

from sst_ray import storage
from sst_ray.config.continual import ContinualSettings
from sst_ray.config.resolve import as_yaml, read_settings
from sst_ray.config.run import RunSettings
from sst_ray.config.train import TrainSettings
from sst_ray.data.rows import some_files
from sst_ray.data.sources.contents import indexing_by
from sst_ray.data.streaming.stream import is_same_source
from sst_ray.errors import InputError, StorageError
from sst_ray.locks import lock_at
from sst_ray.recipes import rounds
from sst_ray.recipes.classify import auto, scratch
from sst_ray.recipes.classify import run as classify
from sst_ray.recipes.continual import inputs as continual_inputs
from sst_ray.recipes.continual import tasks
from sst_ray.recipes.pixels import auto as pixel_auto
from sst_ray.recipes.pixels import run as pixels
from sst_ray.reporting.cost import CostTracker
from sst_ray.reporting.page import write_report
from sst_ray.reporting.progress import Display
from sst_ray.reporting.stream_use import stream_use, unused_stream_lines
from sst_ray.reporting.summary import Summary
from sst_ray.reporting.words import duration
from sst_ray.retries import briefly
from sst_ray.run.context import RunContext, TrialStopped
from sst_ray.run.inputs import Inputs, Sources
from sst_ray.run.migration import mark_format, migrated
from sst_ray.run.plan import plan_phases
from sst_ray.run.run import BaseRun, sets_of
from sst_ray.runtime.base import Runtime
from sst_ray.runtime.file_tasks import run_file_tasks
from sst_ray.runtime.start import Placement, open_runtime
from sst_ray.tasks.registry import TASKS

_ENDINGS = {KeyboardInterrupt: "interrupted", TrialStopped: "stopped"}


class Recipe(NamedTuple):
    read_inputs: Callable[[Any, Sources], Inputs]
    run: Callable[..., BaseRun]
    carry_out: Callable[..., None]
    metric: str = "accuracy"


def recipe_for(settings: RunSettings) -> Recipe:
    if isinstance(settings, ContinualSettings):
        return Recipe(continual_inputs.read_inputs, continual_inputs.Run, tasks.learn_continually)
    assert isinstance(settings, TrainSettings)
    if settings.task != "classify":
        carry_out = pixel_auto.self_train if settings.preset == "auto" else rounds.self_train
        return Recipe(pixels.read_inputs, pixels.Run, carry_out, TASKS[settings.task].scale.key)
    chosen = rounds if settings.preset != "auto" else scratch if settings.init == "scratch" else auto
    return Recipe(classify.read_inputs, classify.Run, chosen.self_train)


def carry_out(settings: RunSettings, started: float, context: RunContext | None = None) -> dict[str, Any]:
    out, context, recipe = settings.out, context or RunContext(settings.out), recipe_for(settings)
    display = Display(context.quiet)
    with contextlib.ExitStack() as held:
        with storage.writing(out):
            settings = migrated(settings, context.home)
            sources = Sources(settings, settings.index or f"{context.home}/index")
            inputs = read_inputs(settings, sources, display)
            held.enter_context(sole_use(out))
            mark_format(context.home)
            for segment in inputs.stream:
                segment.freeze()
        display.say(inputs.headline)
        meter = CostTracker(settings.price, settings.node_prices)
        facts = {"command": settings.command, "metric": recipe.metric, "home": posixpath.relpath(context.home, out)}
        summary = Summary(out, started, meter, **facts, **({"baseline": None} if settings.command == "train" else {}))
        summary.skip(sources.skipped)
        phases = plan_phases(settings, inputs, started)
        if phases[-1].budget and not settings.budget:
            display.say(f"No budget was given, so the plan is for {duration(phases[-1].budget)}. Set one with --time.")

        with contextlib.ExitStack() as resources:

            def start_runtime() -> Runtime:
                left = phases[-1].left() if settings.budget else math.inf
                opening = open_runtime(Placement.of(settings), out, display.say, files_of(inputs), budget=left)
                runtime = resources.enter_context(opening)
                for phase in phases if settings.budget is None else []:  # a default budget is for work alone
                    phase.started += runtime.waited_seconds
                meter.attach(runtime.workers, runtime.nodes)
                resources.callback(meter.detach)
                phases[-1].save()
                storage.write_bytes(f"{out}/config.yaml", as_yaml(settings))
                return runtime

            run = recipe.run(settings, inputs, summary, display, start_runtime, phases[0], context)
            for note in dict.fromkeys([*sources.notes, *_sources_left_out(settings, inputs)]):
                run.note(note)
            try:
                recipe.carry_out(run, phases)
                storage.write_bytes(f"{out}/config.yaml", as_yaml(settings))
                images = sum(len(segment.rows) for segment in inputs.stream)
                summary.content["stream"] = stream_use(images, summary.content["stages"])
                summary.content["notes"] += unused_stream_lines(summary.content)
                summary.write(status="done")
            except BaseException as error:
                # A command that was refused at the door leaves a finished run as it was.
                if "runtime" in vars(run) or not isinstance(error, InputError):
                    with briefly(), contextlib.suppress(StorageError):  # which may be what ended the run
                        summary.write(status=_ENDINGS.get(type(error), "failed"))
                        write_report(out)
                raise
        write_report(out)
        return summary.write()  # again, to count the report's time


def files_of(inputs: Inputs) -> list[str]:
    """A few files of each set of images."""
    return [file for rows in sets_of(inputs) for file in some_files(rows)]


def _sources_left_out(settings: RunSettings, inputs: Inputs) -> list[str]:
    """A user who names only a new source may mean to add it."""
    config = f"{settings.out}/config.yaml"
    earlier = read_settings(config).get("unlabeled", []) if storage.exists(config) else []
    return [
        f"This command leaves out --unlabeled {source}, which the one before had, so its model does not learn from "
        "that. To extend a run, name its sources again before the new one."
        for source in earlier
        if not any(is_same_source(source, segment, settings.out, settings.read) for segment in inputs.stream)
    ]


def read_inputs(settings: RunSettings, sources: Sources, display: Display) -> Inputs:
    def index_on_ray(calls: list[Callable[[], int]]) -> None:
        assert sources.index
        run_file_tasks(calls, settings.address, sources.index, partial(display.show, "index"), display.say)
        display.clear()

    with contextlib.nullcontext() if settings.inline else indexing_by(index_on_ray):
        return recipe_for(settings).read_inputs(settings, sources)


@contextlib.contextmanager
def sole_use(out: str) -> Iterator[None]:
    lock = lock_at(f"{out}/lock")
    while (taken := lock.take()) is None:
        time.sleep(1)
    if not taken:
        raise InputError(f"Another command is working on --out {out}. Let it end, or name another folder.")
    try:
        yield
    finally:
        lock.release()
