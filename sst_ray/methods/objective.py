"""What the training loop optimizes: a module that maps a step's batches and random numbers to named losses."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa
import torch
from torch import nn

from sst_ray import devices, distributed
from sst_ray.config.schedule import Augment, Schedule, Strict
from sst_ray.data.streaming.batches import Batch
from sst_ray.methods.augmentation.augment import RANDOMS_PER_IMAGE, augment
from sst_ray.models.classifier import Classifier
from sst_ray.models.network import Network
from sst_ray.models.small_convolutions import multiply_small_maps

CARRIED = "carried.safetensors"  # holds `Objective.carried_state`, beside a stage's model
Losses = dict[str, torch.Tensor]  # scalars, already weighted: their sum is minimised


@dataclass
class Setup:
    """All that an objective is built from."""

    model: Network
    tables: list[pa.Table]
    sizes: list[int]  # the images that each table gives to a batch
    schedule: Schedule
    options: dict[str, Any]  # as JSON, since they are part of the stage's key; the objective's `Options` checks them
    seed: int
    store: str
    start: str  # the key of the stage that made `model`
    micro_batches: int = 1  # into which a worker splits its share of a batch, to fit its device's memory


class Objective(nn.Module):
    """`forward(batches, random)` takes a batch of each table, and returns `Losses`.

    Averaged over the workers, as their gradients are, each loss is a mean over all workers' images.
    """

    class Options(Strict):
        """A field's alias, where it has one, is its key in stored stages."""

    def __init__(self, setup: Setup) -> None:
        super().__init__()
        self.model, self.sizes, self.schedule = setup.model, setup.sizes, setup.schedule
        self.options = self.Options.model_validate(setup.options)
        self.micro_batches, self._batch_sizes = setup.micro_batches, setup.sizes
        self._rows = [distributed.share(size) for size in setup.sizes]  # of the batch: those in the forward pass

    def split_batches(self, batches: list[Batch]) -> Iterator[tuple[list[Batch], float, bool]]:
        """A step's micro-batches, each with its share of the loss and whether it is the last.

        Meanwhile `sizes` counts the micro-batch's images on all workers, so each loss is a mean over those.
        """
        count, world = self.micro_batches, distributed.world()
        bounds = [np.arange(world * count + 1) * size // (world * count) for size in self._batch_sizes]
        first = distributed.rank() * count
        for index in range(count):
            self.sizes = [int(np.diff(edges)[index::count].sum()) for edges in bounds]
            self._rows = [slice(edges[first + index], edges[first + index + 1]) for edges in bounds]
            own = [slice(*(edges[first + index : first + index + 2] - edges[first])) for edges in bounds]
            parts = [Batch(*(column[rows] for column in batch)) for batch, rows in zip(batches, own, strict=True)]
            yield parts, sum(self.sizes) / sum(self._batch_sizes), index == count - 1

    def on_train_start(self, device: torch.device, dtype: torch.dtype) -> None:
        self.to(device, memory_format=torch.channels_last).train()  # type: ignore[call-overload]
        if (device.type, dtype) == ("cpu", torch.bfloat16):
            multiply_small_maps(self.model)

    def compile_model(self, device: torch.device) -> None:
        self.model.backbone.compile()

    def lr_factor(self, name: str) -> float:
        """What the schedule's learning rate is multiplied by for the parameter of this name."""
        return 1.0

    def on_step_end(self, step: int) -> None:
        """Called after each step of the optimizer, with the number of steps taken."""

    def on_train_end(self, next_losses: Callable[[], Losses], steps: int) -> None:
        """Called after the last step. `next_losses` runs the objective on a further batch."""

    def carried_state(self) -> dict[str, torch.Tensor]:
        """What a stage that starts from this one needs beside the model."""
        return {}

    def _randoms(self, part: int, random: np.random.Generator, each: int = RANDOMS_PER_IMAGE) -> np.ndarray:
        # Drawn for the whole batch, so that an image's view does not depend on how the batch is split.
        return random.random((self._batch_sizes[part], each))[self._rows[part]]

    def _on_device(self, array: np.ndarray) -> torch.Tensor:
        return devices.moved(array, self.model.mean.device)


class ImageObjective(Objective):
    """For a network with one output vector for each whole image."""

    model: Classifier

    def _view(self, batches: list[Batch], part: int, random: np.random.Generator, settings: Augment) -> torch.Tensor:
        """An augmented view of one table's batch, as the network's input."""
        randoms, pixels = self._randoms(part, random), self._on_device(batches[part].pixels)
        with torch.autocast(pixels.device.type, enabled=False):
            return self.model.normalise(augment(pixels, randoms, self.model.description.size, settings))
