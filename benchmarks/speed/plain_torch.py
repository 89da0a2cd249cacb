"""ImageFolder with a DataLoader, as written and tuned, and with timm's loader."""

import warnings

import timm.data
import torch
from torch.utils.data import DataLoader, Subset
from torchvision.datasets import ImageFolder

from benchmarks.speed.peer_parts import DTYPE, label, new_model, train_steps, transform_for, tuned_for_labels
from benchmarks.speed.timing import Pass, fastest, rate_of
from benchmarks.speed.workloads import PLAIN, TIMM, TUNED, Workload
from sst_ray.config.schedule import Augment


def prepare(workload: Workload) -> dict[str, Pass]:
    """Each has its best number of loader workers."""
    warnings.filterwarnings("ignore", "This DataLoader will create")  # more workers than cores are tried on purpose
    return {name: _best_pass(workload, name) for name in (PLAIN, TUNED, TIMM) if name in workload.images}


def _best_pass(workload: Workload, name: str) -> Pass:
    folder = ImageFolder(workload.folder, transform_for(workload))
    place = {path: at for at, (path, _) in enumerate(folder.samples)}
    training, tuned, model = workload.task == "train", name != PLAIN, new_model()
    if tuned:
        model = model.to(memory_format=torch.channels_last) if training else tuned_for_labels(model)
    model.train(training)

    def timm_loader(files: Subset, workers: int):
        options = {"scale": (Augment().least_area, 1), "color_jitter": 0, "crop_pct": 1, "persistent_workers": False}
        shape, cpu = (3, workload.size, workload.size), torch.device("cpu")
        loader = timm.data.create_loader(
            files, shape, workload.batch, training, num_workers=workers, device=cpu, **options
        )
        folder.transform = files.transform
        return loader

    def measure(workers: int, count: int) -> float:
        files = Subset(folder, [place[path] for path in workload.paths(count)])
        loader = (
            timm_loader(files, workers)
            if name == TIMM
            else DataLoader(files, workload.batch, training, num_workers=workers)
        )
        if tuned:
            loader = ((images.to(DTYPE, memory_format=torch.channels_last), labels) for images, labels in loader)
        if training:
            return rate_of(train_steps(model, loader, *((DTYPE, True) if tuned else ())))
        if workload.task == "label":
            return rate_of(len(label(model, images)) for images, _ in loader)
        return rate_of(len(images) for images, _ in loader)

    cores = workload.cores
    return fastest(measure, (cores, 2 * cores) if workload.task == "decode" else (0, cores), workload.images[name])[1]
