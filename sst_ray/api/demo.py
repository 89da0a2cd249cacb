"""`demo`: the whole job on scikit-learn's copy of the UCI handwritten digits (Alpaydin and Kaynak, 1998)."""

import io
import os
from typing import Any

import numpy as np
from PIL import Image

from sst_ray import storage
from sst_ray.api.runs import train
from sst_ray.run.folder import claimed

_LABELS_PER_DIGIT = 5
_TEST_IMAGES = 500


def demo(out: str | os.PathLike[str] = "runs/demo", started: float | None = None) -> dict[str, Any]:
    """Trains a small network from scratch on 50 labelled digits and 1,247 unlabelled ones."""
    data = f"{storage.absolute(out)}/digits"
    with claimed(storage.absolute(out), "train", []):
        _write_digits(data)
    sources: dict[str, Any] = {name: f"{data}/{name}" for name in ("labeled", "unlabeled", "test")}
    return train(**sources, out=out, init="scratch", model="test_resnet", time="150s", started=started)


def _write_digits(folder: str) -> None:
    from sklearn.datasets import load_digits

    digits = load_digits()
    order = np.random.default_rng(0).permutation(len(digits.target))
    test, rest = order[:_TEST_IMAGES], order[_TEST_IMAGES:]
    labeled = np.concatenate([rest[digits.target[rest] == digit][:_LABELS_PER_DIGIT] for digit in range(10)])
    for name, numbers in (("labeled", labeled), ("unlabeled", np.setdiff1d(rest, labeled)), ("test", test)):
        for number in numbers:
            url = f"{folder}/{name}/{'' if name == 'unlabeled' else f'{digits.target[number]}/'}{number:04}.png"
            if not storage.exists(url):  # a file written again would count as edited, and the run would start over
                png = io.BytesIO()
                Image.fromarray((digits.images[number] * 255 / 16).astype(np.uint8)).save(png, "PNG")
                storage.write_bytes(url, png.getvalue())
