"""How many of a worker's images fit its device's memory at once. A larger batch is split into micro-batches."""

import copy
import posixpath
from dataclasses import dataclass, replace
from functools import cached_property

import torch

from sst_ray import devices, distributed, storage
from sst_ray.devices import Precision
from sst_ray.engine.on_noise import train_on_noise
from sst_ray.errors import InputError
from sst_ray.methods.objective import Setup

_SPARE_SHARE = 0.1  # of the device's memory, for collectives and fragmentation
_TRIAL_STEPS = 2  # the optimizer's state exists from the second


@dataclass
class MemoryLimit:
    """Finds the largest micro-batch, and stores it for all stages with the same network, objective and devices."""

    stage: str
    objective: str
    setup: Setup
    shapes: list[tuple[int, int, int]]  # of each table's images
    precision: Precision

    def micro_batches(self) -> int:
        """The number of micro-batches in a step. All workers call this together, and get the same."""
        known = distributed.gather(storage.read_json(self._url))[0] or {"fits": 0, "is_limit": False}
        if known["fits"] < self._images and not known["is_limit"] and devices.has_gpu():
            fits = min(distributed.gather(self._largest_that_fits()))
            known = {"fits": fits, "is_limit": fits < self._images}
            if distributed.rank() == 0 and fits:
                storage.write_json(self._url, known)
        if not known["is_limit"]:
            return 1
        count = -(-self._images // max(1, known["fits"]))
        if not known["fits"] or count > self._most_micro_batches:
            raise self._refusal()
        return count

    def lower(self, micro_batches: int) -> None:
        """Halves the stored size after memory ran out with so many micro-batches, as when another process took some."""
        fits = -(-self._images // min(2 * micro_batches, self._most_micro_batches))
        if fits >= -(-self._images // micro_batches):
            raise self._refusal()
        storage.write_json(self._url, {"fits": fits, "is_limit": True})

    @cached_property
    def _url(self) -> str:
        setup, device = self.setup, devices.best_device()
        network = setup.model.description.model_dump(mode="json", exclude={"temperature"})
        kinds = distributed.gather(torch.cuda.get_device_name(device) if device.type == "cuda" else device.type)
        parts = sorted(name for name, value in setup.options.items() if value)  # such as a teacher or a regularizer
        about = [network, self.objective, parts, setup.schedule.optimizer, self.precision, sorted(set(kinds))]
        return f"{posixpath.dirname(setup.store)}/memory/{storage.digest(about)}.json"

    @property
    def _sizes(self) -> list[int]:
        """The largest share that a worker has of each table's part of the batch."""
        return [-(-size // distributed.world()) for size in self.setup.sizes]

    @property
    def _images(self) -> int:
        return sum(self._sizes)

    @property
    def _most_micro_batches(self) -> int:
        """Each micro-batch needs an image from every table, and two in all for BatchNorm."""
        least = [size // distributed.world() for size in self.setup.sizes]
        return max(1, min(*least, sum(least) // 2))

    def _largest_that_fits(self) -> int:
        """In images, or 0. Each worker tries alone, as one that failed inside a collective would block the others."""
        count = 1
        while not self._fits(count):
            if count == self._most_micro_batches:
                return 0
            count = min(2 * count, self._most_micro_batches)
        return -(-self._images // count)

    def _fits(self, micro_batches: int) -> bool:
        setup = replace(self.setup, sizes=self._sizes, micro_batches=micro_batches)
        try:
            with distributed.alone(), devices.reserved(_SPARE_SHARE):
                setup.model = copy.deepcopy(setup.model)
                train_on_noise(self.objective, setup, self.shapes, _TRIAL_STEPS, self.precision)
            fits = True
        except torch.OutOfMemoryError:
            fits = False
        del setup  # only here has the exception let go of the trial's tensors
        devices.free_memory()
        return fits

    def _refusal(self) -> InputError:
        return InputError(
            f"{self.stage} does not fit the device's memory, even {-(-self._images // self._most_micro_batches)} "
            "images at a time. Lower --size, or name a smaller --model."
        )
