"""Brief measurements of the hardware, for the planner."""

import time
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np

from sst_ray import devices, storage
from sst_ray.data.images.load import Canvas, load
from sst_ray.data.streaming.slices import storage_order
from sst_ray.devices import Precision
from sst_ray.models.classifier import Classifier
from sst_ray.models.description import Description
from sst_ray.models.network import Network
from sst_ray.models.spec import ModelSpec
from sst_ray.planning.job import Hardware
from sst_ray.run.inputs import Inputs
from sst_ray.run.run import Run
from sst_ray.runtime.base import TRAINER_START_SECONDS, Runtime
from sst_ray.tasks.dense_predictor import DensePredictor, ScaledImage
from sst_ray.tasks.image_predictor import ImagePredictor

_LEAST_SECONDS, _MOST_IMAGES = 0.4, 2048  # of a measurement
_ORDERED_IMAGES, _DECODED_IMAGES = 20_000, 32


def hardware_of(runtime: Runtime) -> Hardware:
    gives_way = runtime.gpus and runtime.pool_start_seconds
    return Hardware(
        workers=runtime.workers,
        gpus=runtime.gpus,
        cpus=runtime.cpus,
        trainer_start=runtime.train_start_seconds,
        trainer_start_after_pool=TRAINER_START_SECONDS if gives_way else runtime.train_start_seconds,
        pool_start=runtime.pool_start_seconds,
        call_start=runtime.call_start_seconds,
    )


@dataclass
class WorkerThroughput:
    """Each speed is measured once, and once for all trials of a sweep, so that they plan alike."""

    run: Run[Any, Any]
    _known: dict[str, float] = field(default_factory=dict)

    def inference(self, network: Description) -> float:
        measure = partial(inference_rate, network, self.run.settings.precision)
        return self._once(network.model_dump(mode="json"), lambda: self.run.stages.runtime.call(measure))

    def decoding(self, network: Description) -> float:
        return self._once(["decoding", network.read_size], partial(decoding_seconds, self.run.inputs, network))

    def _once(self, about: Any, measure: Callable[[], float]) -> float:
        if (name := storage.digest(about)) not in self._known:
            run = self.run
            self._known[name] = run.context.agreed([about, run.settings.precision, run.stages.runtime.workers], measure)
        return self._known[name]


def untrained(description: Description) -> Network:
    """Speed does not depend on the weights, so none are downloaded."""
    return ModelSpec(description.architecture, "scratch").build(description, 0)


def inference_rate(description: Description, precision: Precision) -> float:
    """Images a second in this process."""
    devices.keep_freed_memory()
    predict, count = _predicting(untrained(description), precision), 4
    while True:
        predict(count if devices.best_device().type != "cpu" else 4)
        start = time.perf_counter()
        predict(count)
        seconds = time.perf_counter() - start
        if seconds > _LEAST_SECONDS or count >= _MOST_IMAGES:
            return count / seconds
        count *= 4 if seconds < _LEAST_SECONDS / 4 else 2


def decoding_seconds(inputs: Inputs, network: Description) -> float:
    """Of one core, for an image of the newest source."""
    source = inputs.stream[-1].rows if inputs.stream else inputs.labeled
    assert source is not None
    first = source.slice(0, _ORDERED_IMAGES)
    rows = first.take(storage_order(first)[:_DECODED_IMAGES])  # neighbours, as a pass over a slice reads them
    load(rows.slice(0, 1), network.read_size)  # opens the file
    start = time.process_time()
    load(rows, network.read_size)
    return (time.process_time() - start) / len(rows)


def _predicting(model: Network, precision: Precision) -> Callable[[int], object]:
    frame = model.description.frame
    if isinstance(frame, Canvas):
        dense, shape = DensePredictor(model, precision), (frame.height, frame.width)
        return lambda count: [dense.labels(ScaledImage(np.zeros((*shape, 3), np.uint8), *shape)) for _ in range(count)]
    assert isinstance(model, Classifier)
    engine, side = ImagePredictor(model, precision), model.description.read_size
    return lambda count: engine(np.zeros((count, side, side, 3), np.uint8))
