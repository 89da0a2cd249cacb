"""The model, transforms and steps of the peers, as PyTorch's tutorials write them."""

from collections.abc import Callable, Iterable, Iterator

import timm
import torch
import torch.nn.functional as F
from torch import nn
from torch.fx.experimental.optimization import fuse
from torchvision import transforms

from benchmarks.speed.workloads import ARCHITECTURE, CLASSES, LEARNING_RATE, Workload
from sst_ray import devices
from sst_ray.config.schedule import Augment

DTYPE = devices.compute_dtype(torch.device("cpu"))
MEAN, STD = timm.data.IMAGENET_DEFAULT_MEAN, timm.data.IMAGENET_DEFAULT_STD


def new_model() -> nn.Module:
    return timm.create_model(ARCHITECTURE, num_classes=len(CLASSES))


def tuned_for_labels(model: nn.Module) -> nn.Module:
    return fuse(model.eval()).to(DTYPE, memory_format=torch.channels_last)


def transform_for(workload: Workload) -> Callable:
    """The geometry comes first, on 8-bit pixels, which is the faster order."""
    size = workload.size
    if workload.task == "train":
        geometry = [transforms.RandomResizedCrop(size, (Augment().least_area, 1)), transforms.RandomHorizontalFlip()]
    else:
        geometry = [transforms.Resize(size), transforms.CenterCrop(size)]
    return transforms.Compose([*geometry, transforms.ToTensor(), transforms.Normalize(MEAN, STD)])


@torch.inference_mode()
def label(model: nn.Module, images: torch.Tensor) -> torch.Tensor:
    return model(images).argmax(1)


def train_steps(
    model: nn.Module,
    batches: Iterable[tuple[torch.Tensor, torch.Tensor]],
    dtype: torch.dtype = torch.float32,
    fused: bool | None = None,
) -> Iterator[int]:
    """Yields the size of each batch once it has been learnt."""
    optimizer = torch.optim.AdamW(model.parameters(), LEARNING_RATE, fused=fused)
    for images, targets in batches:
        with torch.autocast("cpu", dtype, enabled=dtype != torch.float32):
            loss = F.cross_entropy(model(images), targets)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        yield len(images)
