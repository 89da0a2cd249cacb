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

from benchmarks.speed.model_alone import DTYPE
from benchmarks.speed.timing import Pass, fastest, rate_of
from benchmarks.speed.workloads import ALONE, ARCHITECTURE, LEARNING_RATE, PLAIN, Workload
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
        return F.cross_entropy(F.interpolate(self.network.maps(images)[0], masks.shape[1:], mode="bilinear"), masks)


class Files(Dataset):
    def __init__(self, paths, read) -> None:
        self.paths, self.read = paths, read

    def __len__(self) -> int:
        return len(self.paths)

    def __getitem__(self, at: int):
        return self.read(self.paths[at])


def prepare(workload: Workload, folder: str) -> tuple[int, dict[str, Pass]]:
    """The best number of loader workers, and passes of the peer as written and of its tuned model alone."""
    plain, tuned = (
        {"barlow": Barlow, "segment": Segmentation}[workload.task](workload, folder).train() for _ in range(2)
    )
    tuned.to(memory_format=torch.channels_last)

    def loader(workers: int, count: int) -> DataLoader:
        return DataLoader(Files(workload.paths(count), plain.example), workload.batch, True, num_workers=workers)

    workers, as_written = fastest(
        lambda workers, count: rate_of(_steps(plain, loader(workers, count))),
        (0, workload.cores),
        workload.images[PLAIN],
    )
    ready = [
        [part.contiguous(memory_format=torch.channels_last) if part.ndim == 4 else part for part in batch]
        for batch in loader(0, workload.images[ALONE])
    ]
    return workers, {PLAIN: as_written, ALONE: lambda: rate_of(_steps(tuned, ready, DTYPE, fused=True))}


def _steps(model: nn.Module, batches, dtype: torch.dtype = torch.float32, fused: bool | None = None):
    optimizer = torch.optim.AdamW(model.parameters(), LEARNING_RATE, fused=fused)
    for batch in batches:
        with torch.autocast("cpu", dtype, enabled=dtype != torch.float32):
            loss = model(*batch)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        yield len(batch[0])
