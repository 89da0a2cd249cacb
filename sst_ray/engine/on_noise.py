"""A few steps of the real training loop on random pixels, to learn their time or their need for memory."""

import itertools
import math
import tempfile
import time
from dataclasses import replace

import numpy as np

from sst_ray.data.streaming.batches import Batch
from sst_ray.devices import Precision
from sst_ray.engine.loop import Loop
from sst_ray.methods.objective import Setup
from sst_ray.methods.registry import OBJECTIVES


def train_on_noise(
    objective: str, setup: Setup, shapes: list[tuple[int, int, int]], steps: int, precision: Precision
) -> list[float]:
    """The time at which each step ended. `shapes` are those of each table's images. It changes `setup.model`."""
    random, schedule = np.random.default_rng(0), setup.schedule.but(lr=1e-6, seconds=None)
    batches = [
        Batch(random.integers(256, size=(count, *shape), dtype=np.uint8), np.zeros(count, int), np.ones(count, bool))
        for count, shape in zip(setup.sizes, shapes, strict=True)
    ]
    ends: list[float] = []
    with tempfile.TemporaryDirectory() as folder:
        module = OBJECTIVES[objective](replace(setup, schedule=schedule))
        loop = Loop(module, schedule, steps, 0, f"{folder}/none", math.inf, precision)
        loop.run(lambda step: itertools.repeat(batches), lambda _: ends.append(time.perf_counter()))
    return ends
