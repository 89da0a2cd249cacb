"""`eval --probe-train`: how good any backbone's features are."""

import tempfile
from typing import Any

from sst_ray import storage
from sst_ray.api.applying import apply_model, as_dicts
from sst_ray.config.continual import ContinualSettings
from sst_ray.config.run import Backend
from sst_ray.data.images.load import typical_side
from sst_ray.data.options import DEFAULTS, ReadOptions, as_in_training
from sst_ray.errors import InputError
from sst_ray.models.spec import ModelSpec
from sst_ray.models.store import find_model, load_description, save_model
from sst_ray.recipes.continual.inputs import read_probe
from sst_ray.recipes.continual.probing import FEATURES, examples, score_features
from sst_ray.run.inputs import Sources


def probe_backbone(
    model: str,
    train: str,
    test: str,
    read: ReadOptions | None,
    workers: int | None,
    address: str | None,
    backend: Backend = "auto",
) -> dict[str, Any]:
    stored = "/" in model or storage.exists(storage.absolute(model))
    if address and not stored:
        raise InputError(f"{model} is built on this machine, where other nodes cannot reach it. Leave out --address.")
    with tempfile.TemporaryDirectory() as scratch:
        folder = find_model(model) if stored else scratch
        options = as_in_training(load_description(folder).decoding, read) if stored else read or DEFAULTS
        settings = ContinualSettings(out=scratch, task=[train], read=options)
        sources = Sources(settings, None)
        probe = read_probe(sources, train, None, test, "--probe-")
        if not stored:
            spec = ModelSpec.of(model, "pretrained")
            save_model(spec.build(spec.describe([], typical_side(probe.train)), 0), folder)
        tables = {}
        for part, rows in probe.parts.items():
            table, skipped = apply_model(
                folder, rows, FEATURES, ["label", "embedding", "signature"], workers, address, backend=backend
            )
            tables[part] = table.drop_null()
            sources.skipped += skipped
    _, record = score_features(*examples(tables, probe.classes), len(probe.classes), settings.probe_lr)
    return {**record["metrics"], "skipped": as_dicts(sources.skipped)}
