"""What each training worker runs. Train's controller imports this too, so it leaves the heavy imports to the stages."""

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, TypeVar

import ray
import torch
from ray import cloudpickle

from sst_ray import devices, distributed
from sst_ray.errors import InputError, RunError, StorageError
from sst_ray.runtime.decoding import load_with_ray_data
from sst_ray.runtime.layout import WorkerLayout
from sst_ray.runtime.train_reporter import TrainReporter

if TYPE_CHECKING:
    from sst_ray.engine.stage import WorkerStage

T = TypeVar("T")


def set_up_worker(layout: WorkerLayout) -> None:
    torch.set_num_threads(layout.threads_each)
    if layout.gpus:
        devices.use_assigned_gpu(layout.backend)


def train_loop_per_worker(config: dict[str, Any]) -> None:
    """Runs the functions that the driver queues, and sends back the first worker's result or an error."""
    set_up_worker(config["layout"])
    queue, rank, reporter = config["queue"], distributed.rank(), TrainReporter(config["folder"])

    def send(result: object = None, error: Exception | None = None) -> None:
        ray.get(queue.put_result.remote(cloudpickle.dumps((result, error))))

    while work := ray.get(queue.get.remote(rank)):
        try:
            result = cloudpickle.loads(work)(reporter)
        except torch.OutOfMemoryError as error:
            send(error=error)
            raise  # the others wait for this one in a collective, so Train must end them
        except (InputError, RunError) as error:
            # All raise any other RunError, and the first saves before it does.
            if rank == 0 or isinstance(error, InputError | StorageError):
                send(error=error)
            return
        if rank == 0:
            send(result)
    reporter.flush()


def run_stages(stages: Sequence["WorkerStage"], reporter: TrainReporter) -> None:
    for stage in stages:
        stage.callback = reporter.report
        if not distributed.gather(stage.record())[0]:  # after a restart, some are finished
            stage.work(load_with_ray_data)
    distributed.gather(None)


def run_alone(function: Callable[[], T], reporter: TrainReporter) -> T:
    """Runs a function as if there were no other workers."""
    with distributed.alone():
        return function()
