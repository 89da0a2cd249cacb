"""Training and labelling on this machine's GPU, beside a tuned DataLoader and the model alone.

It needs no network and no data: the images are generated JPEG files of a photo's size. It also runs on a CPU.
"""

import argparse
import io
import os
import tempfile
import time
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import numpy as np
import timm
import torch
import torch.nn.functional as F
from PIL import Image
from torch.utils.data import DataLoader
from torchvision import datasets, transforms

from benchmarks.speed.markdown import markdown, spread
from benchmarks.speed.timing import rate_of, steady_rate
from sst_ray import devices
from sst_ray.config.schedule import Schedule
from sst_ray.data.sources.source import list_source
from sst_ray.engine.fit import Fit
from sst_ray.engine.predict import pieces_of
from sst_ray.engine.predictor import Outputs, Predictor
from sst_ray.models.spec import ModelSpec
from sst_ray.models.store import model_folder, save_model
from sst_ray.runtime.base import PredictRequest
from sst_ray.runtime.inline import Inline
from sst_ray.tasks.targets import with_hard_targets

DEVICE = devices.best_device()
DTYPE = devices.compute_dtype(DEVICE)
CLASSES, SIZE = ["0", "1"], 224


def write_photos(folder: Path, count: int) -> None:
    random, jpegs = np.random.default_rng(0), []
    for _ in range(16):
        blotches, jpeg = Image.fromarray(random.integers(256, size=(94, 125, 3), dtype=np.uint8)), io.BytesIO()
        blotches.resize((500, 375), Image.Resampling.BICUBIC).save(jpeg, "JPEG", quality=90)
        jpegs.append(jpeg.getvalue())
    for name in CLASSES:
        (folder / name).mkdir(parents=True)
    for number in range(count):
        (folder / CLASSES[number % 2] / f"{number}.jpg").write_bytes(jpegs[number // 2 % len(jpegs)])


def tuned_pass(architecture: str, batches: Iterator, training: bool) -> float:
    model = timm.create_model(architecture, num_classes=len(CLASSES)).to(DEVICE, memory_format=torch.channels_last)
    optimizer = torch.optim.AdamW(model.train(training).parameters(), fused=True)

    def steps() -> Iterator[int]:
        for pixels, targets in batches:
            images = (pixels.to(DEVICE, non_blocking=True).contiguous(memory_format=torch.channels_last) - 114.0) / 58
            with torch.autocast(DEVICE.type, DTYPE, enabled=torch.float32 != DTYPE), torch.set_grad_enabled(training):
                loss = F.cross_entropy(model(images), targets.to(DEVICE, non_blocking=True))
            if training:
                loss.backward()
                optimizer.step()
                optimizer.zero_grad()
            yield len(images)

    marks, images = [], 0
    for step, count in enumerate(steps(), 1):
        images += count
        if step % 4 == 0:  # a time counts only once the device has caught up
            torch.get_device_module(DEVICE).synchronize()
            marks.append((time.perf_counter(), images))
    return steady_rate(marks)


def contenders(architecture: str, scratch: Path, batch: int, training: bool) -> dict:
    store, rows = str(scratch / "stages"), list_source(str(scratch / "photos"), role="labeled").rows
    spec = ModelSpec.of(architecture, "scratch")
    save_model(spec.build(spec.describe(CLASSES, SIZE), 0), model_folder(store, architecture))

    def train(compiled: bool) -> float:
        tables, schedule = [with_hard_targets(rows, CLASSES)], Schedule(epochs=2, batch=batch)
        options = {"name": "fit", "store": store, "seed": time.time_ns(), "compiled": compiled}
        fit = Fit(model=architecture, tables=tables, schedule=schedule, **options)
        fit.store_inputs()
        Inline().train([fit])
        return steady_rate([(point[4], point[0] * batch) for point in fit.record()["curve"]])

    def label() -> float:
        pieces = [PredictRequest(0, piece, Outputs()) for piece in pieces_of(rows, SIZE)]
        predictor = partial(Predictor, model_folder(store, architecture))
        return rate_of(len(table) for _, table in Inline().predict(predictor, SIZE, pieces))

    crop = [transforms.RandomResizedCrop(SIZE, (0.5, 1)), transforms.RandomHorizontalFlip()]
    geometry = crop if training else [transforms.Resize(SIZE), transforms.CenterCrop(SIZE)]
    files = datasets.ImageFolder(scratch / "photos", transforms.Compose([*geometry, transforms.PILToTensor()]))
    loader = DataLoader(files, batch, training, num_workers=os.cpu_count(), pin_memory=DEVICE.type == "cuda")
    ready = [[part.to(DEVICE) for part in next(iter(loader))]] * len(loader)
    ours = {"sst-ray": partial(train, False) if training else label}
    if training and DEVICE.type == "cuda":
        ours["sst-ray with `compile`"] = partial(train, True)
    peers = {"tuned DataLoader": loader, "model alone": ready}
    return ours | {name: partial(tuned_pass, architecture, batches, training) for name, batches in peers.items()}


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.gpu", description=__doc__)
    parser.add_argument("--model", default="resnet18")
    parser.add_argument("--batch", type=int, default=256)
    parser.add_argument("--images", type=int, default=24_576)
    parser.add_argument("--repeats", type=int, default=3)
    options = parser.parse_args()
    torch.backends.cudnn.benchmark = True
    print(f"{torch.cuda.get_device_name() if DEVICE.type == 'cuda' else DEVICE}, {DTYPE}, {os.cpu_count()} cores\n")
    lines = [["", "Images a second", "÷ tuned DataLoader", "÷ model alone"]]
    with tempfile.TemporaryDirectory() as scratch:
        write_photos(Path(scratch, "photos"), options.images)
        for title, training in (("Training", True), ("Labelling", False)):
            passes = contenders(options.model, Path(scratch), options.batch, training)
            rates = dict(
                zip(
                    passes,
                    np.array([[run() for run in passes.values()] for _ in range(options.repeats)]).T,
                    strict=True,
                )
            )
            peers = [rates.pop(name) for name in ("tuned DataLoader", "model alone")]
            for name, own in rates.items():
                ratios = (spread(list(own / peer), ".2f") for peer in peers)
                lines.append([f"{title}, {name}", spread(list(own), ",.0f"), *ratios])
    print(markdown(lines))


if __name__ == "__main__":
    main()
