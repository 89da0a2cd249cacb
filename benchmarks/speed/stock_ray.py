"""Ray as its guides write it: read_images, torchvision row by row, and an fp32 model."""

import math
import sys
from collections.abc import Callable
from pathlib import Path

import numpy as np
import ray.data
import ray.train
import torch
from PIL import Image
from ray.data.datasource.partitioning import Partitioning
from ray.train.torch import TorchTrainer, prepare_model

from benchmarks.speed.peer_parts import DTYPE, label, new_model, train_steps, transform_for, tuned_for_labels
from benchmarks.speed.timing import rate_of
from benchmarks.speed.turns import Turns
from benchmarks.speed.workloads import STOCK, STOCK_TUNED, Workload
from sst_ray import devices
from sst_ray.runtime.cluster import connect, node_resources
from sst_ray.runtime.layout import plan_layout

_BLOCKS = 16  # left to itself, Ray cuts so short a pass into blocks of a few images, which is slower


def decode(workload: Workload) -> float:
    _dataset(workload, 2 * workload.cores * workload.batch).materialize()  # each worker process imports torchvision
    return rate_of(len(batch["image"]) for batch in _dataset(workload).iter_batches(batch_size=None))


def label_images(workload: Workload, name: str) -> float:
    labels = _labelled(_dataset(workload, name=name), workload, tuned=name == STOCK_TUNED)
    return rate_of(len(batch["label"]) for batch in labels.iter_batches(batch_size=None, prefetch_batches=0))


def _labelled(images: ray.data.Dataset, workload: Workload, tuned: bool) -> ray.data.Dataset:
    return images.map_batches(
        _Labeller,
        fn_constructor_args=[tuned],
        batch_size=workload.batch,
        compute=ray.data.ActorPoolStrategy(size=workload.cores),
        num_cpus=0.5,  # with a whole CPU each, the actors would leave none for reading
    )


def fit(workloads: list[Workload], scratch: Path, turns: Turns) -> None:
    """Each request is a workload, and is answered with one epoch."""
    TorchTrainer(
        _train_worker,
        train_loop_config={"turns": turns},
        datasets={workload.name: _dataset(workload) for workload in workloads},
        # sst-ray's waiting worker holds the CPUs that this one would, so both leave the same number for reading.
        scaling_config=ray.train.ScalingConfig(num_workers=1, resources_per_worker={"CPU": 0, "memory": 1 << 20}),
        run_config=ray.train.RunConfig(storage_path=str(scratch / "stock")),
    ).fit()


def _dataset(workload: Workload, most: float = math.inf, name: str = STOCK) -> ray.data.Dataset:
    count = min(most, workload.images[name])
    images = ray.data.read_images(
        workload.paths(count),
        mode="RGB",
        partitioning=Partitioning("dir", base_dir=str(workload.folder), field_names=["class"]),
        shuffle="files" if workload.task == "train" else None,
        override_num_blocks=min(_BLOCKS, math.ceil(count / workload.batch)),
    )
    return images.map(_preprocess, fn_args=[transform_for(workload)])


def _preprocess(row: dict, transform: Callable) -> dict:
    return {"image": transform(Image.fromarray(row["image"])).numpy(), "label": int(row.get("class", 0))}


class _Labeller:
    def __init__(self, tuned: bool) -> None:
        torch.set_num_threads(1)  # there is an actor for each core
        self.model = tuned_for_labels(new_model()) if tuned else new_model().eval()
        self.form = {"dtype": DTYPE, "memory_format": torch.channels_last} if tuned else {}
        if tuned:
            devices.keep_freed_memory()

    def __call__(self, batch: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
        return {"label": label(self.model, torch.as_tensor(batch["image"]).to(**self.form)).numpy()}


def _train_worker(config: dict) -> None:
    model = prepare_model(new_model())

    def epoch(workload: Workload) -> float:
        torch.set_num_threads(workload.cores)
        batches = ray.train.get_dataset_shard(workload.name).iter_torch_batches(batch_size=workload.batch)
        return rate_of(train_steps(model, ((batch["image"], batch["label"]) for batch in batches)))

    config["turns"].serve(epoch)


if __name__ == "__main__":  # labels a folder of 64 px images into CSV files
    with connect(None, None):
        layout = plan_layout(node_resources(), None, local=True)
        tiles = Workload.named("label-64", Path(), layout.threads_each, smoke=False)
        files = ray.data.read_images(sys.argv[1], mode="RGB").map(_preprocess, fn_args=[transform_for(tiles)])
        _labelled(files, tiles, tuned=False).write_csv(sys.argv[2])
