"""Has the training workers show their devices, and prove that they can add up a tensor together."""

import platform
import time
from dataclasses import dataclass
from typing import Any

import torch

from sst_ray import devices, distributed
from sst_ray.data.streaming.batches import LoadPieces
from sst_ray.engine.stage import WorkerStage
from sst_ray.errors import RunError

_VALUES = 1 << 23


@dataclass(kw_only=True)
class DeviceCheck(WorkerStage):
    kind = "DeviceCheck"

    def identity(self) -> Any:
        return None

    def work(self, load: LoadPieces) -> None:
        device, world = devices.best_device(), distributed.world()
        name = torch.cuda.get_device_name(device) if device.type == "cuda" else f"{torch.get_num_threads()} CPU threads"
        precision = str(devices.compute_dtype(device)).removeprefix("torch.")
        mine = torch.full([_VALUES], distributed.rank() + 1.0, device=device)
        distributed.total(mine)  # the first one opens the connections
        start = time.perf_counter()
        is_right = bool((distributed.total(mine) == world * (world + 1) / 2).all())
        seconds = time.perf_counter() - start
        views = distributed.gather((f"{name} in {precision} on {platform.node()}", is_right))
        if not all(right for _, right in views):
            raise RunError("The workers added up a tensor wrongly. Check their network and NCCL's settings.")
        if distributed.rank() == 0:
            rate = mine.nbytes / 1e6 / seconds if world > 1 else None
            self.finish(
                0, seconds, world, found={"devices": [own for own, _ in views], "all_reduce_mb_per_second": rate}
            )
