"""Carries out the stages that a recipe lays out, skipping those that are finished."""

import contextlib
import math
import threading
import time
from abc import ABC
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any, TypeVar

import pyarrow as pa

from sst_ray import storage
from sst_ray.config.run import RunSettings
from sst_ray.config.schedule import Schedule
from sst_ray.data.streaming.locations import Locations
from sst_ray.engine.fit import Fit
from sst_ray.engine.predict import Predict
from sst_ray.engine.predictor import Outputs
from sst_ray.engine.stage import Record, Stage
from sst_ray.errors import InputError, StorageError
from sst_ray.models.description import Description
from sst_ray.models.origins import Origin
from sst_ray.models.store import DESCRIPTION, load_description, model_folder, save_model
from sst_ray.reporting.curves import write_curve
from sst_ray.reporting.progress import Display
from sst_ray.reporting.summary import Summary
from sst_ray.reporting.words import duration
from sst_ray.run.context import RunContext
from sst_ray.run.inputs import Inputs
from sst_ray.run.plan import Phase
from sst_ray.runtime.base import PredictRequest, Runtime
from sst_ray.runtime.inline import work_in_process

S = TypeVar("S", bound=Stage)
_FEW_PIECES = 4  # for each worker: they are done before a pool of actors would have started
CLOSING_SECONDS = 8  # for storing the model, writing the report and stopping Ray


