"""The batch of a schedule that the planner chooses."""

from typing import NamedTuple

from sst_ray.planning.job import Hardware


class BatchSize(NamedTuple):
    images: int  # over all workers
    epoch_factor: float = 1  # a larger batch gets more epochs, so that more hardware never means fewer steps

    @classmethod
    def of(cls, hardware: Hardware, on_cpu: int, on_gpu: int, images: int, least_each: int = 1) -> "BatchSize":
        """From the batch of one CPU or GPU. It outgrows a set of `images` only to give each worker its least."""
        wanted = (on_gpu if hardware.gpus else on_cpu) * hardware.workers
        batch = min(wanted, max(on_cpu, images, least_each * hardware.workers))
        return cls(batch, batch / on_cpu)
