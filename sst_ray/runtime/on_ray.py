"""Runs stages on Ray: training under TorchTrainer, and prediction on a Ray Data pool of model actors."""

import pickle
from collections.abc import Callable, Generator
from typing import Any

import pyarrow as pa
import pyarrow.fs
import ray
import ray.data
import torch

from sst_ray.data.load import Frame
from sst_ray.runtime.base import POOL_START_SECONDS, TRAINER_START_SECONDS, Piece, Runtime, T
from sst_ray.runtime.cluster import Layout, living_nodes
from sst_ray.runtime.decoding import decoded, unpack
from sst_ray.runtime.trainer import Trainer
from sst_ray.stages.fit import Fit
from sst_ray.stages.predict import Predict
from sst_ray.stages.predictor import Predictor


class OnRay(Runtime):
    pool_start_seconds = POOL_START_SECONDS

    def __init__(self, layout: Layout, scratch: str, actors_per_gpu: int = 1) -> None:
        self.layout, self.scratch, self.actors_per_gpu = layout, scratch, actors_per_gpu
        self.workers, self.gpus = layout.workers, layout.gpus
        self._trainer: Trainer | None = None

    @property
    def train_start_seconds(self) -> float:  # type: ignore[override]
        return 2 if self._trainer else TRAINER_START_SECONDS

    def train(self, stages: list[Fit | Predict]) -> None:
        if self._trainer is None:
            self._trainer = Trainer(self.layout, self.scratch)
        self._trainer.run(stages)
        if self.gpus:  # labelling needs them; on CPUs, idle workers cost nothing and are slow to start again
            self.close()

    def close(self, wait: bool = True) -> None:
        if self._trainer:
            self._trainer.close(wait)
        self._trainer = None

    def predict(
        self, predictor: Callable[[], Predictor], frame: Frame, pieces: list[Piece]
    ) -> Generator[tuple[int, pa.Table]]:
        per_worker = self.actors_per_gpu if self.gpus else 1
        dataset = decoded([(piece.rows, pickle.dumps(piece)) for piece in pieces], frame).map_batches(
            _PredictActor,  # type: ignore[arg-type]
            fn_constructor_args=[predictor, self.layout.threads_each],
            batch_size=None,
            batch_format="pyarrow",
            compute=ray.data.ActorPoolStrategy(
                size=min(len(pieces), self.workers * per_worker), max_tasks_in_flight_per_actor=2
            ),
            num_cpus=self.layout.cpus_each / per_worker,
            num_gpus=1 / per_worker if self.gpus else 0,
        )
        for block in dataset.iter_batches(batch_size=None, batch_format="pyarrow", prefetch_batches=0):
            yield from map(pickle.loads, pa.table(block)["result"].to_pylist())

    def nodes(self) -> list[tuple[str | None, bool]]:
        return living_nodes()

    def call(self, function: Callable[[], T]) -> T:
        if self.layout.local and not self.gpus:
            return _with_threads(function, self.layout.threads_each)  # the same cores, and torch is already loaded
        task: Any = ray.remote(
            num_cpus=self.layout.cpus_each,
            num_gpus=int(self.gpus),
            max_calls=int(self.gpus),
            scheduling_strategy="DEFAULT",
        )(_with_threads)
        return ray.get(task.remote(function, self.layout.threads_each))


class _PredictActor:
    def __init__(self, predictor: Callable[[], Predictor], threads: int) -> None:
        torch.set_num_threads(threads)
        self.predictor = predictor()

    def __call__(self, block: pa.Table) -> pa.Table:
        results = []
        for loaded, note in unpack(block):
            piece: Piece = pickle.loads(note)
            results.append(pickle.dumps((piece.tag, piece.finish(self.predictor, loaded))))
        return pa.table({"result": results})


def _with_threads(function: Callable[[], T], threads: int) -> T:
    before = torch.get_num_threads()
    torch.set_num_threads(threads)
    try:
        return function()
    finally:
        torch.set_num_threads(before)
