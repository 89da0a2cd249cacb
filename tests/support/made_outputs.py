"""Photos, models and programs for the tests of what a run gives its user."""

import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import torch
from PIL import Image

from sst_ray.models.classifier import Classifier
from sst_ray.models.description import Description
from sst_ray.models.network import make_backbone
from sst_ray.models.store import save_model

CLASSES = ["<script>alert(1)</script>", "=1+1", "café"]
KINDS = {
    "plain": {"architecture": "test_efficientnet", "read_size": 72, "crop": 0.875, "size": 64},
    "stem": {"architecture": "test_resnet", "read_size": 32, "size": 32, "stem_stride": 1, "framing": "whole"},
    "taps": {"architecture": "test_vit", "read_size": 40, "size": 64, "taps": [1, 3, 5], "framing": "whole"},
}


def photo(width, height, seed):
    """Blotches with grain, so that a shifted crop or another filter changes the pixels."""
    random = np.random.default_rng(seed)
    blotches = Image.fromarray(random.integers(0, 200, (5, 5, 3), np.uint8)).resize((width, height))
    return Image.fromarray(np.asarray(blotches) + random.integers(0, 56, (height, width, 3), np.uint8))


def make_model(folder, **fields):
    """Random weights, with a head scaled so that scores differ between photos without reaching 0 or 1."""
    torch.manual_seed(0)
    description = Description(classes=CLASSES, mean=(0.5, 0.4, 0.3), std=(0.2, 0.3, 0.25), temperature=1.7, **fields)
    model = Classifier(description, make_backbone(description))
    side = description.read_size
    inputs = model.prepare(torch.tensor(np.stack([photo(side, side, seed) for seed in range(8)])))
    with torch.no_grad():
        for module in model.modules():
            if isinstance(module, torch.nn.BatchNorm2d):
                module.momentum = 1
                module.weight.fill_(1)
        model.train()(inputs)
        logits = model.eval()(inputs) - model.head.bias
        scale = 2 / logits.std(0).mean()
        model.head.weight *= scale
        model.head.bias.copy_(-scale * logits.mean(0))
    save_model(model, str(folder))
    return folder


def documented_program(heading):
    page = (Path(__file__).parents[2] / "docs/models.md").read_text()
    return re.search(rf"^#+ {heading}\n.*?```python\n(.*?)```", page, re.S | re.M)[1]


def run_python(program, *arguments, without=(), cwd=None):
    """The output of a program in a new process, where importing any of `without` fails."""
    barred = f"import sys; sys.modules.update(dict.fromkeys({list(without)}))\n"
    command = [sys.executable, "-c", barred + program, *map(str, arguments)]
    done = subprocess.run(command, cwd=cwd, capture_output=True, text=True, timeout=120)
    assert done.returncode == 0, done.stderr
    return done.stdout
