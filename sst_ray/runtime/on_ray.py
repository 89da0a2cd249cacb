"""Runs stages on Ray: training under TorchTrainer, and prediction on a Ray Data pool of model actors."""

import pickle
import threading
import uuid
from collections.abc import Callable, Generator
from typing import Any

import pyarrow as pa
import pyarrow.fs
import ray
import ray.data
import torch
from ray.train import FailureConfig, RunConfig, ScalingConfig
from ray.train.torch import TorchTrainer

from sst_ray import distributed, errors, storage
from sst_ray.runtime.base import Piece, Runtime, T
from sst_ray.runtime.cluster import Layout
from sst_ray.runtime.decoding import decoded, load_with_ray_data, unpack
from sst_ray.stages.fit import Fit
from sst_ray.stages.predict import Predict, Predictor

_RESTARTS = 3


class OnRay(Runtime):
    train_start_seconds = 20
    pool_start_seconds = 10

    def __init__(self, layout: Layout, scratch: str, actors_per_gpu: int = 1) -> None:
        self.layout, self.scratch, self.actors_per_gpu = layout, scratch, actors_per_gpu
        self.workers, self.gpus = layout.workers, layout.gpus

    def train(self, stages: list[Fit | Predict]) -> None:
        name = uuid.uuid4().hex  # Train would resume whatever it finds under a name that was used before
        fs, path = storage.filesystem(self.scratch)
        remote = None if storage.is_local(self.scratch) else pyarrow.fs.PyFileSystem(pyarrow.fs.FSSpecHandler(fs))
        refusal = f"{self.scratch}/{name}/refusal.json"
        trainer = TorchTrainer(
            _train_worker,
            train_loop_config={"stages": stages, "threads": self.layout.threads_each, "refusal": refusal},
            scaling_config=ScalingConfig(
                num_workers=self.workers,
                use_gpu=self.gpus,
                resources_per_worker={"CPU": self.layout.cpus_each},
                placement_strategy="PACK" if self.gpus else "SPREAD",
            ),
            run_config=RunConfig(
                name=name,
                storage_path=path,
                storage_filesystem=remote,
                failure_config=FailureConfig(max_failures=_RESTARTS),
            ),
        )
        self._warm_workers()
        # In the main thread, Train takes over Ctrl-C and then exits with status 0.
        _in_thread(trainer.fit)
        refused = storage.read_json(refusal)
        storage.remove(f"{self.scratch}/{name}")
        if refused:
            raise getattr(errors, refused["kind"])(refused["message"])

    def predict(
        self, predictor: Callable[[], Predictor], size: int, pieces: list[Piece]
    ) -> Generator[tuple[int, pa.Table]]:
        per_worker = self.actors_per_gpu if self.gpus else 1
        dataset = decoded([(piece.rows, pickle.dumps(piece)) for piece in pieces], size).map_batches(
            _PredictActor,  # type: ignore[arg-type]
            fn_constructor_args=[predictor, size, self.layout.threads_each],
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

    def _warm_workers(self) -> None:
        """Train's controller takes seconds to load. Meanwhile, the processes that it will ask for load torch."""
        if self.layout.local:
            warm: Any = ray.remote(num_cpus=0)(_with_threads)
            for _ in range(self.workers):
                warm.remote(int, 1)

    def call(self, function: Callable[[], T]) -> T:
        if self.layout.local and not self.gpus:
            return _with_threads(function, self.layout.threads_each)  # the same cores, and torch is already loaded
        task: Any = ray.remote(num_cpus=self.layout.cpus_each, num_gpus=int(self.gpus), max_calls=int(self.gpus))(
            _with_threads
        )
        return ray.get(task.remote(function, self.layout.threads_each))


class _PredictActor:
    def __init__(self, predictor: Callable[[], Predictor], size: int, threads: int) -> None:
        torch.set_num_threads(threads)
        self.predictor, self.size = predictor(), size

    def __call__(self, block: pa.Table) -> pa.Table:
        results = []
        for loaded, note in unpack(block, self.size):
            piece: Piece = pickle.loads(note)
            results.append(pickle.dumps((piece.tag, piece.finish(self.predictor, loaded))))
        return pa.table({"result": results})


def _train_worker(config: dict[str, Any]) -> None:
    torch.set_num_threads(config["threads"])
    try:
        for stage in config["stages"]:
            if not distributed.gather(stage.record())[0]:  # after a restart, some are finished
                stage.work(load_with_ray_data)
    except (errors.InputError, errors.RunError) as error:
        storage.write_json(config["refusal"], {"kind": type(error).__name__, "message": str(error)})


def _with_threads(function: Callable[[], T], threads: int) -> T:
    before = torch.get_num_threads()
    torch.set_num_threads(threads)
    try:
        return function()
    finally:
        torch.set_num_threads(before)


def _in_thread(function: Callable[[], object]) -> None:
    failures: list[BaseException] = []

    def attempt() -> None:
        try:
            function()
        except BaseException as error:
            failures.append(error)

    thread = threading.Thread(target=attempt, daemon=True)
    thread.start()
    thread.join()
    if failures:
        raise failures[0]
