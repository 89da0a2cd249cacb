"""A dense network's predictions at each image's own size: written as files, or compared with the truth."""

import io
from collections.abc import Iterator
from functools import partial

import numpy as np
import pyarrow as pa
from PIL import Image
from PIL.PngImagePlugin import PngInfo

from sst_ray import storage
from sst_ray.data.images.load import read_each
from sst_ray.data.rows import targets_of
from sst_ray.data.sources.names import without_ending
from sst_ray.tasks.dense_predictor import DensePredictor

_MAKER = "sst-ray predict"
_DIGEST = "sst-ray pixels"


def file_name(key: str) -> str:
    return f"{without_ending(key)}.png"


def is_unchanged_prediction(url: str) -> bool:
    """An editor may keep a PNG's notes, so one of them is the digest of the pixels as they were written."""
    content = storage.read_bytes(url)
    try:
        with Image.open(io.BytesIO(content), formats=["PNG"]) as picture:
            return _DIGEST in picture.info and picture.info[_DIGEST] == _digest(picture)
    except (OSError, SyntaxError, ValueError, Image.DecompressionBombError):
        return False


def _digest(picture: Image.Image) -> str:
    return storage.digest_bytes(picture.tobytes())


def write(predictor: DensePredictor, rows: pa.Table, folder: str, tile: bool, causes: dict[int, str]) -> None:
    for at, image in read_each(rows, partial(predictor.read, tile=tile), causes):
        picture, notes = predictor.encoding.picture(predictor.labels(image)), PngInfo()
        notes.add_text("Software", _MAKER)
        notes.add_text(_DIGEST, _digest(picture))
        picture.save(png := io.BytesIO(), "PNG", compress_level=3, pnginfo=notes)
        storage.write_bytes(f"{folder}/{file_name(rows['key'][at].as_py())}", png.getvalue())


def statistics(predictor: DensePredictor, rows: pa.Table, tile: bool, causes: dict[int, str]) -> np.ndarray:
    """One row of sums for each image, from which the task's metrics follow."""
    sums = np.zeros((len(rows), predictor.task.statistics_length))
    for at, image in read_each(rows, partial(predictor.read, tile=tile), causes):
        for truth in _truth(predictor, rows, at, causes):
            for region, outputs in predictor.outputs(image):
                sums[at] += predictor.task.statistics(outputs, truth[region])
    return sums


def _truth(predictor: DensePredictor, rows: pa.Table, at: int, causes: dict[int, str]) -> Iterator[np.ndarray]:
    failed: dict[int, str] = {}
    yield from (truth for _, truth in read_each(targets_of(rows.slice(at, 1)), predictor.encoding.read, failed))
    if failed:
        causes[at] = failed[0]
