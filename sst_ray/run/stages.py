"""Makes stages and runs them, skipping those that are finished."""

import contextlib
import time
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
from sst_ray.run.clock import Clock
from sst_ray.run.context import RunContext
from sst_ray.run.inputs import Inputs
from sst_ray.run.monitor import Monitor
from sst_ray.runtime.base import PredictRequest, Runtime
from sst_ray.runtime.inline import work_in_process

S = TypeVar("S", bound=Stage)
_FEW_PIECES = 4  # for each worker: they are done before a pool of actors would have started


@dataclass
class StageRunner:
    settings: RunSettings
    inputs: Inputs
    context: RunContext
    clock: Clock
    monitor: Monitor
    start_runtime: Callable[[], Runtime]

    @cached_property
    def runtime(self) -> Runtime:
        """Started by the first stage that needs it."""
        return self.start_runtime()

    @property
    def has_started_runtime(self) -> bool:
        return "runtime" in vars(self)

    @property
    def store(self) -> str:
        return f"{self.context.home}/stages"

    @property
    def index(self) -> str:
        return self.context.index(self.settings)

    @cached_property
    def locations(self) -> Locations:
        return Locations(self.inputs.sets)

    def fit(self, name: str, model: str, tables: list[pa.Table], schedule: Schedule, **options: Any) -> Fit:
        settings = self.settings
        return Fit(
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
        with self.monitor.watching(todo):
            runtime.train(todo)

    def on_one_worker(self, *stages: Predict) -> None:
        """Runs short predictions where they start soonest."""
        with self._unfinished(stages) as todo:
            if todo:
                for stage in todo:
                    stage.store_inputs()
                runtime = self.runtime
                with self.monitor.watching(todo):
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
                queue.append((turn, PredictRequest(tag, rows, stage.outputs, stage.writer(number))))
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

        with self.monitor.watching(todo):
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

    def on_driver(self, name: str, identity: Any, work: Callable[[str], Record]) -> "Computed":
        """A stage that is quick enough for the driver. `work` fills a folder and returns its record."""
        stage = Computed(name=name, store=self.store, inputs=identity)
        with self._unfinished([stage]) as todo:
            if todo:
                start = time.time()
                record = work(stage.folder)
                stage.finish(seconds=time.time() - start, **record)
                self.monitor.account(stage, reused=False)
        return stage

    @contextlib.contextmanager
    def _unfinished(self, stages: Sequence[S]) -> Iterator[list[S]]:
        """Those that are left to this run. It waits for any that another trial of its sweep is computing."""
        with contextlib.ExitStack() as claims:
            todo: dict[str, S] = {}
            counted = {entry["key"] for entry in self.monitor.summary.content["stages"]}
            for stage in stages:
                if stage.key in todo or stage.key in counted:
                    continue
                waited = self.context.claim(stage, claims)
                self.monitor.summary.waited += waited
                if stage.recover() and (record := stage.record()):
                    self.clock.reused_seconds += max(0, record["seconds"] - waited)
                    self.monitor.account(stage, reused=True)
                else:
                    todo[stage.key] = stage
            yield list(todo.values())

    def revised(self, identity: list[Any], revision: list[Any]) -> list[Any]:
        """For a driver's stage whose method has changed since format 1. One that is finished keeps its key."""
        return identity if Computed(name="", store=self.store, inputs=identity).record() else [*identity, *revision]


@dataclass(kw_only=True)
class Computed(Stage):
    kind = "Computed"

    inputs: Any

    def identity(self) -> Any:
        return self.inputs
