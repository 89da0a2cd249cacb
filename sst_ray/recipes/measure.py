"""Brief measurements of the hardware, for planning."""

import time
from functools import partial

import numpy as np

from sst_ray.devices import Precision
from sst_ray.recipes.run import Run
from sst_ray.stages.predict import Predictor
from sst_ray.stages.stage import model_folder


def inference_rate(run: Run, model: str, workers: int | None = None) -> float:
    """The images a second that this many workers, or all, can run a model over."""
    measure = partial(_one_workers_rate, model_folder(run.store, model), run.settings.precision)
    rate = run.phase.decide(f"rate of {model}", lambda: run.runtime.call(measure))
    return rate * (workers or run.phase.decide("workers", lambda: run.runtime.workers))


def _one_workers_rate(folder: str, precision: Precision) -> float:
    engine = Predictor(folder, precision).engine
    side, count = engine.model.description.read_size, 4
    while True:
        pixels = np.zeros((count, side, side, 3), np.uint8)
        engine(pixels[: count if engine.device.type != "cpu" else 4])
        start = time.perf_counter()
        engine(pixels)
        seconds = time.perf_counter() - start
        if seconds > 0.4 or count >= 2048:
            return count / seconds
        count *= 4 if seconds < 0.1 else 2
