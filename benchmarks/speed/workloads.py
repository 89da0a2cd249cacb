"""What is timed: the files, the model, and how many images each contender gets."""

import os
import shutil
import tarfile
from dataclasses import dataclass
from pathlib import Path

ARCHITECTURE = "resnet18"
CLASSES = [str(number) for number in range(10)]
LEARNING_RATE = 1e-3
OURS, STOCK, PLAIN, ALONE = "sst-ray", "stock Ray", "plain PyTorch", "model alone"
STOCK_TUNED, TUNED, TIMM = "tuned Ray", "tuned PyTorch", "tuned timm"
WITH_PFR, LATER = "sst-ray with PFR", "sst-ray in later epochs"

_SHARDS = {64: "eurosat/unlabeled", 224: "imagenet-photos"}
_BATCH = {64: 64, 180: 8, 224: 8}
# The slower contenders get fewer images, so that every pass lasts a few seconds.
_IMAGES = {
    ("decode", 64): {OURS: 32768, STOCK: 4096, PLAIN: 4096},
    ("decode", 224): {OURS: 4096, STOCK: 768, PLAIN: 768},
    ("label", 64): {OURS: 16384, STOCK: 1536, PLAIN: 1024, STOCK_TUNED: 2048, TUNED: 2048, TIMM: 2048, ALONE: 2048},
    ("label", 224): {OURS: 2560, STOCK: 128, PLAIN: 96, STOCK_TUNED: 192, TUNED: 192, TIMM: 192, ALONE: 192},
    ("train", 64): {OURS: 2048, STOCK: 512, PLAIN: 512, TUNED: 640, TIMM: 640, ALONE: 640},
    ("train", 224): {OURS: 256, STOCK: 64, PLAIN: 64, TUNED: 64, TIMM: 64, ALONE: 64},
    ("barlow", 64): {OURS: 1536, PLAIN: 384, TUNED: 384, ALONE: 384},
    ("segment", 180): {OURS: 384, PLAIN: 64, TUNED: 96, ALONE: 96},
}
ROWS = [f"{task}-{size}" for task, size in _IMAGES]


@dataclass(frozen=True)
class Workload:
    task: str
    size: int
    batch: int
    images: dict[str, int]  # in one pass of each contender
    folder: Path  # class folders of loose files, read by all
    cores: int

    @classmethod
    def named(cls, row: str, scratch: Path, cores: int, smoke: bool) -> "Workload":
        task, side = row.split("-")
        size = int(side)
        batch, images = _BATCH[size], _IMAGES[task, size]
        if smoke:
            batch, images = 2, dict.fromkeys(images, 16)
        return cls(task, size, batch, images, scratch / f"images-{size}", cores)

    @property
    def name(self) -> str:
        return f"{self.task}-{self.size}"

    def keys(self, count: int) -> list[str]:
        if self.task == "segment":
            return [f"images/{number:06}.jpg" for number in range(count)]
        return [f"{CLASSES[number % len(CLASSES)]}/{number:06}.jpg" for number in range(count)]

    def paths(self, count: int) -> list[str]:
        return [str(self.folder / key) for key in self.keys(count)]

    def write_files(self, data: Path) -> None:
        """Real images in arbitrary classes, repeated until there are enough."""
        paths = self.paths(max(self.images.values()))
        if self.task == "segment":
            for kind, ending in (("images", "jpg"), ("masks", "png")):
                (self.folder / kind).mkdir(parents=True)
                files = sorted((data / "camvid/labeled" / kind).iterdir())
                for number in range(len(paths)):
                    shutil.copy(files[number % len(files)], self.folder / kind / f"{number:06}.{ending}")
            return
        originals = _jpegs(data / _SHARDS[self.size])
        for name in CLASSES:
            (self.folder / name).mkdir(parents=True, exist_ok=True)
        for number, path in enumerate(paths):
            if os.path.exists(path):
                continue
            if number < len(originals):
                Path(path).write_bytes(originals[number])
            else:
                os.link(paths[number % len(originals)], path)


def _jpegs(folder: Path) -> list[bytes]:
    contents = []
    for shard in sorted(folder.glob("*.tar")):
        with tarfile.open(shard) as archive:
            contents += [archive.extractfile(member).read() for member in archive if member.name.endswith(".jpg")]
    if not contents:
        raise SystemExit(f"{folder} holds no tar of JPEG files. Give the sample data's folder with --data.")
    return contents
