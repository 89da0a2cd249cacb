"""One TorchTrainer, whose workers take stages until they are told to end."""

import pickle
import threading
import uuid
from typing import Any

import ray
import torch
from ray.train import FailureConfig, RunConfig, ScalingConfig
from ray.train.torch import TorchTrainer

from sst_ray import distributed, storage
from sst_ray.errors import InputError, RunError
from sst_ray.runtime.cluster import Layout, storage_for_ray
from sst_ray.runtime.decoding import load_with_ray_data
from sst_ray.runtime.mailbox import Mailbox
from sst_ray.stages.fit import Fit
from sst_ray.stages.predict import Predict

_RESTARTS = 3
_ENDING_SECONDS, _SAVING_SECONDS = 15, 10


class Trainer:
    def __init__(self, layout: Layout, scratch: str) -> None:
        name = uuid.uuid4().hex  # Train would resume whatever it finds under a name that was used before
        self._folder = f"{scratch}/{name}"
        here = {"ray.io/node-id": ray.get_runtime_context().get_node_id()}  # other nodes may be lost
        self._mailbox: Any = ray.remote(num_cpus=0, label_selector=here, scheduling_strategy="DEFAULT")(
            Mailbox
        ).remote()
        self._failure: Exception | None = None
        trainer = TorchTrainer(
            _worker,
            train_loop_config={"mailbox": self._mailbox, "threads": layout.threads_each},
            scaling_config=ScalingConfig(
                num_workers=layout.workers,
                use_gpu=layout.gpus,
                resources_per_worker={"CPU": layout.cpus_each},
                placement_strategy="PACK" if layout.gpus else "SPREAD",
            ),
            run_config=RunConfig(name, *storage_for_ray(scratch), FailureConfig(max_failures=_RESTARTS)),
        )
        # Also because, in the main thread, Train would take over Ctrl-C and then exit with status 0.
        self._thread = threading.Thread(target=self._fit, args=[trainer], daemon=True)
        self._thread.start()

    def run(self, stages: list[Fit | Predict]) -> None:
        self._mailbox.post.remote(pickle.dumps(stages))
        answer = self._mailbox.answered.remote()
        try:
            while not ray.wait([answer], timeout=0.5)[0]:
                if not self._thread.is_alive():
                    raise RunError(f"Training failed, also after {_RESTARTS} restarts: {self._failure}")
        except KeyboardInterrupt:
            if any(stage.ask_to_save() for stage in stages if isinstance(stage, Fit)):
                ray.wait([answer], timeout=_SAVING_SECONDS)
            raise
        if refusal := ray.get(answer):
            raise refusal

    def close(self, wait: bool) -> None:
        self._mailbox.post.remote(None)
        if wait:
            self._thread.join(_ENDING_SECONDS)
            storage.remove(self._folder)

    def _fit(self, trainer: TorchTrainer) -> None:
        try:
            trainer.fit()
        except Exception as error:
            self._failure = error


def _worker(config: dict[str, Any]) -> None:
    torch.set_num_threads(config["threads"])
    mailbox = config["mailbox"]
    while work := ray.get(mailbox.work.remote()):
        try:
            for stage in pickle.loads(work):
                if not distributed.gather(stage.record())[0]:  # after a restart, some are finished
                    stage.work(load_with_ray_data)
        except (InputError, RunError) as error:
            if distributed.rank() == 0 or isinstance(error, InputError):  # all raise a RunError, and the first saves
                ray.get(mailbox.answer.remote(error))
            return
        distributed.gather(None)
        if distributed.rank() == 0:
            ray.get(mailbox.answer.remote(None))
        distributed.gather(None)
