"""The cores and bandwidth that feed GPUs at 224 px, from this machine's rate of decoding."""

import math
import time
from pathlib import Path

import sst_ray
from sst_ray.data.images.load import load
from sst_ray.data.sources.source import list_source

_GPU_RATES = {"ResNet-50": 2_470, "ResNet-18": 10_000}  # published for training on one A100
_SIDE = 224


def measure(data: Path, scratch: Path, share: float) -> list[list[str]]:
    photos = data / "imagenet-photos"
    sst_ray.pack(photos, scratch / "packed")
    lines = [["Images", "Model", "Cores, 8 GPUs", "Gbit/s from the store", "Cores, 64 GPUs", "Gbit/s from the store"]]
    for name, source in (("full size", photos), ("packed", scratch / "packed")):
        rows, passes = list_source(str(source)).rows, []
        for _ in range(5):
            start = time.process_time()
            load(rows, _SIDE)
            passes.append(len(rows) / (time.process_time() - start))
        rate, size = sorted(passes)[2], sum(rows["size"].to_pylist()) / len(rows)
        for model, each in _GPU_RATES.items():
            needs = [(f"{math.ceil(gpus * each / rate):,}", f"{gpus * each * size * 8e-9:,.0f}") for gpus in (8, 64)]
            lines.append([f"{name}: {size / 1e3:.0f} kB, {rate:,.0f} a second a core", model, *needs[0], *needs[1]])
    return lines
