"""Embeds labelled sources once, with the default teacher."""

from functools import cache
from pathlib import Path
from typing import NamedTuple

import numpy as np
import safetensors.torch
import torch

from sst_ray.data.images.load import load, typical_side
from sst_ray.data.options import ReadOptions
from sst_ray.data.rows import counts, split
from sst_ray.data.sources.source import list_source
from sst_ray.data.streaming import shots
from sst_ray.engine.int8 import try_int8
from sst_ray.models.spec import ModelSpec
from sst_ray.tasks.image_predictor import ImagePredictor
from sst_ray.tasks.targets import class_numbers

TAPS = [3, 5, 7, 9, 10, 11]


class DataSet(NamedTuple):
    embeddings: torch.Tensor
    truth: np.ndarray


def _listed(source: str):
    """The sample data's `truth.csv` has the classes of the folder `unlabeled` beside it."""
    options = ReadOptions(image_folder=f"{Path(source).parent}/unlabeled" if source.endswith(".csv") else None)
    return list_source(source, None, options, "labeled").rows


def embedded(folder: Path, name: str, sources: list[str], size: int, most_a_class: int) -> DataSet:
    """From `folder`, where it is stored on first use."""
    file = folder / f"{name}-{size}px.safetensors"
    if not file.exists():
        tables = [shots.draw(_listed(source), most_a_class, 0)[0] for source in sources]
        classes = sorted({label for rows in tables for label in counts(rows["label"])})
        spec = ModelSpec.of("dinov2-small", "pretrained")
        description = spec.describe(classes, typical_side(tables[0]), size).model_copy(update={"taps": TAPS})
        predictor = ImagePredictor(spec.build(description, 0))
        try_int8(predictor, load(tables[0].slice(0, 20), description.square).pixels, for_labels=False)
        pieces = (piece for rows in tables for piece in split(rows, 256))
        found = np.concatenate([predictor(load(piece, description.square).pixels).embeddings for piece in pieces])
        truth = np.concatenate([class_numbers(rows, classes) for rows in tables])
        folder.mkdir(parents=True, exist_ok=True)
        safetensors.torch.save_file(
            {"embeddings": torch.from_numpy(found).half(), "truth": torch.from_numpy(truth)}, file
        )
    stored = safetensors.torch.load_file(file)
    return DataSet(stored["embeddings"], stored["truth"].numpy())


@cache
def data_set(name: str, store: Path, data: Path, eurosat: Path, omniglot: Path) -> DataSet:
    def with_truth(folder):
        return [data / folder / part for part in ("labeled", "truth.csv", "test")]

    sources, size, most = {
        "EuroSAT": ([eurosat], 112, 900),
        "NEU": (with_truth("neu"), 112, 1000),
        "tiles": (with_truth("tiles"), 224, 1000),
        "CIFAR-100": ([data / "cifar100/train.parquet"], 112, 200),
        "Omniglot": ([omniglot], 112, 20),
        "Tiny ImageNet": ([data / "imagenet-small"], 112, 80),
        "photos": ([data / "imagenet-small"], 224, 8),
    }[name]
    found = embedded(store, name, [str(source.resolve()) for source in sources], size, most)
    kept = found.truth >= (50 if name == "CIFAR-100" else 0)  # constants were chosen on its first classes
    return DataSet(found.embeddings[kept], found.truth[kept])
