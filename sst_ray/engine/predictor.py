"""One model, loaded once, that turns pieces of a source into tables."""

from collections.abc import Callable
from functools import cached_property
from typing import Literal, NamedTuple

import numpy as np
import pyarrow as pa

from sst_ray.data import large
from sst_ray.data.images.load import Frame, Loaded, Signed, load
from sst_ray.devices import Precision, keep_freed_memory
from sst_ray.engine import int8, maps
from sst_ray.models.description import Description
from sst_ray.models.store import load_model, load_network
from sst_ray.tasks.dense_predictor import DensePredictor
from sst_ray.tasks.dense_task import STATISTICS
from sst_ray.tasks.image_predictor import ImagePredictor
from sst_ray.tasks.targets import matrix_column, with_columns

View = Literal["", "flip", "turn"]
VIEWS: dict[str, Callable[[np.ndarray], np.ndarray]] = {
    "": lambda pixels: pixels,
    "flip": lambda pixels: pixels[:, :, ::-1].copy(),
    "turn": lambda pixels: np.rot90(pixels, axes=(1, 2)).copy(),
}


class Outputs(NamedTuple):
    """What is kept for each image."""

    top: int = 1  # the number of classes whose scores are kept
    signature: bool = False  # by which copies are found
    embedding: bool = False
    view: View = ""
    statistics: bool = False  # of a pixel task: how the prediction compares with the row's target
    maps: str | None = None  # of a pixel task: the folder to write predictions to
    tile: bool = False
    unknown: bool = False  # whether the image has no class, which also lowers its scores

    @property
    def identity(self) -> list[object]:
        """As it enters a key. A new field goes at the end, and only where it is set."""
        later = ["unknown"] if self.unknown else []
        return [self.top, self.signature, self.embedding, self.view, self.statistics, self.maps, self.tile, *later]

    def frame(self, description: Description) -> Frame:
        if self.statistics or self.maps:
            return None
        return Signed(description.square) if self.signature else description.square


SCREENING = Outputs(top=0, signature=True)  # needs no model: it finds unreadable images, and copies


class Job(NamedTuple):
    """A sample of all the images to come, and their number, from which a predictor decides whether to use 8 bits."""

    sample: pa.Table
    images: int  # for each predictor

    @classmethod
    def of(cls, rows: pa.Table, predictors: int) -> "Job":
        chosen = np.random.default_rng(0).choice(len(rows), min(len(rows), int8.SAMPLE_IMAGES), replace=False)
        return cls(large.compact(large.take(rows, chosen)), len(rows) // predictors)


class Predictor:
    def __init__(self, folder: str, precision: Precision = "auto", job: Job | None = None) -> None:
        """With a `job`, and the precision left to it, it may compute in 8 bits."""
        keep_freed_memory()
        self.folder, self.precision, self._untried = folder, precision, job if precision == "auto" else None

    @cached_property
    def image_predictor(self) -> ImagePredictor:
        return ImagePredictor(load_model(self.folder), self.precision)

    @cached_property
    def dense_predictor(self) -> DensePredictor:
        return DensePredictor(load_network(self.folder), self.precision)

    def __call__(self, rows: pa.Table, loaded: Loaded, outputs: Outputs) -> pa.Table:
        """`rows` with the outputs added, and a `cause` that is null unless the image was unreadable."""
        causes, extras = dict(loaded.causes), {}
        if outputs.statistics:
            extras[STATISTICS] = matrix_column(maps.statistics(self.dense_predictor, rows, outputs.tile, causes))
        elif outputs.maps:
            maps.write(self.dense_predictor, rows, outputs.maps, outputs.tile, causes)
        elif outputs.top or outputs.embedding:
            if job := self._untried:
                self._untried = None
                self._try_int8(job, loaded, outputs)
            pixels = VIEWS[outputs.view](loaded.pixels)
            scores, embeddings = found = self.image_predictor(pixels)
            if outputs.unknown:
                unknown, scores = self.image_predictor.flag_unknown(pixels, found)
                extras["unknown"] = pa.array(unknown)
            if outputs.top:
                rows = self.image_predictor.task.with_predictions(rows, scores, outputs.top)
            if outputs.embedding:
                extras["embedding"] = matrix_column(embeddings.astype(np.float16))
        if outputs.signature:
            assert loaded.signatures is not None
            extras["signature"] = matrix_column(loaded.signatures)
        return with_columns(rows, cause=pa.array([causes.get(at) for at in range(len(rows))], pa.string()), **extras)

    def _try_int8(self, job: Job, first: Loaded, outputs: Outputs) -> None:
        """The trial of labels compares each image's best class, so it holds only where an image has one."""
        predictor = self.image_predictor
        if predictor.device.type != "cpu":
            return
        if outputs.embedding:  # the plan has counted on it, and a few embeddings show whether they are alike
            sample = job.sample.slice(0, 20)
        elif predictor.task.single_label and int8.is_worth_trying(predictor, first.pixels, job.images):
            sample = job.sample
        else:
            return
        pixels, causes = load(sample, predictor.model.description.square)
        if len(pixels) - len(causes) >= 10:
            int8.try_int8(predictor, np.delete(pixels, list(causes), 0), for_labels=not outputs.embedding)
