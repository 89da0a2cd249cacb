"""Runs stages on Ray: training under TorchTrainer, and prediction on a Ray Data pool of model actors."""

import pickle
from collections.abc import Callable, Generator, Iterator, Sequence
from typing import Any

import pyarrow as pa
import ray
import ray.data
import torch
from ray.exceptions import ObjectLostError, OutOfMemoryError, RayActorError, WorkerCrashedError

from sst_ray.data.images.load import Frame
from sst_ray.engine.predictor import Predictor
from sst_ray.engine.stage import WorkerStage
from sst_ray.runtime.base import POOL_START_SECONDS, TRAINER_START_SECONDS, Piece, Runtime, T
from sst_ray.runtime.cluster import node_kinds, on_each_node
from sst_ray.runtime.decoding import decoded, own_errors, unpack
from sst_ray.runtime.layout import Layout
from sst_ray.runtime.recovery import Recovery
from sst_ray.runtime.trainer import Trainer, WorkersLost
from sst_ray.runtime.worker import set_up_worker


class OnRay(Runtime):
    pool_start_seconds = POOL_START_SECONDS

    def __init__(self, layout: Layout, scratch: str, actors_per_gpu: int, say: Callable[[str], None]) -> None:
        self.scratch, self.actors_per_gpu = scratch, actors_per_gpu
        self.workers, self.gpus = layout.workers, layout.gpus
        self._recovery, self._say = Recovery(layout, say), say
        self._trainer: Trainer | None = None

    @property
    def layout(self) -> Layout:
        return self._recovery.layout

    @property
    def train_start_seconds(self) -> float:  # type: ignore[override]
        return 2 if self._trainer else TRAINER_START_SECONDS

    @property
    def has_idle_workers(self) -> bool:
        return self._trainer is not None

    def train(self, stages: Sequence[WorkerStage]) -> None:
        while True:
            if self._trainer is None:
                self._recovery.replan()
                self._trainer = Trainer(self.layout, self.scratch)
            try:
                if self._trainer.run(stages, self._recovery.can_grow):
                    break
                self.close()
            except WorkersLost as failure:
                self.close()
                if failure.never_started:
                    self._say("Waiting for the cluster to have room for the training workers.")
                else:
                    self._recovery.after("Training", failure)
        if self.gpus:  # labelling needs them; on CPUs, idle workers cost nothing and are slow to start again
            self.close()

    def close(self, wait: bool = True) -> None:
        if self._trainer:
            self._trainer.close(wait)
        self._trainer = None

    def release(self) -> None:
        """Withdraws the demand for nodes that were lost."""
        self._recovery.demand.release()

    def predict(
        self, predictor: Callable[[], Predictor], frame: Frame, pieces: list[Piece]
    ) -> Generator[tuple[int, pa.Table]]:
        waiting = dict(enumerate(pieces))
        while waiting:
            if self._trainer is None:
                self._recovery.replan()
            try:
                for number, table in self._on_pool(predictor, frame, waiting):
                    if number in waiting:  # Ray Data may run a piece again after a loss
                        yield waiting.pop(number).tag, table
            except (RayActorError, ObjectLostError, WorkerCrashedError, OutOfMemoryError) as failure:
                self._recovery.after("Labelling", failure)

    def _on_pool(
        self, predictor: Callable[[], Predictor], frame: Frame, pieces: dict[int, Piece]
    ) -> Iterator[tuple[int, pa.Table]]:
        per_worker = self.actors_per_gpu if self.gpus else 1
        notes = ((piece.rows, pickle.dumps((at, piece.outputs, piece.url))) for at, piece in pieces.items())
        dataset = decoded(notes, frame).map_batches(
            _PredictActor,  # type: ignore[arg-type]
            fn_constructor_args=[predictor, self.layout],
            batch_size=1,  # a row is a whole piece
            batch_format="pyarrow",
            compute=ray.data.ActorPoolStrategy(
                size=min(len(pieces), self.layout.workers * per_worker), max_tasks_in_flight_per_actor=2
            ),
            num_cpus=self.layout.cpus_each / per_worker,
            num_gpus=1 / per_worker if self.gpus else 0,
            max_restarts=0,  # or its pieces would wait for a device that may never come back
        )
        with own_errors():
            for block in dataset.iter_batches(batch_size=None, batch_format="pyarrow", prefetch_batches=0):
                yield from map(pickle.loads, pa.table(block)["result"].to_pylist())

    def nodes(self) -> list[tuple[str | None, bool]]:
        return node_kinds()

    def on_each_node(self, function: Callable[[], T]) -> list[T]:
        with own_errors():
            return list(ray.get(on_each_node(function)))

    def call(self, function: Callable[[], T]) -> T:
        if self.layout.local and not self.gpus:
            return _with_threads(function, self.layout.threads_each)  # the same cores, and torch is already loaded
        if self._trainer is None:
            self._recovery.replan()
        task: Any = ray.remote(
            num_cpus=self.layout.cpus_each,
            num_gpus=int(self.gpus),
            max_calls=int(self.gpus),
            scheduling_strategy="DEFAULT",
        )(_as_worker)
        with own_errors():
            return ray.get(task.remote(function, self.layout))


class _PredictActor:
    def __init__(self, predictor: Callable[[], Predictor], layout: Layout) -> None:
        self.predictor = _as_worker(predictor, layout)

    def __call__(self, block: pa.Table) -> pa.Table:
        results = []
        for loaded, rows, note in unpack(block):
            number, outputs, url = pickle.loads(note)
            piece = Piece(number, rows, outputs, url)
            results.append(pickle.dumps((piece.tag, piece.finish(self.predictor, loaded))))
        return pa.table({"result": results})


def _as_worker(function: Callable[[], T], layout: Layout) -> T:
    set_up_worker(layout)
    return function()


def _with_threads(function: Callable[[], T], threads: int) -> T:
    before = torch.get_num_threads()
    torch.set_num_threads(threads)
    try:
        return function()
    finally:
        torch.set_num_threads(before)
