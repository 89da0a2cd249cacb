"""Runs a classifier on batches of pixels, as fast as this machine allows."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import NamedTuple

import numpy as np
import torch

from sst_ray import devices
from sst_ray.models.classifier import Classifier
from sst_ray.models.network import for_inference
from sst_ray.tasks.image_task import ImageTask

Embed = Callable[[torch.Tensor], torch.Tensor]
_UNKNOWN_SCORE = 0.05  # the share of its scores that an image of no class keeps


class BatchOutputs(NamedTuple):
    scores: np.ndarray  # (images, classes)
    embeddings: np.ndarray

    def margins(self) -> np.ndarray:
        """How far each image's best score is ahead of the next."""
        second, best = np.partition(self.scores, -2, axis=1)[:, -2:].T
        return np.asarray(best - second)


class Approximation(NamedTuple):
    """A quicker way to embed, such as in 8 bits. Images whose margin is under `least_margin` are redone exactly."""

    embed: Embed
    least_margin: float = 0


class ImagePredictor:
    def __init__(self, model: Classifier, precision: devices.Precision = "auto") -> None:
        self.task = ImageTask.of(model.description)
        self.device = devices.best_device()
        self.model = model.eval().to(self.device)
        self.dtype = devices.compute_dtype(self.device, precision)
        self.embed: Embed = self._fast_embed()
        self.approximation: Approximation | None = None
        size = model.description.size
        # One stream per core, each with a batch that stays in cache, beats one batch spread over all cores.
        self._threads = torch.get_num_threads() if self.device.type == "cpu" else 1
        pixels_per_batch = 1 << 18 if self.device.type == "cpu" else 1 << 24
        self._batch = max(2, pixels_per_batch // size**2)
        self._streams = ThreadPoolExecutor(self._threads, initializer=devices.core_claimer(self._threads))

    def __call__(self, pixels: np.ndarray) -> BatchOutputs:
        if self.approximation is None:
            return self.outputs(pixels, self.embed)
        outputs = self.outputs(pixels, self.approximation.embed)
        least = self.approximation.least_margin
        if least and (unsure := outputs.margins() < least).any():
            outputs.scores[unsure], outputs.embeddings[unsure] = self.outputs(pixels[unsure], self.embed)
        return outputs

    def flag_unknown(self, pixels: np.ndarray, outputs: BatchOutputs) -> tuple[np.ndarray, np.ndarray]:
        """Marks the images that have no class, and gives the scores with theirs made low."""

        def marks(embeddings: np.ndarray) -> np.ndarray:
            return self.model.is_unknown(torch.from_numpy(embeddings).to(self.device)).cpu().numpy()

        unknown = marks(outputs.embeddings)
        if self.approximation and unknown.any():  # its noise looks like the distance of an unknown image
            unknown[unknown] = marks(self.outputs(pixels[unknown], self.embed).embeddings)
        return unknown, np.where(unknown[:, None], _UNKNOWN_SCORE * outputs.scores, outputs.scores)

    def outputs(self, pixels: np.ndarray, embed: Embed) -> BatchOutputs:
        while True:
            try:
                return self._in_batches(pixels, partial(self._run, embed))
            except torch.OutOfMemoryError:
                if self._batch == 1:
                    raise
                self._batch = max(1, min(self._batch, len(pixels)) // 2)

    def _in_batches(self, pixels: np.ndarray, run: Callable[[np.ndarray], tuple[torch.Tensor, ...]]) -> BatchOutputs:
        count = -(-len(pixels) // self._batch)
        if self._threads > 1 and len(pixels) >= 2 * self._threads:
            torch.set_num_threads(1)
            try:
                batches = np.array_split(pixels, count + -count % self._threads)
                parts = list(self._streams.map(run, batches))
            finally:
                torch.set_num_threads(self._threads)
        else:
            parts = [run(batch) for batch in np.array_split(pixels, count)]
        return BatchOutputs(*(torch.cat(column).cpu().numpy() for column in zip(*parts, strict=True)))

    @torch.inference_mode()
    def _run(self, embed: Embed, pixels: np.ndarray) -> tuple[torch.Tensor, torch.Tensor]:
        embeddings = embed(self.model.prepare(devices.moved(pixels, self.device)))
        return self.task.scores(self.model.head(embeddings) / self.model.description.temperature), embeddings

    def _fast_embed(self) -> Embed:
        fast = for_inference(self.model, self.dtype)
        return lambda inputs: fast.embed(inputs.to(self.dtype)).float()
