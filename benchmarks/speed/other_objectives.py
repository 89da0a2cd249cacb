"""The peers of self-supervised and pixel training: lightly's Barlow Twins example, and a plain segmentation loop."""

import os

import numpy as np
import timm
import torch
import torch.nn.functional as F
from PIL import Image
from torch import nn
from torch.utils.data import DataLoader, Dataset
from torchvision import tv_tensors
from torchvision.transforms import v2

from benchmarks.speed.peer_parts import DTYPE
from benchmarks.speed.timing import Pass, fastest, rate_of
from benchmarks.speed.workloads import ALONE, ARCHITECTURE, LEARNING_RATE, PLAIN, TUNED, Workload
from sst_ray.config.schedule import Augment
from sst_ray.models.store import load_network

os.environ["LIGHTLY_DID_VERSION_CHECK"] = "True"  # or importing it asks its makers' server


class Barlow(nn.Module):
    def __init__(self, workload: Workload, folder: str) -> None:
        from lightly.loss import BarlowTwinsLoss
        from lightly.models.modules import BarlowTwinsProjectionHead
        from lightly.transforms.byol_transform import BYOLTransform, BYOLView1Transform, BYOLView2Transform

        super().__init__()
        self.network = nn.Sequential(
            timm.create_model(ARCHITECTURE, num_classes=0), BarlowTwinsProjectionHead(512, 2048, 2048)
        )
        self.loss = BarlowTwinsLoss()
        views = (kind(input_size=workload.size, gaussian_blur=0.0) for kind in (BYOLView1Transform, BYOLView2Transform))
        self.transform = BYOLTransform(*views)

    def example(self, path: str):
        return self.transform(Image.open(path).convert("RGB"))

    def forward(self, first: torch.Tensor, second: torch.Tensor) -> torch.Tensor:
        return self.loss(self.network(first), self.network(second))


class Segmentation(nn.Module):
    """sst-ray's own network, on crops of the same size."""

    def __init__(self, workload: Workload, folder: str) -> None:
        super().__init__()
        self.network = load_network(folder)
        share = ((1 + Augment().least_area) / 2) ** 0.5
        shape = [round(share * side) for side in self.network.description.frame[:2]]
        self.transform = v2.Compose([v2.RandomResizedCrop(shape, (Augment().least_area, 1)), v2.RandomHorizontalFlip()])

    def example(self, path: str):
        mask = tv_tensors.Mask(np.array(Image.open(path.replace("/images/", "/masks/").replace(".jpg", ".png"))))
        image, mask = self.transform(tv_tensors.Image(Image.open(path).convert("RGB")), mask)
        return image.float(), mask.long()

    def forward(self, images: torch.Tensor, masks: torch.Tensor) -> torch.Tensor:
        return F.cross_entropy(
            F.interpolate(self.network.feature_maps(images)[0], masks.shape[1:], mode="bilinear"), masks
        )


class Files(Dataset):
    def __init__(self, paths, read) -> None:
        self.paths, self.read = paths, read

    def __len__(self) -> int:
        return len(self.paths)

    def __getitem__(self, at: int):
        return self.read(self.paths[at])


def prepare(workload: Workload, folder: str) -> dict[str, Pass]:
    """Passes of the peer as written and tuned, each with its best number of workers, and of its model alone."""
    kind = {"barlow": Barlow, "segment": Segmentation}[workload.task]
    plain, tuned = kind(workload, folder).train(), kind(workload, folder).train().to(memory_format=torch.channels_last)

    def loader(workers: int, count: int) -> DataLoader:
        return DataLoader(Files(workload.paths(count), plain.example), workload.batch, True, num_workers=workers)

    def channels_last(batch: list[torch.Tensor]) -> list[torch.Tensor]:
        return [part.contiguous(memory_format=torch.channels_last) if part.ndim == 4 else part for part in batch]

    ready = list(map(channels_last, loader(0, workload.images[ALONE])))
    peers = {
        PLAIN: lambda *how: rate_of(_steps(plain, loader(*how))),
        TUNED: lambda *how: rate_of(_steps(tuned, map(channels_last, loader(*how)), DTYPE, fused=True)),
    }
    passes = {name: fastest(run, (0, workload.cores), workload.images[name])[1] for name, run in peers.items()}
    return passes | {ALONE: lambda: rate_of(_steps(tuned, ready, DTYPE, fused=True))}


def _steps(model: nn.Module, batches, dtype: torch.dtype = torch.float32, fused: bool | None = None):
    optimizer = torch.optim.AdamW(model.parameters(), LEARNING_RATE, fused=fused)
    for batch in batches:
        with torch.autocast("cpu", dtype, enabled=dtype != torch.float32):
            loss = model(*batch)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        yield len(batch[0])
