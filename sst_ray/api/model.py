"""`load`: a stored model inside the user's own program."""

import os
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from itertools import islice
from typing import Any, NotRequired, TypedDict, TypeVar

import numpy as np
import torch
from PIL import Image, ImageOps

from sst_ray import storage
from sst_ray.data.images.decode import decode_square, to_rgb, to_square
from sst_ray.data.images.depth import to_8_bits
from sst_ray.data.options import ReadOptions, as_in_training
from sst_ray.devices import Precision, check_precision
from sst_ray.errors import InputError, UnreadableImage
from sst_ray.models.classifier import Classifier
from sst_ray.models.store import find_model, load_network
from sst_ray.tasks.dense_predictor import DensePredictor
from sst_ray.tasks.image_predictor import ImagePredictor

_PIXELS_AT_ONCE = 1 << 22
_CHANNEL_COUNTS = (1, 3, 4)
T = TypeVar("T")
_Array = np.ndarray | torch.Tensor


class Prediction(TypedDict):
    label: str | None  # None from a backbone that has no classes
    score: float | None
    unknown: bool  # the image has none of the classes, so its scores are low
    top: dict[str, float]  # the likeliest classes and their scores, best first
    embedding: NotRequired[np.ndarray]


def load(
    model: str | os.PathLike[str], precision: Precision = "fp32", read: ReadOptions | None = None
) -> "Model | PixelModel":
    """The model of a run folder or of the model/ folder in one.

    Images are decoded as they were in training, unless `read` says otherwise.
    """
    check_precision(precision)
    network = load_network(find_model(model))
    options = as_in_training(network.description.decoding, read)
    if isinstance(network, Classifier):
        return Model(ImagePredictor(network, precision), options)
    return PixelModel(DensePredictor(network, precision), options)


