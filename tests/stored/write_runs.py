"""Writes one tiny run of each kind with the sst_ray on the path, and packs them with their images and outputs.

    python tests/stored/write_runs.py tests/stored/format-N.tar.xz

A run holds the paths of its sources, so the archive is written and opened in the same folder, `home(archive)`.
"""

import io
import json
import os
import shutil
import sys
import tarfile
from pathlib import Path

import numpy as np
import onnxruntime
import safetensors.torch
import torch
import yaml
from PIL import Image

import sst_ray

COLOURS = {"blue": (40, 60, 200), "green": (50, 190, 60), "red": (200, 50, 40)}
SHAPE = (24, 36)  # not square, so that a change in how images are framed shows
CHANGE_TIME = 1_700_000_000
LIVE_CHANNELS = 8


def home(archive):
    return Path("/tmp", f"sst-ray-{Path(archive).name.partition('.')[0]}")


def picture(random, colours):
    """`colours` is one colour, or one for each pixel."""
    blotches = np.kron(random.normal(0, 35, (4, 6, 3)), np.ones((6, 6, 1)))
    return Image.fromarray(np.clip(blotches + colours, 0, 255).astype(np.uint8))


def class_folders(folder, each, seed):
    random = np.random.default_rng(seed)
    for name, colour in COLOURS.items():
        (folder / name).mkdir(parents=True)
        for number in range(each):
            picture(random, colour).save(folder / name / f"{number}.png")
    return str(folder)


def masked(folder, count, seed):
    random = np.random.default_rng(seed)
    for name in ("images", "masks"):
        (folder / name).mkdir(parents=True)
    for number in range(count):
        mask = np.kron(random.permutation(6).reshape(2, 3) % 3, np.ones((12, 12))).astype(np.uint8)
        picture(random, np.array(list(COLOURS.values()))[mask]).save(folder / f"images/{number}.png")
        Image.fromarray(mask).save(folder / f"masks/{number}.png")
    return str(folder)


def jobs(root):
    """The keywords of each run, by its name."""
    data, schedule = root / "data", {"steps": 20, "batch": 6, "lr": 0.01}
    common = {"precision": "fp32", "inline": True, "init": str(root / "start/classes")}
    classes = {"labeled": f"{data}/labeled", "unlabeled": [f"{data}/stream"], "test": f"{data}/test", **common}
    soft = {**classes, "preset": "soft", "supervised": schedule, "pretrain": schedule}
    masks = {"labeled": f"{data}/masked", "test": f"{data}/masked-test", "init": str(root / "start/masks")}
    tasks = {"task": [f"{data}/january", f"{data}/february"], "projector_width": 16, "freeze_norms": False}
    found = {
        "classes": soft,
        "auto": {**classes, "time": "60s"},
        "masks": {**soft, **masks, "task": "segment"},
        "continual": {**common, **tasks, "probe_train": f"{data}/labeled", "probe_test": f"{data}/test"},
        "sweep": {"sweep": str(root / "sweep.yaml")},
    }
    found["continual"]["schedule"] = {**schedule, "lr": 0.001}
    return {name: {**job, "out": str(root / "runs" / name)} for name, job in found.items()}


def run(name, job):
    return getattr(sst_ray, name if name in ("continual", "sweep") else "train")(**job)


def outputs(root, name, folder):
    """What `predict`, `eval`, `export` and `report` give for a run, as JSON. `folder` is for their files."""
    model, source = root / "runs" / name, root / "data" / ("masked-test" if name == "masks" else "test")
    found = {"eval": sst_ray.evaluate(model, source), "report": sst_ray.report(model).splitlines()}
    if name == "masks":
        sst_ray.predict(model, source / "images", folder / "masks")
        return found | {"predict": [np.array(Image.open(path)).tolist() for path in sorted(folder.glob("masks/*"))]}
    sst_ray.predict(model, source, folder / "labels.csv")
    rows = [line.split(",")[:3] for line in (folder / "labels.csv").read_text().splitlines()[1:]]
    session = onnxruntime.InferenceSession(sst_ray.export(model, "onnx", folder / "model.onnx"))
    images = np.stack([sst_ray.read_image(source / key) for key, _, _ in rows])
    weights = safetensors.torch.load_file(sst_ray.export(model, "timm", folder / "timm.safetensors"))
    return found | {
        "predict": [row[:2] for row in rows],
        "scores": [float(row[2]) for row in rows],
        "onnx": session.run(None, {"images": images})[0].tolist(),
        "timm": {key: float(value.double().sum()) for key, value in weights.items()},
    }


def write_data(data):
    for seed, (name, each) in enumerate({"labeled": 5, "test": 4, "stream": 12, "january": 5, "february": 5}.items()):
        class_folders(data / name, each, seed)
    masked(data / "masked", 6, 10)
    masked(data / "masked-test", 3, 11)
    for folder in ("stream", "january"):  # copies of test images, of which a later version may find more
        shutil.copy(data / "test/red/0.png", data / folder / "red/copy.png")
        Image.open(data / "test/blue/0.png").resize((12, 12)).save(data / folder / "blue/small.jpg", quality=75)
    for path in data.rglob("*"):
        os.utime(path, (CHANGE_TIME, CHANGE_TIME))


def write_start(root, name, job):
    """A model with few channels that are not zero. Training leaves the others so, and the archive small."""
    one_step = {"steps": 1, "batch": 4}
    changes = {"init": "scratch", "model": "test_resnet", "supervised": one_step, "pretrain": one_step}
    sst_ray.train(**job | changes | {"out": root / "draft"})
    file = shutil.copytree(root / "draft/model", root / "start" / name) / "model.safetensors"
    shutil.rmtree(root / "draft")
    weights = safetensors.torch.load(file.read_bytes())
    for key, value in weights.items():
        if key.endswith(("weight", "bias")):
            live = tuple([slice(LIVE_CHANNELS)] * min(2, value.ndim))
            weights[key] = torch.zeros_like(value)
            weights[key][live] = value[live]
    safetensors.torch.save_file(weights, file)


def write_archive(archive):
    root = home(archive)
    shutil.rmtree(root, ignore_errors=True)
    write_data(root / "data")
    for name in ("classes", "masks"):
        write_start(root, name, jobs(root)[name])
    swept = {key: value for key, value in jobs(root)["classes"].items() if key != "out"}
    sweep = {"command": "train", "settings": swept, "space": {"pretrain.steps": [4, 8]}}
    (root / "sweep.yaml").write_text(yaml.safe_dump(json.loads(json.dumps(sweep))))
    expected = {}
    for name, job in jobs(root).items():
        run(name, job)
        expected[name] = outputs(root, name, root / "outputs" / name)
    shutil.rmtree(root / "outputs")
    (root / "expected.json").write_text(json.dumps(expected))
    for log in root.rglob("ray.log"):
        log.unlink()
    for folder in [*root.rglob("tensorboard"), *root.rglob("tune")]:  # their files name the machine
        shutil.rmtree(folder)
    content = io.BytesIO()
    with tarfile.open(fileobj=content, mode="w:xz", preset=9) as packed:
        packed.add(root, ".")
    Path(archive).write_bytes(content.getvalue())
    shutil.rmtree(root)


if __name__ == "__main__":
    write_archive(sys.argv[1])
