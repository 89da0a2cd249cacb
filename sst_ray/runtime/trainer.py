"""One TorchTrainer, whose workers take work until they are told to end."""

import contextlib
import threading
import time
import uuid
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import ray
import torch
from ray import cloudpickle
from ray.train import FailureConfig, RunConfig, ScalingConfig
from ray.train.torch import TorchConfig, TorchTrainer

from sst_ray import storage
from sst_ray.engine.fit import Fit
from sst_ray.engine.stage import WorkerStage
from sst_ray.errors import Paused, StorageError
from sst_ray.retries import briefly
from sst_ray.runtime.cluster import storage_for_ray, this_node
from sst_ray.runtime.layout import WorkerLayout
from sst_ray.runtime.train_reporter import TrainReporter
from sst_ray.runtime.work_queue import WorkQueue
from sst_ray.runtime.worker import T, run_alone, run_stages, train_loop_per_worker

_ENDING_SECONDS, _SAVING_SECONDS = 15, 10
_LOOK_FOR_NODES_SECONDS = 10


class WorkersLost(Exception):
    """The training workers ended without a result. Its argument is Train's own error."""

    @property
    def never_started(self) -> bool:
        """Whether they timed out waiting for resources that other work holds."""
        return "StartupTimeout" in type(getattr(self.args[0], "controller_failure", None)).__name__


class Trainer:
    """Runs `TorchTrainer.fit` in a thread, and passes work to its workers.

    Train's own restarts are off: they would wait for a lost node's resources, and a long run on spot would use them up.
    """

    def __init__(self, layout: WorkerLayout, scratch: str) -> None:
        name = uuid.uuid4().hex  # Train would resume whatever it finds under a name that was used before
        self._folder = f"{scratch}/{name}"
        here = {"ray.io/node-id": this_node()}  # other nodes may be lost
        actor: Any = ray.remote(num_cpus=0, label_selector=here, scheduling_strategy="DEFAULT")(WorkQueue)
        self._queue = actor.remote(layout.workers)
        self._failure: Exception | None = None
        no_restarts = FailureConfig(0, controller_failure_limit=0, max_preemption_failures=0)  # type: ignore[call-arg]
        trainer = TorchTrainer(
            train_loop_per_worker,
            train_loop_config={"queue": self._queue, "layout": layout, "folder": self._folder},
            torch_config=TorchConfig(backend=None if layout.backend == "auto" else layout.backend),
            scaling_config=ScalingConfig(
                num_workers=layout.workers,
                use_gpu=layout.gpus,
                resources_per_worker={"CPU": layout.cpus_each},
                placement_strategy="PACK" if layout.gpus else "SPREAD",
            ),
            run_config=RunConfig(name, *storage_for_ray(scratch), no_restarts),
        )
        # In the main thread, Train would take over Ctrl-C and then exit with status 0.
        self._thread = threading.Thread(target=self._fit, args=[trainer], daemon=True)
        self._thread.start()

    def run(self, stages: Sequence[WorkerStage], can_grow: Callable[[], bool]) -> bool:
        """Whether the stages finished. If not, the workers must start again: more, or with smaller micro-batches."""
        fits = [stage for stage in stages if isinstance(stage, Fit)]
        result, looked, asked = self._submit(partial(run_stages, stages)), time.time(), list[Fit]()
        try:
            while not self._is_ready(result):
                if time.time() - looked > _LOOK_FOR_NODES_SECONDS:
                    looked = time.time()
                    asked += [stage for stage in fits if can_grow() and stage.request_pause()]
        except KeyboardInterrupt:
            if any(stage.request_pause() for stage in fits):
                ray.wait([result], timeout=_SAVING_SECONDS)
            raise
        finally:
            for stage in asked:
                stage.cancel_pause()
        _, error = cloudpickle.loads(ray.get(result))
        if error and not (isinstance(error, torch.OutOfMemoryError) or (asked and isinstance(error, Paused))):
            raise error
        return error is None

    def call(self, function: Callable[[], T]) -> T:
        """Runs a function on the first worker, while the others stay idle."""
        result = self._submit(partial(run_alone, function), workers=1)
        while not self._is_ready(result):
            pass
        value, error = cloudpickle.loads(ray.get(result))
        if error:
            raise error
        return value  # type: ignore[no-any-return]

    def close(self, wait: bool) -> None:
        self._queue.put.remote(None)
        # Also after an interrupt: Ray ends the process with status 1 if a thread calls it while it shuts down.
        self._thread.join(_ENDING_SECONDS if wait else _SAVING_SECONDS)
        if wait:
            with briefly(), contextlib.suppress(StorageError):  # which may be what ended the work
                storage.remove(self._folder)

    def _submit(self, work: Callable[[TrainReporter], object], workers: int | None = None) -> Any:
        self._queue.put.remote(cloudpickle.dumps(work), workers)
        return self._queue.get_result.remote()

    def _is_ready(self, result: Any) -> bool:
        """Waits a moment for it. Raises if the workers have ended without one."""
        is_running = self._thread.is_alive()
        is_ready = bool(ray.wait([result], timeout=0.5 if is_running else 1)[0])
        if not (is_ready or is_running):
            raise WorkersLost(self._failure)
        return is_ready

    def _fit(self, trainer: TorchTrainer) -> None:
        try:
            trainer.fit()
        except Exception as error:
            self._failure = error
