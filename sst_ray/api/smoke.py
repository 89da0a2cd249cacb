"""`smoke`: tries everything that a long job needs from a cluster, on generated images."""

import io
import os
import uuid
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa
from PIL import Image

from sst_ray import storage
from sst_ray.config.run import Backend
from sst_ray.config.schedule import Schedule
from sst_ray.data.rows import split
from sst_ray.data.sources.source import list_source
from sst_ray.engine.device_check import DeviceCheck
from sst_ray.engine.fit import Fit
from sst_ray.engine.predictor import Outputs, Predictor
from sst_ray.errors import RunError
from sst_ray.models.spec import ModelSpec
from sst_ray.models.store import model_folder, save_model
from sst_ray.reporting.progress import Display
from sst_ray.retries import briefly
from sst_ray.runtime.base import PredictRequest, Runtime
from sst_ray.runtime.start import Placement, open_runtime
from sst_ray.tasks.targets import with_hard_targets

_COLOURS = {"blue": (40, 60, 200), "red": (200, 50, 40)}
_IMAGES_A_CLASS, _SIDE = 16, 32


def smoke(
    out: str | os.PathLike[str], workers: int | None = None, address: str | None = None, backend: Backend = "auto"
) -> dict[str, Any]:
    """Works in a new folder below `out`, and removes it. Raises a `RunError` that says what failed."""
    folder = f"{storage.absolute(out)}/smoke-{uuid.uuid4().hex[:8]}"
    with storage.writing(storage.absolute(out)), briefly():
        rows = _images(f"{folder}/images")
    try:
        with open_runtime(Placement(False, address, workers, backend), folder, Display().say) as runtime:
            nodes = runtime.on_each_node(partial(_reads_and_writes, folder, rows["file"][0].as_py()))
            check, fit = DeviceCheck(name="check", store=folder), _fit(folder, rows, runtime.workers)
            runtime.train([check, fit])
            _label(runtime, model_folder(folder, fit.key), rows)
        return {"nodes": len(nodes), "gpus": runtime.gpus, **(check.record() or {})["found"]}
    finally:
        storage.remove(folder)


def describe(found: dict[str, Any]) -> str:
    rate = found["all_reduce_mb_per_second"]
    lines = [
        f"Storage: all {found['nodes']} nodes can read and write it.",
        *(f"Worker {number}: {device}" for number, device in enumerate(found["devices"])),
        f"Collectives: correct, at {rate:,.0f} MB a second." if rate else "Collectives: one worker needs none.",
        "Training and labelling: a small network learned two colours.",
        "The cluster is ready." if found["gpus"] else "The cluster is ready, but has no GPU: jobs would run on CPUs.",
    ]
    return "\n".join(lines)


def _images(folder: str) -> pa.Table:
    random = np.random.default_rng(0)
    for name, colour in _COLOURS.items():
        for number in range(_IMAGES_A_CLASS):
            pixels, jpeg = random.normal(colour, 20, (_SIDE, _SIDE, 3)).clip(0, 255), io.BytesIO()
            Image.fromarray(pixels.astype(np.uint8)).save(jpeg, "JPEG")
            storage.write_bytes(f"{folder}/{name}/{number}.jpg", jpeg.getvalue())
    return list_source(folder, role="labeled").rows


def _reads_and_writes(folder: str, image: str) -> None:
    try:
        with briefly():
            storage.write_bytes(f"{folder}/nodes/{uuid.uuid4().hex}", storage.read_bytes(image))
    except Exception as error:  # each store's client has its own errors for missing credentials
        raise RunError(f"The node {os.uname().nodename} cannot use {folder}: {error}. Check its access.") from None


def _fit(store: str, rows: pa.Table, workers: int) -> Fit:
    spec = ModelSpec.of("test_resnet", "scratch")
    save_model(spec.build(spec.describe(list(_COLOURS), _SIDE, _SIDE), 0), model_folder(store, "start"))
    schedule = Schedule(steps=40, batch=max(16, 2 * workers), lr=0.01)
    tables = [with_hard_targets(rows, list(_COLOURS))]
    fit = Fit(name="fit", store=store, model="start", tables=tables, schedule=schedule, seed=0)
    fit.store_inputs()
    return fit


def _label(runtime: Runtime, model: str, rows: pa.Table) -> None:
    pieces = [PredictRequest(0, piece, Outputs()) for piece in split(rows, 4)] * -(-runtime.workers // 8)
    for _, table in runtime.predict(partial(Predictor, model), _SIDE, pieces):
        if [key.partition("/")[0] for key in table["key"].to_pylist()] != table["label"].to_pylist():
            raise RunError("A network trained on this cluster cannot tell red from blue. Check the devices' drivers.")
