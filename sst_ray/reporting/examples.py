"""A pixel task's image, truth and predictions side by side."""

import numpy as np
import pyarrow as pa
from PIL import Image

from sst_ray.data import large
from sst_ray.data.images.encoding import IGNORED, Encoding, normals_as_bytes
from sst_ray.data.images.load import read_each
from sst_ray.data.rows import targets_of
from sst_ray.models.store import load_network
from sst_ray.reporting.thumbnails import data_url
from sst_ray.tasks.dense_predictor import DensePredictor

_COUNT = 5
_LONG_SIDE = 256


def side_by_side(rows: pa.Table, models: dict[str, str]) -> list[dict[str, str]]:
    """Evenly spaced rows, so that they are not chosen for looking good. `models` are folders, by role."""
    rows = large.spaced(rows, _COUNT)
    examples: dict[int, dict[str, str]] = {}
    for role, folder in models.items():
        predictor = DensePredictor(load_network(folder))
        truths = dict(read_each(targets_of(rows), predictor.encoding.read, {}))
        for at, photo in read_each(rows, predictor.read, {}):
            if at not in truths:
                continue
            width, height = (
                max(1, side * _LONG_SIDE // max(photo.width, photo.height)) for side in (photo.width, photo.height)
            )
            truth = normals_as_bytes(truths[at]) if truths[at].ndim == 3 else truths[at]
            pictures = {
                "image": Image.fromarray(photo.pixels).resize((width, height)),
                "truth": _coloured(truth, predictor.encoding).resize((width, height), Image.Resampling.NEAREST),
                role: _coloured(predictor.labels(photo._replace(height=height, width=width)), predictor.encoding),
            }
            examples.setdefault(at, {"key": rows["key"][at].as_py()}).update(
                {name: data_url(p) for name, p in pictures.items()}
            )
    return list(examples.values())


def _coloured(labels: np.ndarray, encoding: Encoding) -> Image.Image:
    """Grey class numbers would all look black, so each gets a hue."""
    if encoding.kind == "normals":
        return Image.fromarray(labels)
    numbers = np.arange(256)
    hue, saturation, value = (150 + numbers * 158) % 256, 200 - numbers % 2 * 70, 240 - numbers % 3 * 45
    colours = np.stack([hue, saturation, value], 1).astype(np.uint8)
    colours[IGNORED] = 0
    return Image.frombytes("HSV", labels.shape[::-1], colours[labels].tobytes()).convert("RGB")
