"""Runs stages on Ray: training under TorchTrainer, and prediction on a Ray Data pool of model actors."""

import contextlib
import threading
from collections.abc import Callable, Generator, Iterator, Sequence
from typing import Any

import pyarrow as pa
import ray
import ray.data
import torch
from ray.exceptions import ObjectLostError, OutOfMemoryError, RayActorError, WorkerCrashedError

from sst_ray.data.images.load import Frame
from sst_ray.engine.predictor import Outputs, Predictor
from sst_ray.engine.stage import WorkerStage
from sst_ray.runtime.base import (
    CALL_START_SECONDS,
    POOL_START_SECONDS,
    TRAINER_START_SECONDS,
    PredictRequest,
    Runtime,
    T,
)
from sst_ray.runtime.cluster import node_kinds, node_resources, on_each_node
from sst_ray.runtime.decoding import decoded, loaded_from, table_as_cell, table_from_cell, unwrapped_errors
from sst_ray.runtime.layout import WorkerLayout, cores_of
from sst_ray.runtime.mapping import on_all_cores
from sst_ray.runtime.recovery import Recovery
from sst_ray.runtime.trainer import Trainer, WorkersLost
from sst_ray.runtime.worker import set_up_worker

_WARM_START_SECONDS = 2  # of work for processes that are already running
_IDLE_SECONDS = 300  # then idle processes give up their GPUs, for which another trial or job may be waiting
_LOST = RayActorError, ObjectLostError, WorkerCrashedError, OutOfMemoryError


