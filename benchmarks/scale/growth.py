"""A whole round on Ray over a stream and over one ten times as long, with a network so small that data is all of it."""

import contextlib
import json
import sys
import time
from pathlib import Path

import psutil

from benchmarks.scale.store import running
from sst_ray.data.sources.source import list_source

_SETTINGS = "supervised.steps=2 pretrain.epochs=1 pretrain.batch=1024 pretrain.shuffle_mb=4 feed_memory_mb=8"


def measure(data: Path, scratch: Path, share: float) -> list[list[str]]:
    lines = [["Stream", "Whole command", "Peak memory of all processes"]]
    for images in (round(100_000 * share), round(1_000_000 * share)):
        stream, out = repeated(data / "eurosat/unlabeled", scratch / f"stream-{images}", images), scratch / str(images)
        command = [sys.executable, "-m", "sst_ray", "train", "--labeled", data / "eurosat/labeled-0", "--out", out]
        command += ["--unlabeled", stream, "--init", "scratch", "--model", "test_resnet", "--size", 8]
        start, peak = time.time(), 0
        with running(*command, *(f"--set={each}" for each in _SETTINGS.split()), stdout=sys.stderr) as driver:
            while driver.poll() is None:
                peak = max(peak, _held_bytes(driver.pid))
                time.sleep(2)
        summary = json.loads((out / "summary.json").read_text())
        assert summary["status"] == "done"
        labelled = next(stage["images"] for stage in summary["stages"] if stage["name"] == "round-1/label")
        lines.append([f"{labelled:,} images", f"{time.time() - start:.0f} s", f"{peak / 1e6:,.0f} MB"])
    return lines


def repeated(source: Path, folder: Path, images: int) -> Path:
    """Links to the source's shards under new names, until they hold about so many images."""
    shards = sorted(source.glob("*.tar"))
    folder.mkdir()
    for number in range(max(1, round(images * len(shards) / len(list_source(str(source)).rows)))):
        (folder / f"shard-{number:05}.tar").symlink_to(shards[number % len(shards)])
    return folder


def _held_bytes(pid: int) -> int:
    """A page that processes share is counted once."""
    total = 0
    with contextlib.suppress(psutil.Error):
        for process in [psutil.Process(pid), *psutil.Process(pid).children(recursive=True)]:
            with contextlib.suppress(psutil.Error):
                total += process.memory_full_info().pss
    return total