@dataclass
class BaseRun(ABC):
    settings: RunSettings
    inputs: Inputs
    summary: Summary
    display: Display
    start_runtime: Callable[[], Runtime]
    phase: Phase
    context: RunContext

    @cached_property
    def runtime(self) -> Runtime:
        """Started by the first stage that needs it."""
        return self.start_runtime()

    @property
    def store(self) -> str:
        return f"{self.context.home}/stages"

    @cached_property
    def locations(self) -> Locations:
        return Locations(sets_of(self.inputs))

    def note(self, line: str) -> None:
        self.summary.content["notes"].append(line)
        self.display.say(line)

    def new_model(self, origin: Origin, description: Description, seed: int) -> str:
        """Stores an untrained model, so that workers need no way to the model hub. Returns its key."""
        settings = self.settings
        description = description.model_copy(update={"decoding": settings.read.decoding(), "framing": settings.framing})
        key = storage.digest([origin.identity, description.identity, seed])
        folder = model_folder(self.store, key)
        if not storage.exists(f"{folder}/{DESCRIPTION}"):
            self.context.on_driver_node(lambda: save_model(origin.build(description, seed), folder))
        return key

    def description(self, model: str) -> Description:
        return load_description(model_folder(self.store, model))

    def deliver(self, model: str, temperature: float = 1.0) -> None:
        """Offers the model that the summary's next `final` describes."""
        self.summary.offer(model_folder(self.store, model), temperature=temperature)

    def agreed(self, about: Any, measure: Callable[[], float]) -> float:
        """A measurement that all trials of a sweep share, so that they plan alike."""
        return self.context.agreed([about, self.settings.precision, self.runtime.workers], measure)

    def milestone(self, progress: float, value: float, error: float) -> None:
        """Tells a sweep how this run does on its validation images, a share of the way through its stream."""
        self.context.milestone(progress, value, error)

    def fit(self, name: str, model: str, tables: list[pa.Table], schedule: Schedule, **options: Any) -> Fit:
        settings = self.settings
        return Fit(
            deadline=self.context.ends,
            name=name,
            store=self.store,
            model=model,
            tables=tables,
            schedule=schedule,
            seed=int(storage.digest([settings.seed, name])[:12], 16),
            precision=settings.precision,
            checkpoint_seconds=settings.checkpoint_every,
            compiled=settings.compile,
            memory=settings.feed_memory_mb << 20,
            **options,
        )

    def prediction(self, name: str, model: str, rows: pa.Table, outputs: Outputs, **options: Any) -> Predict:
        precision = self.settings.precision
        return Predict(
            name=name, store=self.store, model=model, rows=rows, outputs=outputs, precision=precision, **options
        )

    def on_workers(self, *stages: Fit | Predict) -> None:
        """Runs stages in order, all in one start of the training workers."""
        with self._unfinished(stages) as todo:
            if todo:
                self._in_order(todo)

    def _in_order(self, todo: Sequence[Fit | Predict]) -> None:
        runtime = self.runtime
        for stage in todo:
            if isinstance(stage, Fit):
                stage.check_workers(runtime.workers)
                stage.tables = list(map(self.locations.current, stage.tables))
            stage.store_inputs()
        with self._watching(todo):
            runtime.train(todo)

    def on_one_worker(self, *stages: Predict) -> None:
        """Runs short predictions where they start soonest."""
        with self._unfinished(stages) as todo:
            if todo:
                for stage in todo:
                    stage.store_inputs()
                runtime = self.runtime
                with self._watching(todo):
                    runtime.call(partial(work_in_process, todo))

    def on_pool(self, *stages: Predict) -> None:
        """Runs predictions of one model side by side, in one start of the pool of model actors."""
        with self._unfinished(stages) as todo:
            if todo:
                self._side_by_side(todo)

    def _side_by_side(self, todo: list[Predict]) -> None:
        queue = []
        for tag, stage in enumerate(todo):
            missing = stage.missing_pieces()
            for place, (number, rows) in enumerate(missing):
                turn = place / len(missing) if stage.may_stop else -1
                queue.append((turn, PredictRequest(tag, rows, stage.outputs, stage.piece_url(number))))
        pieces = [piece for _, piece in sorted(queue, key=lambda entry: entry[0])]
        is_short = len(pieces) <= _FEW_PIECES * self.runtime.workers and not any(stage.may_stop for stage in todo)
        if is_short and self.runtime.has_idle_workers:
            return self._in_order(todo)
        wanted, done = Counter[int](), Counter[int]()
        for piece in pieces:
            wanted[piece.tag] += len(piece.rows)
        runtime, first = self.runtime, todo[0]
        start = time.time() - (first.progress() or {}).get("seconds", 0)

        def ended(tag: int) -> bool:
            late = todo[tag].may_stop and done[tag] > 0 and time.time() > todo[tag].deadline
            return late or done[tag] == wanted[tag]

        with self._watching(todo):
            with contextlib.closing(runtime.predict(first.predictor(runtime.workers), first.frame, pieces)) as results:
                while not all(map(ended, wanted)):
                    tag, table = next(results)
                    done[tag] += len(table)
                    seconds = time.time() - start
                    share = max(done.total() / wanted.total(), min(1, seconds / max(1, first.deadline - start)))
                    first.report(share, done.total(), seconds=seconds)
            seconds = time.time() - start
            for tag, stage in enumerate(todo):
                stage.conclude(seconds * (done[tag] + 1) / (done.total() + len(todo)), runtime.workers)

    def here(self, name: str, identity: Any, work: Callable[[str], Record]) -> "Computed":
        """A stage that is quick enough for the driver. `work` fills a folder and returns its record."""
        stage = Computed(name=name, store=self.store, inputs=identity)
        with self._unfinished([stage]) as todo:
            if todo:
                start = time.time()
                record = work(stage.folder)
                stage.finish(seconds=time.time() - start, **record)
                self._account(stage, reused=False)
        return stage

    def deadline(self, reserve: float) -> float:
        """The time at which `reserve` seconds of the budget are left."""
        return min(self.context.ends, time.time() + self.phase.left()) - reserve

    def require(self, seconds: float) -> None:
        """Refuses a budget that does not have this much left."""
        if self.phase.budget and seconds > self.phase.left():
            least = 10 * math.ceil((self.phase.budget - self.phase.left() + seconds) * 1.2 / 10)
            cost = self.summary.cost(least)
            raise InputError(
                f"A budget of {duration(self.phase.budget)} is too small for this job on this hardware. The least that "
                f"will do is --time {least}s" + ("." if cost is None else f", which costs ${cost:.2f}.")
            )

    @contextlib.contextmanager
    def _unfinished(self, stages: Sequence[S]) -> Iterator[list[S]]:
        """Those that are left to this run. It waits for any that another trial of its sweep is computing."""
        with contextlib.ExitStack() as claims:
            todo: dict[str, S] = {}
            counted = {entry["key"] for entry in self.summary.content["stages"]}
            for stage in stages:
                if stage.key in todo or stage.key in counted:
                    continue
                waited = self.context.claim(stage, claims)
                self.summary.waited += waited
                if record := stage.record():
                    self.phase.reused_seconds += max(0, record["seconds"] - waited)
                    self._account(stage, reused=True)
                else:
                    todo[stage.key] = stage
            yield list(todo.values())

    def _account(self, stage: Stage, reused: bool) -> None:
        record = stage.record()
        assert record is not None
        self.display.clear()
        self.summary.add_stage(stage.name, stage.key, record, reused)
        if (count := record.get("micro_batches", 1)) > 1:
            self.note(f"{stage.name} took each batch in {count} parts, to fit the device's memory.")
        self.summary.write()
        write_curve(self.settings.out, stage.name, record)
        ending = "reused" if reused else f"{record['images']:,} images in {duration(record['seconds'])}"
        self.display.say(f"{stage.name}: {ending}")

    @contextlib.contextmanager
    def _watching(self, stages: Sequence[Stage]) -> Iterator[None]:
        """Shows the stages' progress, and enters each in the summary as it finishes."""
        waiting, stop = list(stages), threading.Event()

        def look() -> None:
            while waiting and waiting[0].record():
                self._account(waiting.pop(0), reused=False)
            if waiting:
                progress = waiting[0].progress() or {"done": 0, "images": 0}
                self.display.show(waiting[0].name, progress["done"], progress["images"], progress.get("loss"))

        def watch() -> None:
            written = time.time()
            while not stop.wait(1):
                with contextlib.suppress(OSError, StorageError):  # the stage itself reports a store that stays down
                    look()
                    if time.time() - written > 10:  # so that a killed command's time is still counted
                        self.summary.write()
                        for stage in waiting[:1]:
                            write_curve(self.settings.out, stage.name, stage.progress() or {})
                        written = time.time()

        thread = threading.Thread(target=watch, daemon=True)
        thread.start()
        try:
            yield
        finally:
            stop.set()
            thread.join()
            look()
            self.display.clear()


def sets_of(inputs: Inputs) -> list[pa.Table]:
    sets = inputs.labeled, inputs.val, inputs.test, *(segment.rows for segment in inputs.stream)
    return [rows for rows in sets if rows is not None]


@dataclass(kw_only=True)
class Computed(Stage):
    kind = "Computed"

    inputs: Any

    def identity(self) -> Any:
        return self.inputs
