"""One TorchTrainer, whose workers take stages until they are told to end."""

import contextlib
import pickle
import threading
import time
import uuid
from collections.abc import Callable, Sequence
from typing import Any

import ray
import torch
from ray.train import FailureConfig, RunConfig, ScalingConfig
from ray.train.torch import TorchConfig, TorchTrainer

from sst_ray import storage
from sst_ray.engine.fit import Fit
from sst_ray.engine.stage import WorkerStage
from sst_ray.errors import Paused, StorageError
from sst_ray.retries import briefly
from sst_ray.runtime.cluster import storage_for_ray, this_node
from sst_ray.runtime.layout import Layout
from sst_ray.runtime.mailbox import Mailbox
from sst_ray.runtime.worker import take_stages

_ENDING_SECONDS, _SAVING_SECONDS = 15, 10
_LOOK_FOR_NODES_SECONDS = 10


class WorkersLost(Exception):
    """Its argument is Train's own error."""

    @property
    def never_started(self) -> bool:
        """Because other work holds the cluster's resources."""
        return "StartupTimeout" in type(getattr(self.args[0], "controller_failure", None)).__name__


class Trainer:
    """Train's own restarts are off: they would wait for the lost node's share, and be used up by a long run on spot."""

    def __init__(self, layout: Layout, scratch: str) -> None:
        name = uuid.uuid4().hex  # Train would resume whatever it finds under a name that was used before
        self._folder = f"{scratch}/{name}"
        here = {"ray.io/node-id": this_node()}  # other nodes may be lost
        self._mailbox: Any = ray.remote(num_cpus=0, label_selector=here, scheduling_strategy="DEFAULT")(
            Mailbox
        ).remote()
        self._failure: Exception | None = None
        no_restarts = FailureConfig(0, controller_failure_limit=0, max_preemption_failures=0)  # type: ignore[call-arg]
        trainer = TorchTrainer(
            take_stages,
            train_loop_config={"mailbox": self._mailbox, "layout": layout},
            torch_config=TorchConfig(backend=None if layout.backend == "auto" else layout.backend),
            scaling_config=ScalingConfig(
                num_workers=layout.workers,
                use_gpu=layout.gpus,
                resources_per_worker={"CPU": layout.cpus_each},
                placement_strategy="PACK" if layout.gpus else "SPREAD",
            ),
            run_config=RunConfig(name, *storage_for_ray(scratch), no_restarts),
        )
        # Also because, in the main thread, Train would take over Ctrl-C and then exit with status 0.
        self._thread = threading.Thread(target=self._fit, args=[trainer], daemon=True)
        self._thread.start()

    def run(self, stages: Sequence[WorkerStage], can_grow: Callable[[], bool]) -> bool:
        """False if the workers must start again: more of them, or with smaller micro-batches."""
        fits = [stage for stage in stages if isinstance(stage, Fit)]
        self._mailbox.post.remote(pickle.dumps(stages))
        answer, looked, asked = self._mailbox.answered.remote(), time.time(), list[Fit]()
        try:
            while not ray.wait([answer], timeout=0.5)[0]:
                if not self._thread.is_alive() and not ray.wait([answer], timeout=1)[0]:
                    raise WorkersLost(self._failure)
                if time.time() - looked > _LOOK_FOR_NODES_SECONDS:
                    looked = time.time()
                    asked += [stage for stage in fits if can_grow() and stage.ask_to_save()]
        except KeyboardInterrupt:
            if any(stage.ask_to_save() for stage in fits):
                ray.wait([answer], timeout=_SAVING_SECONDS)
            raise
        finally:
            for stage in asked:
                stage.ask_to_go_on()
        refusal = ray.get(answer)
        if refusal and not (isinstance(refusal, torch.OutOfMemoryError) or (asked and isinstance(refusal, Paused))):
            raise refusal
        return refusal is None

    def close(self, wait: bool) -> None:
        self._mailbox.post.remote(None)
        if wait:
            self._thread.join(_ENDING_SECONDS)
            with briefly(), contextlib.suppress(StorageError):  # which may be what ended the work
                storage.remove(self._folder)

    def _fit(self, trainer: TorchTrainer) -> None:
        try:
            trainer.fit()
        except Exception as error:
            self._failure = error
