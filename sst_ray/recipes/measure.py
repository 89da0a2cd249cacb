"""Brief measurements of the hardware, for planning."""

import math
import time
from collections.abc import Callable
from dataclasses import replace
from functools import partial

import numpy as np

from sst_ray import devices
from sst_ray.data.images.load import Canvas
from sst_ray.devices import Precision
from sst_ray.models.classifier import Classifier
from sst_ray.models.description import Description
from sst_ray.models.network import Network
from sst_ray.models.origins import Origin
from sst_ray.models.store import load_network, model_folder
from sst_ray.run.run import BaseRun
from sst_ray.tasks.dense_predictor import DensePredictor, ScaledImage
from sst_ray.tasks.image_predictor import ImagePredictor

STEP_COST = 3.5  # a training step, in forward passes
_ENOUGH_FROM_SCRATCH = 1_000_000  # images


def inference_rate(run: BaseRun, model: str, workers: int | None = None) -> float:
    """The images a second that this many workers, or all, can run a model over."""
    measure = partial(_stored_models_rate, model_folder(run.store, model), run.settings.precision)
    network = run.description(model).model_dump(mode="json", exclude={"temperature"})
    rate = run.phase.decide(f"rate of {model}", lambda: run.agreed(network, lambda: run.runtime.call(measure)))
    return rate * (workers or run.phase.decide("workers", lambda: run.runtime.workers))


def affordable_from_scratch(run: BaseRun, describe: Callable[[Origin], Description]) -> Origin:
    """A network that cannot see enough images learns less than a smaller one that can."""
    fine, small = (Origin.of(run.settings.model, "scratch", default) for default in ("resnet18", "resnet10t"))
    origins = [fine, replace(fine, coarse=True), replace(small, coarse=True)]

    def is_affordable(origin: Origin) -> bool:
        model = run.new_model(origin, describe(origin), run.settings.seed)
        return (run.phase.budget or math.inf) * inference_rate(run, model) / STEP_COST > _ENOUGH_FROM_SCRATCH

    return origins[run.phase.decide("network", lambda: next((at for at in (0, 1) if is_affordable(origins[at])), 2))]


def _stored_models_rate(folder: str, precision: Precision) -> float:
    return rate_here(load_network(folder), precision)


def rate_here(model: Network, precision: Precision) -> float:
    devices.keep_freed_memory()
    predict, count = _predicting(model, precision), 4
    while True:
        predict(count if devices.best_device().type != "cpu" else 4)
        start = time.perf_counter()
        predict(count)
        seconds = time.perf_counter() - start
        if seconds > 0.4 or count >= 2048:
            return count / seconds
        count *= 4 if seconds < 0.1 else 2


def _predicting(model: Network, precision: Precision) -> Callable[[int], object]:
    frame = model.description.frame
    if isinstance(frame, Canvas):
        painter, shape = DensePredictor(model, precision), (frame.height, frame.width)
        return lambda count: [
            painter.labels(ScaledImage(np.zeros((*shape, 3), np.uint8), *shape)) for _ in range(count)
        ]
    assert isinstance(model, Classifier)
    engine, side = ImagePredictor(model, precision), model.description.read_size
    return lambda count: engine(np.zeros((count, side, side, 3), np.uint8))
