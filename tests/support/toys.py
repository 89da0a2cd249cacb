"""Small generated jobs: three classes of noisy coloured squares, and a network that trains in a second."""

import io
import json
import tarfile
from pathlib import Path

import numpy as np
import safetensors.torch
import torch
import yaml
from PIL import Image

from sst_ray.models.classifier import Classifier

COLOURS = {"blue": (40, 60, 200), "green": (50, 190, 60), "red": (200, 50, 40)}


def picture(random, name, side=16):
    blotches = np.kron(random.normal(0, 30, (4, 4, 3)), np.ones((side // 4, side // 4, 1)))
    png = io.BytesIO()
    Image.fromarray(np.clip(blotches + COLOURS[name], 0, 255).astype(np.uint8)).save(png, "PNG")
    return png.getvalue()


def class_folders(root: Path, counts, seed):
    random = np.random.default_rng(seed)
    for name, count in zip(COLOURS, counts, strict=True):
        for number in range(count):
            (root / name).mkdir(parents=True, exist_ok=True)
            (root / name / f"{number}.png").write_bytes(picture(random, name))
    return root


def class_tars(root: Path, each, seed):
    random = np.random.default_rng(seed)
    root.mkdir(parents=True, exist_ok=True)
    for name in COLOURS:
        with tarfile.open(root / f"{name}-{seed}.tar", "w") as archive:
            for number in range(each):
                content, member = picture(random, name), tarfile.TarInfo(f"{name}_{number}.png")
                member.size = len(content)
                archive.addfile(member, io.BytesIO(content))
    return root


def toy_job(root: Path, **changes):
    return {
        "labeled": class_folders(root / "labeled", (4, 4, 4), 1),
        "unlabeled": [class_tars(root / "stream", 21, 2)],
        "test": class_folders(root / "test", (4, 4, 3), 3),
        "out": root / "run",
        "preset": "soft",
        "init": "scratch",
        "model": "test_resnet",
        "precision": "fp32",
        "inline": True,
        "supervised": {"steps": 16, "batch": 8, "lr": 0.01},
        "pretrain": {"steps": 24, "batch": 16, "lr": 0.01},
        **changes,
    }


def weights(run):
    return safetensors.torch.load_file(Path(run) / "model" / "model.safetensors")


def stages(summary, reused):
    return [stage["name"] for stage in summary["stages"] if stage["reused"] == reused]


def stage_folder(run, summary, name):
    return Path(run) / "stages" / next(stage["key"] for stage in summary["stages"] if stage["name"] == name)


def continual_job(root: Path, **changes):
    return {
        "data": class_folders(root / "data", (10, 10, 10), 4),
        "split_classes": 2,
        "probe_test": class_folders(root / "probe", (4, 4, 4), 5),
        "out": root / "run",
        "init": "scratch",
        "model": "test_resnet",
        "precision": "fp32",
        "inline": True,
        "projector_width": 16,
        "schedule": {"steps": 4, "batch": 8},
        **changes,
    }


def settings_file(path, job):
    path.write_text(yaml.safe_dump(json.loads(json.dumps(job, default=str)), sort_keys=False))
    return path


def with_room_for(monkeypatch, most):
    """Memory runs out for more images than this in one pass. Gives a list of the refused training passes."""
    embed, refused = Classifier.embed, []

    def limited(self, inputs):
        if len(inputs) > most:
            refused.extend([len(inputs)] * self.training)
            raise torch.OutOfMemoryError
        return embed(self, inputs)

    monkeypatch.setattr(Classifier, "embed", limited)
    return refused
