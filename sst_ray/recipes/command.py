"""One command's work on a run folder: checks, the lock, the runtime, the recipe and the closing files."""

import contextlib
import math
import posixpath
import time
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

from sst_ray import storage
from sst_ray.algorithms.continual import continual_learning
from sst_ray.algorithms.self_training import streaming_self_training
from sst_ray.config.continual import ContinualSettings
from sst_ray.config.resolve import as_yaml, read_settings
from sst_ray.config.run import RunSettings
from sst_ray.config.train import TrainSettings
from sst_ray.data.sources.contents import indexing_by
from sst_ray.data.streaming.stream import is_same_source
from sst_ray.errors import InputError, StorageError
from sst_ray.locks import lock_at
from sst_ray.planning.planner import recipe_name
from sst_ray.recipes.classify import task as classify
from sst_ray.recipes.classify.distill import DistillRecipe
from sst_ray.recipes.classify.pretrained import PretrainedRecipe
from sst_ray.recipes.classify.scratch import ScratchRecipe
from sst_ray.recipes.classify.task import Classification
from sst_ray.recipes.continual import inputs as continual_inputs
from sst_ray.recipes.continual.recipe import ContinualRecipe
from sst_ray.recipes.fixed import FixedRecipe, FixMatchRecipe
from sst_ray.recipes.pixels import task as pixels
from sst_ray.recipes.pixels.auto import DenseRecipe
from sst_ray.recipes.pixels.task import DensePrediction
from sst_ray.reporting.cost import CostTracker
from sst_ray.reporting.page import write_report
from sst_ray.reporting.progress import Display
from sst_ray.reporting.stream_use import stream_use, unused_stream_lines
from sst_ray.reporting.summary import Summary
from sst_ray.reporting.words import duration
from sst_ray.retries import briefly
from sst_ray.run.clock import Clock
from sst_ray.run.context import RunContext, TrialStopped
from sst_ray.run.inputs import Inputs, Sources
from sst_ray.run.migration import mark_format, migrated
from sst_ray.run.models import ModelStore
from sst_ray.run.monitor import Monitor
from sst_ray.run.plan import StoredPlan
from sst_ray.run.run import Run
from sst_ray.run.stages import StageRunner
from sst_ray.runtime.base import Runtime
from sst_ray.runtime.file_tasks import run_file_tasks
from sst_ray.runtime.shared_paths import refuse_unshared
from sst_ray.runtime.start import Placement, open_runtime
from sst_ray.tasks.registry import TASKS

_ENDINGS = {KeyboardInterrupt: "interrupted", TrialStopped: "stopped"}


_RECIPES = {
    "distill": DistillRecipe,
    "fixed": FixedRecipe,
    "pretrained": PretrainedRecipe,
    "scratch": ScratchRecipe,
    "dense": DenseRecipe,
}


def run_algorithm(run: Run[Any, Any]) -> None:
    if isinstance(run.settings, ContinualSettings):
        learner = ContinualRecipe(run)
        return learner.conclude(continual_learning(learner))
    task = (DensePrediction if run.settings.is_dense else Classification)(run)
    kind: Any = FixMatchRecipe if run.settings.preset == "fixmatch" else _RECIPES[recipe_name(run.settings)]
    recipe = kind(task)
    recipe.conclude(streaming_self_training(recipe))


def list_inputs(settings: RunSettings, sources: Sources) -> Inputs:
    if isinstance(settings, ContinualSettings):
        return continual_inputs.read_inputs(settings, sources)
    assert isinstance(settings, TrainSettings)
    return (pixels if settings.is_dense else classify).read_inputs(settings, sources)


def metric_of(settings: RunSettings) -> str:
    return TASKS[settings.task if isinstance(settings, TrainSettings) else "classify"].scale.key


def run_command(settings: RunSettings, started: float, context: RunContext | None = None) -> dict[str, Any]:
    out, context = settings.out, context or RunContext(settings.out)
    display = Display(context.quiet)
    with contextlib.ExitStack() as held:
        with storage.writing(out):
            settings = migrated(settings, context.home)
            sources = Sources(settings, context.index(settings))
            inputs = read_inputs(settings, sources, display)
            held.enter_context(sole_use(out))
            mark_format(context.home)
            for segment in inputs.stream:
                segment.freeze()
        display.say(inputs.headline)
        meter = CostTracker(settings.price, settings.node_prices)
        facts = {
            "command": settings.command,
            "metric": metric_of(settings),
            "home": posixpath.relpath(context.home, out),
        }
        summary = Summary(
            out, started, meter, **facts, **({"baseline": None} if settings.command != "continual" else {})
        )
        summary.skip(sources.skipped)
        plan, monitor = StoredPlan(settings, inputs), Monitor(summary, display)
        clock = Clock(started, context.ends)
        if (budget := plan.phases[-1].budget) and not settings.budget:
            display.say(f"No budget was given, so the plan is for {duration(budget)}. Set one with --time.")

        with contextlib.ExitStack() as resources:

            def start_runtime() -> Runtime:
                left = (settings.budget or math.inf) - (time.time() - started)
                opening = open_runtime(Placement.of(settings), out, display.say, inputs.some_files, budget=left)
                runtime = resources.enter_context(opening)
                if settings.index and not settings.inline:
                    refuse_unshared([], settings.index, "--index")
                if settings.budget is None:  # a default budget is for work alone
                    clock.started += runtime.waited_seconds
                meter.attach(runtime.workers, runtime.nodes)
                resources.callback(meter.detach)
                storage.write_bytes(f"{out}/config.yaml", as_yaml(settings))
                return runtime

            stages = StageRunner(settings, inputs, context, clock, monitor, start_runtime)
            for note in dict.fromkeys([*sources.notes, *_sources_left_out(settings, inputs)]):
                monitor.note(note)
            try:
                models = ModelStore(settings, context)
                run_algorithm(Run(settings, inputs, context, plan, clock, models, stages, monitor, summary))
                storage.write_bytes(f"{out}/config.yaml", as_yaml(settings))
                images = sum(len(segment.rows) for segment in inputs.stream)
                summary.content["stream"] = stream_use(images, summary.content["stages"])
                summary.content["notes"] += unused_stream_lines(summary.content)
                summary.write(status="done")
            except BaseException as error:
                # A command that was refused at the door leaves a finished run as it was.
                if stages.has_started_runtime or not isinstance(error, InputError):
                    with briefly(), contextlib.suppress(StorageError):  # which may be what ended the run
                        summary.write(status=_ENDINGS.get(type(error), "failed"))
                        write_report(out)
                raise
        write_report(out)
        return summary.write()  # again, to count the report's time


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
        return list_inputs(settings, sources)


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
