"""The wall time of whole processes, with their imports and Ray's start and end."""

import compileall
import os
import shutil
import subprocess
import sys
import time
from pathlib import Path

import sst_ray
from benchmarks.speed.workloads import STOCK, Workload

_SST_RAY = (sys.executable, "-m", "sst_ray")
MANY_FILES = 96_000
_STOCK_SHARES = (48, 12)  # stock Ray labels these fractions of the files


def seconds_of(*command: object) -> float:
    start = time.perf_counter()
    ended = subprocess.run([str(word) for word in command], capture_output=True, text=True)
    if ended.returncode:
        raise SystemExit(f"{command} failed:\n{ended.stderr}")
    return time.perf_counter() - start


def fixed_costs(data: Path, scratch: Path, repeats: int) -> dict[str, list[float]]:
    """Runs that have next to nothing to compute: one step a stage, and 200 images a set."""

    def run(*streams: str) -> float:
        shutil.rmtree(scratch / "rounds", ignore_errors=True)
        flags = [word for name in streams for word in ("--unlabeled", data / "eurosat" / name)]
        flags += ["--labeled", data / "eurosat/labeled-0", "--set", "supervised.steps=1", "--set", "pretrain.steps=1"]
        return seconds_of(*_SST_RAY, "train", "--out", scratch / "rounds", *flags)

    pairs = [(run("labeled-1"), run("labeled-1", "labeled-2")) for _ in range(repeats)]
    return {"one": [one for one, _ in pairs], "further": [two - one for one, two in pairs]}


def one_image(model: str, workload: Workload, scratch: Path, repeats: int) -> list[float]:
    """The seconds over importing torch and timm."""
    compileall.compile_dir(Path(sst_ray.__file__).parent, quiet=1)  # as pip has done for torch, and would for this
    command = *_SST_RAY, "predict", model, workload.paths(1)[0], "--out", scratch / "one.csv"
    imports = sys.executable, "-c", "import os, torch, timm; os._exit(0)"
    return [seconds_of(*command) - seconds_of(*imports) for _ in range(repeats)]


def many_files(model: str, workload: Workload, scratch: Path, count: int) -> dict[str, float]:
    """Stock Ray would take many minutes, so its time is on the line through two shorter runs."""
    paths = workload.paths(workload.images[STOCK])
    for folder, files in (("many", count), *((f"stock-{share}", count // share) for share in _STOCK_SHARES)):
        os.makedirs(scratch / folder)
        for number in range(files):
            os.link(paths[number % len(paths)], scratch / folder / f"{number:06}.jpg")
    ours = seconds_of(*_SST_RAY, "predict", model, scratch / "many", "--workers", 1, "--out", scratch / "many.csv")
    script = sys.executable, "-m", "benchmarks.speed.stock_ray"
    short, long = (seconds_of(*script, scratch / f"stock-{share}", scratch / "stock.csv") for share in _STOCK_SHARES)
    few, more = (1 / share for share in _STOCK_SHARES)
    return {"ours": ours, "stock": short + (long - short) * (1 - few) / (more - few)}
