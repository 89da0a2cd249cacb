"""Self-training and continual learning on Ray. Names are imported on first use, so that `sst-ray --help` is quick."""

import importlib
from typing import Any

_HOMES = {
    "train": "sst_ray.api.runs",
    "distill": "sst_ray.api.runs",
    "continual": "sst_ray.api.runs",
    "sweep": "sst_ray.api.sweep",
    "demo": "sst_ray.api.demo",
    "smoke": "sst_ray.api.smoke",
    "predict": "sst_ray.api.predict",
    "evaluate": "sst_ray.api.predict",
    "load": "sst_ray.api.model",
    "export": "sst_ray.api.export",
    "report": "sst_ray.api.report",
    "pack": "sst_ray.api.pack",
    "check": "sst_ray.api.check",
    "read_image": "sst_ray.data.images.decode",
    "InputError": "sst_ray.errors",
    "RunError": "sst_ray.errors",
}
__all__ = list(_HOMES)


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'sst_ray' has no attribute {name!r}")
    return getattr(importlib.import_module(_HOMES[name]), name)
