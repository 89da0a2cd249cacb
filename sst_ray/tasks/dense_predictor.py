"""Runs a dense network on one image of any size, in bounded memory."""

import itertools
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import torch
from PIL import Image

from sst_ray import devices
from sst_ray.data.images.decode import decode_sized
from sst_ray.data.images.load import Canvas
from sst_ray.data.options import ReadOptions
from sst_ray.models.dense import DenseNetwork, PixelNet
from sst_ray.models.network import Network, for_inference
from sst_ray.tasks.dense_task import DenseTask

_VALUES_AT_ONCE = 1 << 24
Region = tuple[slice, slice]


class ScaledImage(NamedTuple):
    pixels: np.ndarray  # at the model's scale
    height: int  # of the file
    width: int


class DensePredictor:
    def __init__(self, model: Network, precision: devices.Precision = "auto") -> None:
        description, frame = model.description, model.description.frame
        assert isinstance(model, DenseNetwork) and isinstance(frame, Canvas)
        self.description, self.encoding, self.task = description, frame.encoding, DenseTask.of(description)
        self._device = devices.best_device()
        self._dtype = devices.compute_dtype(self._device, precision)
        self._model = for_inference(model.to(self._device), self._dtype)
        self._tile = max(frame.height, frame.width)
        self._points = _VALUES_AT_ONCE // (8192 if isinstance(model, PixelNet) else 8 + 2 * model.output_count)

    def read(self, content: bytes, options: ReadOptions, tile: bool = False) -> ScaledImage:
        decoded, size = decode_sized(content, None if tile else 2 * self.description.read_size, options)
        return self.scaled(decoded, size, tile)

    def scaled(self, image: Image.Image, size: tuple[int, int], tile: bool = False) -> ScaledImage:
        """An image is taken to show as much as a labelled one did or, with `tile`, to have pixels of the same size."""
        assert self.description.label_shape
        scale = self.description.read_size / min(self.description.label_shape if tile else size)
        scale = min(scale, max(1, 64 * self._tile / max(size)))  # a thin strip is not enlarged without end
        width, height = (max(8, round(side * scale)) for side in size)
        return ScaledImage(np.array(image.resize((width, height), Image.Resampling.BILINEAR)), size[1], size[0])

    def labels(self, image: ScaledImage) -> np.ndarray:
        """uint8 class numbers, or normals as RGB."""
        labels = np.empty((image.height, image.width, self.encoding.channels), np.uint8)
        for region, outputs in self.outputs(image):
            labels[region] = np.atleast_3d(self.task.labels(outputs))
        return labels if self.encoding.channels > 1 else labels[..., 0]

    @torch.inference_mode()
    def outputs(self, image: ScaledImage) -> Iterator[tuple[Region, torch.Tensor]]:
        """The network's outputs (rows, columns, outputs) for regions that cover the file's pixels once."""
        downs, acrosses = map(self._spans, image.pixels.shape[:2], (image.height, image.width))
        for (top, rows, ys), (left, columns, xs) in itertools.product(downs, acrosses):
            window = torch.from_numpy(image.pixels[top, left]).to(self._device).permute(2, 0, 1)[None].float()
            with self._autocast():
                maps = [part.float() for part in self._model.feature_maps(window)]
            band = max(1, self._points // len(xs))
            for first in range(0, len(ys), band):
                points = torch.stack(torch.meshgrid(xs, ys[first : first + band], indexing="xy"), 2)
                with self._autocast():
                    outputs = self._model.outputs_at(maps, points.view(1, -1, 2))
                start = rows.start + first
                yield (slice(start, start + len(points)), columns), outputs.reshape(*points.shape[:2], -1)

    def _autocast(self) -> torch.autocast:
        return torch.autocast(self._device.type, self._dtype, enabled=self._dtype != torch.float32)

    def _spans(self, scaled: int, own: int) -> list[tuple[slice, slice, torch.Tensor]]:
        """Along one side: each window of the scaled image, the file's pixels that it labels, and their places."""
        count = 1 if scaled <= 1.5 * self._tile else -(-scaled * 4 // (3 * self._tile))
        length, spans = scaled if count == 1 else self._tile, []
        for first, end in itertools.pairwise(sorted({own * number // count for number in range(count + 1)})):
            start = int(np.clip(round((first + end) / 2 * scaled / own - length / 2), 0, scaled - length))
            centres = (torch.arange(first, end, device=self._device) + 0.5) * scaled / own
            spans.append((slice(start, start + length), slice(first, end), (centres - start) * 2 / length - 1))
        return spans