class OnRay(Runtime):
    """Processes are slow to start, so they stay until other work needs their GPUs.

    A `call` goes to the first training worker if there is one, and else to an actor that serves the next calls too.
    """

    pool_start_seconds = POOL_START_SECONDS

    def __init__(self, layout: WorkerLayout, scratch: str, actors_per_gpu: int, say: Callable[[str], None]) -> None:
        self.scratch, self.actors_per_gpu = scratch, actors_per_gpu
        self.workers, self.gpus = layout.workers, layout.gpus
        self._recovery, self._say = Recovery(layout, say), say
        self._trainer: Trainer | None = None
        self._call_actor: Any = None
        self._idle_timer: threading.Timer | None = None

    @property
    def layout(self) -> WorkerLayout:
        return self._recovery.layout

    @property
    def cpus(self) -> int:
        return sum(cores_of(node_resources()))

    @property
    def train_start_seconds(self) -> float:  # type: ignore[override]
        return _WARM_START_SECONDS if self._trainer else TRAINER_START_SECONDS

    @property
    def call_start_seconds(self) -> float:  # type: ignore[override]
        return 0 if self._calls_in_process or self._trainer or self._call_actor else CALL_START_SECONDS

    @property
    def has_idle_workers(self) -> bool:
        return self._trainer is not None

    @property
    def _calls_in_process(self) -> bool:
        """Workers would use the same cores, and here torch is already loaded."""
        return self.layout.local and not self.gpus

    def train(self, stages: Sequence[WorkerStage]) -> None:
        with self._in_use():
            if self._trainer is None or self._recovery.can_grow():
                self._end_processes()
            while True:
                if self._trainer is None:
                    self._recovery.replan()
                    self._trainer = Trainer(self.layout, self.scratch)
                try:
                    if self._trainer.run(stages, self._recovery.can_grow):
                        return
                    self._end_processes()
                except WorkersLost as failure:
                    self._end_processes()
                    if failure.never_started:
                        self._say("Waiting for the cluster to have room for the training workers.")
                    else:
                        self._recovery.handle_failure("Training", failure)

    def call(self, function: Callable[[], T]) -> T:
        if self._calls_in_process:
            return _with_threads(function, self.layout.threads_each)
        with self._in_use():
            while True:
                try:
                    return self._trainer.call(function) if self._trainer else self._call_on_actor(function)
                except (WorkersLost, *_LOST) as failure:
                    self._end_processes()
                    self._recovery.handle_failure("A short task", failure)

    def predict(
        self, predictor: Callable[[], Predictor], frame: Frame, pieces: list[PredictRequest]
    ) -> Generator[tuple[int, pa.Table]]:
        waiting = dict(enumerate(pieces))
        if waiting and (self.gpus or self._call_actor):  # on CPUs, the pool has room beside the training workers
            self.close()
        while waiting:
            if self._trainer is None:
                self._recovery.replan()
            try:
                for number, table in self._on_pool(predictor, frame, waiting):
                    if number in waiting:  # Ray Data may run a piece again after a loss
                        yield waiting.pop(number).tag, table
            except _LOST as failure:
                self._recovery.handle_failure("Labelling", failure)

    def map(self, functions: Sequence[Callable[[], T]]) -> Iterator[T]:
        return super().map(functions) if len(functions) < 2 else on_all_cores(functions, self.cpus)

    def nodes(self) -> list[tuple[str | None, bool]]:
        return node_kinds()

    def on_each_node(self, function: Callable[[], T]) -> list[T]:
        with unwrapped_errors():
            return list(ray.get(on_each_node(function)))

    def close(self, wait: bool = True) -> None:
        self._stop_idle_timer()
        self._end_processes(wait)

    def release(self) -> None:
        """Withdraws the demand for nodes that were lost."""
        self._recovery.demand.release()

    @contextlib.contextmanager
    def _in_use(self) -> Iterator[None]:
        self._stop_idle_timer()
        try:
            yield
        except Exception:
            self._end_processes()  # a training worker ends with its error
            raise
        if self.gpus:
            self._idle_timer = threading.Timer(_IDLE_SECONDS, self._end_processes)
            self._idle_timer.daemon = True
            self._idle_timer.start()

    def _stop_idle_timer(self) -> None:
        if self._idle_timer:
            self._idle_timer.cancel()
            self._idle_timer.join()

    def _end_processes(self, wait: bool = True) -> None:
        if self._trainer:
            self._trainer.close(wait)
        if self._call_actor:
            ray.kill(self._call_actor)
        self._trainer = self._call_actor = None

    def _call_on_actor(self, function: Callable[[], T]) -> T:
        if self._call_actor is None:
            self._recovery.replan()
            resources = {"num_cpus": self.layout.cpus_each, "num_gpus": int(self.gpus)}
            self._call_actor = ray.remote(_CallActor).options(**resources, scheduling_strategy="DEFAULT").remote()
        with unwrapped_errors():
            return ray.get(self._call_actor.call.remote(function, self.layout))  # type: ignore[no-any-return]

    def _on_pool(
        self, predictor: Callable[[], Predictor], frame: Frame, pieces: dict[int, PredictRequest]
    ) -> Iterator[tuple[int, pa.Table]]:
        per_worker = self.actors_per_gpu if self.gpus else 1
        numbers, targets = list(pieces), [(piece.outputs, piece.write) for piece in pieces.values()]
        dataset = decoded((piece.rows for piece in pieces.values()), frame).map_batches(
            _PredictActor,  # type: ignore[arg-type]
            fn_constructor_args=[predictor, targets, self.layout],
            batch_size=1,  # a row is a whole piece
            batch_format="pyarrow",
            compute=ray.data.ActorPoolStrategy(
                size=min(len(pieces), self.layout.workers * per_worker), max_tasks_in_flight_per_actor=2
            ),
            num_cpus=self.layout.cpus_each / per_worker,
            num_gpus=1 / per_worker if self.gpus else 0,
            max_restarts=0,  # or its pieces would wait for a device that may never come back
        )
        with unwrapped_errors():
            for block in dataset.iter_batches(batch_size=None, batch_format="pyarrow", prefetch_batches=0):
                yield numbers[block["number"][0].as_py()], table_from_cell(block["rows"])


class _CallActor:
    def call(self, function: Callable[[], T], layout: WorkerLayout) -> T:
        return _as_worker(function, layout)


class _PredictActor:
    def __init__(
        self, predictor: Callable[[], Predictor], targets: list[tuple[Outputs, Any]], layout: WorkerLayout
    ) -> None:
        """`targets` has each piece's outputs and `write`."""
        self.predictor, self.targets = _as_worker(predictor, layout), targets

    def __call__(self, block: pa.Table) -> pa.Table:
        number = block["number"][0].as_py()
        piece = PredictRequest(number, table_from_cell(block["rows"]), *self.targets[number])
        return pa.table({"number": [number], "rows": table_as_cell(piece.run(self.predictor, loaded_from(block)))})


def _as_worker(function: Callable[[], T], layout: WorkerLayout) -> T:
    set_up_worker(layout)
    return function()


def _with_threads(function: Callable[[], T], threads: int) -> T:
    before = torch.get_num_threads()
    torch.set_num_threads(threads)
    try:
        return function()
    finally:
        torch.set_num_threads(before)
