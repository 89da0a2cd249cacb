"""Runs stages in this process."""

from collections.abc import Callable, Generator, Iterator, Sequence
from functools import partial

import pyarrow as pa
import torch

from sst_ray import devices
from sst_ray.data.images.load import Frame, Loaded, load
from sst_ray.engine.predictor import Predictor
from sst_ray.engine.stage import WorkerStage
from sst_ray.runtime.base import PredictRequest, Runtime, T
from sst_ray.threads import map_ahead


def load_in_threads(pieces: list[pa.Table], frame: Frame) -> Iterator[Loaded]:
    threads = 8 if devices.best_device().type != "cpu" else 1  # on a CPU, the model needs the cores
    return map_ahead(partial(load, frame=frame), pieces, threads)


def work_in_process(stages: Sequence[WorkerStage]) -> None:
    for stage in stages:
        stage.work(load_in_threads)


class Inline(Runtime):
    def __init__(self) -> None:
        self.gpus = devices.has_gpu()

    @property
    def cpus(self) -> int:
        return torch.get_num_threads()

    def train(self, stages: Sequence[WorkerStage]) -> None:
        work_in_process(stages)

    def predict(
        self, predictor: Callable[[], Predictor], frame: Frame, pieces: list[PredictRequest]
    ) -> Generator[tuple[int, pa.Table]]:
        model = predictor()
        for piece, loaded in zip(pieces, load_in_threads([piece.rows for piece in pieces], frame), strict=True):
            yield piece.tag, piece.run(model, loaded)

    def call(self, function: Callable[[], T]) -> T:
        return function()