class Model:
    def __init__(self, predictor: ImagePredictor, options: ReadOptions) -> None:
        self._predictor, self._options = predictor, options
        self._size, self._framing = predictor.model.description.read_size, predictor.model.description.framing
        self.classes = list(predictor.model.description.classes)

    def predict(self, images: Any, top: int = 1, embeddings: bool = False) -> Any:
        """A `Prediction` for one image, or a list of them for an iterable or a batch of four dimensions.

        An image is a path, a URL, encoded bytes, a PIL image, an array or a tensor.
        """
        predictions = list(self.predict_each(images, top, embeddings))
        return predictions[0] if _is_one(images) else predictions

    def predict_each(self, images: Any, top: int = 1, embeddings: bool = False) -> Iterator[Prediction]:
        """As `predict`, but it reads ahead by only one batch, so `images` may be endless."""
        if not isinstance(top, int) or top < 1:
            raise InputError(f"top={top!r} is not a number of classes. Give a whole number above 0.")
        from_bytes = partial(decode_square, size=self._size, framing=self._framing)
        from_picture = partial(to_square, size=self._size, framing=self._framing)
        squares = (
            _read_one(image, at, self._options, from_bytes, from_picture)
            for at, image in enumerate([images] if _is_one(images) else images)
        )
        while batch := list(islice(squares, int(np.clip(_PIXELS_AT_ONCE // self._size**2, 1, 256)))):
            outputs = self._predictor(pixels := np.stack(batch))
            unknown, all_scores = self._predictor.flag_unknown(pixels, outputs)
            labels = self._predictor.task.labels(all_scores) if self.classes else None
            for place, (scores, embedding) in enumerate(zip(all_scores, outputs.embeddings, strict=True)):
                best = {self.classes[at]: float(scores[at]) for at in np.argsort(-scores, kind="stable")[:top]}
                label, score = (labels[0][place].as_py(), float(labels[1][place])) if labels else (None, None)
                prediction = Prediction(label=label, score=score, unknown=bool(unknown[place]), top=best)
                if embeddings or not self.classes:
                    prediction["embedding"] = embedding
                yield prediction


class PixelModel:
    def __init__(self, predictor: DensePredictor, options: ReadOptions) -> None:
        self._predictor, self._options = predictor, options
        self.classes = list(predictor.description.classes)

    def predict(self, images: Any, tile: bool = False) -> Any:
        """For each image, at its own size: places in `classes` (height, width), or unit normals (height, width, 3)."""
        predictions = list(self.predict_each(images, tile))
        return predictions[0] if _is_one(images) else predictions

    def predict_each(self, images: Any, tile: bool = False) -> Iterator[np.ndarray]:
        predictor = self._predictor
        for at, image in enumerate([images] if _is_one(images) else images):
            scaled = _read_one(
                image,
                at,
                self._options,
                partial(predictor.read, tile=tile),
                lambda picture: predictor.scaled(picture, picture.size, tile),
            )
            labels = predictor.labels(scaled)
            yield labels if self.classes else predictor.task.targets(torch.from_numpy(labels)).numpy()


def _read_one(
    image: Any, place: int, options: ReadOptions, from_bytes: Callable[..., T], from_picture: Callable[[Image.Image], T]
) -> T:
    name = f"Image {place}"
    if isinstance(image, str | os.PathLike):
        name = storage.absolute(image)
        image = _read(name)
    try:
        if isinstance(image, bytes | bytearray | memoryview):
            return from_bytes(bytes(image), options=options)
        return from_picture(to_rgb(_upright(image, options), options))
    except (UnreadableImage, OSError) as error:  # Pillow decodes an opened file only now
        raise UnreadableImage(f"{name}: {error}") from error


def _is_one(images: Any) -> bool:
    if isinstance(images, np.ndarray) and images.dtype.kind in "OSU":  # a column of paths or images
        return False
    if isinstance(images, _Array):
        return images.ndim != 4
    return isinstance(images, str | bytes | bytearray | memoryview) or not isinstance(images, Iterable)


def _read(url: str) -> bytes:
    if os.path.isdir(url):
        raise InputError(f"{url} is a folder. Give a list of its files, or use sst_ray.predict(model, source, out).")
    with storage.reading(url):
        return storage.read_bytes(url)


def _upright(image: Any, options: ReadOptions) -> Image.Image:
    if isinstance(image, Image.Image):
        return ImageOps.exif_transpose(image)
    if not isinstance(image, _Array):
        raise UnreadableImage(
            f"{type(image).__name__} is not an image. Give a path, a URL, bytes, a PIL image, an array or a tensor."
        )
    values = _channels_last(image)
    if not options.value_range:
        if values.dtype.kind == "f" and values.min() < -0.05 * values.max():
            raise UnreadableImage(
                "it has negative values, as if normalised. The model normalises by itself: give pixels from 0 to 1 or "
                "0 to 255, or load it with read=ReadOptions(value_range=(black, white))."
            )
        if values.dtype.kind in "iu" and values.itemsize > 2 and values.min() >= 0 and values.max() <= 255:
            values = values.astype(np.uint8)  # NumPy's default integers, not a dim image of 12 bits
    planes = [to_8_bits(values[..., :3], options.value_range), to_8_bits(values[..., 3:])]
    return Image.fromarray(np.dstack(planes) if values.shape[2] > 1 else planes[0][..., 0])


def _channels_last(image: _Array) -> np.ndarray:
    """Where either end could be the channels, a tensor has them first and an array last."""
    axes = (2, 0)
    if isinstance(image, torch.Tensor):
        image, axes = (image.float() if image.is_floating_point() else image).numpy(force=True), (0, 2)
    if image.size and image.ndim == 2:
        return image[..., None]
    for axis in axes:
        if image.size and image.ndim == 3 and image.shape[axis] in _CHANNEL_COUNTS:
            return np.moveaxis(image, axis, 2)
    raise UnreadableImage(
        f"its shape is {image.shape}. Give (height, width), or 1, 3 or 4 channels before or after those; "
        "a batch has four dimensions."
    )
