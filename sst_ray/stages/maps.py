"""A pixel model's predictions at each image's own size: written as files, or compared with the truth."""

import io
from collections.abc import Iterator
from functools import partial

import numpy as np
import pyarrow as pa
from PIL.PngImagePlugin import PngInfo

from sst_ray import storage
from sst_ray.data.load import read_each
from sst_ray.data.names import without_ending
from sst_ray.data.ranges import read_range
from sst_ray.data.rows import targets_of
from sst_ray.tasks.painter import Painter

_MAKER = "sst-ray predict"


def file_name(key: str) -> str:
    return f"{without_ending(key)}.png"


def is_prediction(url: str) -> bool:
    return _MAKER.encode() in read_range(url, 0, 2048)


def write(painter: Painter, rows: pa.Table, folder: str, tile: bool, causes: dict[int, str]) -> None:
    notes = PngInfo()
    notes.add_text("Software", _MAKER)
    for at, photo in read_each(rows, partial(painter.read, tile=tile), causes):
        painter.encoding.picture(painter.labels(photo)).save(
            png := io.BytesIO(), "PNG", compress_level=3, pnginfo=notes
        )
        storage.write_bytes(f"{folder}/{file_name(rows['key'][at].as_py())}", png.getvalue())


def tallies(painter: Painter, rows: pa.Table, tile: bool, causes: dict[int, str]) -> np.ndarray:
    """One row of sums for each image, from which the task's metrics follow."""
    sums = np.zeros((len(rows), painter.task.tally_length))
    for at, photo in read_each(rows, partial(painter.read, tile=tile), causes):
        for truth in _truth(painter, rows, at, causes):
            for region, outputs in painter.outputs(photo):
                sums[at] += painter.task.tally(outputs, truth[region])
    return sums


def _truth(painter: Painter, rows: pa.Table, at: int, causes: dict[int, str]) -> Iterator[np.ndarray]:
    failed: dict[int, str] = {}
    yield from (truth for _, truth in read_each(targets_of(rows.slice(at, 1)), painter.encoding.read, failed))
    if failed:
        causes[at] = failed[0]
