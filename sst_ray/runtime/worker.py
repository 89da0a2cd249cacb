"""What each training worker runs. Train's controller imports this too, so it leaves the heavy imports to the stages."""

import pickle
from typing import Any

import ray
import torch

from sst_ray import devices, distributed
from sst_ray.errors import InputError, RunError, StorageError
from sst_ray.runtime.decoding import load_with_ray_data
from sst_ray.runtime.layout import Layout


def set_up_worker(layout: Layout) -> None:
    torch.set_num_threads(layout.threads_each)
    if layout.gpus:
        devices.use_assigned_gpu(layout.backend)


def take_stages(config: dict[str, Any]) -> None:
    set_up_worker(config["layout"])
    mailbox = config["mailbox"]
    while work := ray.get(mailbox.work.remote()):
        try:
            for stage in pickle.loads(work):
                if not distributed.gather(stage.record())[0]:  # after a restart, some are finished
                    stage.work(load_with_ray_data)
        except torch.OutOfMemoryError as error:
            ray.get(mailbox.answer.remote(error))
            raise  # the others wait for this one in a collective, so Train must end them
        except (InputError, RunError) as error:
            # All raise any other RunError, and the first saves before it does.
            if distributed.rank() == 0 or isinstance(error, InputError | StorageError):
                ray.get(mailbox.answer.remote(error))
            return
        distributed.gather(None)
        if distributed.rank() == 0:
            ray.get(mailbox.answer.remote(None))
        distributed.gather(None)
