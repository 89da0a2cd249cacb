"""Accuracy at equal time: `python -m benchmarks.accuracy [TASK:METHOD ...]`.

Each result is kept in the output folder, so rows can be run one at a time. The table shows all that are there.
"""

import argparse
import json
import os
import subprocess
import sys
import time
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from benchmarks import accuracy_peers as peers
from sst_ray import evaluate
from sst_ray.data.images.load import load, typical_side
from sst_ray.data.rows import counts
from sst_ray.data.sources.source import list_source
from sst_ray.data.streaming import shots
from sst_ray.tasks.targets import class_numbers


@dataclass
class Task:
    labeled: str
    unlabeled: str
    test: str
    seed: int = 0
    shots: int | None = None
    flip: bool = True  # whether the fine-tuned peer may mirror the images


TASKS = {
    **{f"eurosat-{n}": Task(f"eurosat/labeled-{n}", "eurosat/unlabeled", "eurosat/test", n) for n in range(3)},
    "eurosat-unrelated": Task("eurosat/labeled-0", "imagenet-small", "eurosat/test"),
    "eurosat-mixed": Task("eurosat/labeled-0", "{eurosat/unlabeled,imagenet-small}", "eurosat/test"),
    "cifar100": Task("cifar100/train.parquet", "cifar100/train.parquet", "cifar100/test.parquet", shots=10),
    "omniglot": Task("omniglot/labeled", "omniglot/unlabeled", "omniglot/test", flip=False),
}


def _from_pretrained(preset, lr):
    """The preset suited to a short budget: the peer's weights and batch, and a tenth of its rate from scratch."""
    changes = [f"{stage}.{change}" for stage in ("supervised", "pretrain") for change in ("batch=64", f"lr={lr}")]
    return ["--preset", preset, "--model", "resnet18", "--init", "pretrained", *(f"--set={each}" for each in changes)]


# FixMatch learns nothing from the run's baseline, which would take a quarter of its time.
_NO_BASELINE = "--set=supervised.steps=1"

PRESETS = {
    "auto": [],
    "auto-resnet18": ["--model", "resnet18"],
    "auto-scratch": ["--init", "scratch"],
    "paper": ["--preset", "paper", "--model", "resnet18"],
    "fixmatch": ["--preset", "fixmatch", _NO_BASELINE],
    "paper-pretrained": _from_pretrained("paper", 0.01),
    "fixmatch-pretrained": [*_from_pretrained("fixmatch", 0.003), _NO_BASELINE],
}
PEERS = ("fine-tune", "fine-tune-scratch", "probe")


def run_preset(task, method, data, seconds, out, one_core, with_baseline):
    command = [sys.executable, "-m", "sst_ray", "train", "--time", f"{seconds}s", "--seed", str(task.seed)]
    command += ["--labeled", data / task.labeled, "--unlabeled", data / task.unlabeled, "--out", out, *PRESETS[method]]
    command += [*(["--shots", str(task.shots)] if task.shots else []), *["--inline"] * one_core]
    start = time.time()
    subprocess.run(
        command, check=True, stdout=sys.stderr, env=os.environ | {"OMP_NUM_THREADS": "1"} if one_core else None
    )
    took = time.time() - start
    summary = json.loads((out / "summary.json").read_text())
    final = evaluate(out, data / task.test)
    same = summary["baseline"]["key"] == summary["final"]["key"]
    with_baseline = with_baseline and _NO_BASELINE not in command
    baseline = evaluate(out / "stages" / summary["baseline"]["key"], data / task.test) if with_baseline else {}
    return {
        "accuracy": final["accuracy"],
        "baseline": baseline.get("accuracy"),
        "calibration_error": final["calibration_error"],
        "seconds": took,
    } | {"model": "the baseline" if same else f"{summary['final']['name']}, {summary['final']['architecture']}"}


def run_peer(task, method, data, seconds):
    labeled, test = (list_source(str(data / name), role="labeled").rows for name in (task.labeled, task.test))
    if task.shots:
        labeled = shots.draw(labeled, task.shots, task.seed)[0]
    classes, side = list(counts(labeled["label"])), min(224, typical_side(labeled))
    given = load(labeled, side).pixels, class_numbers(labeled, classes), load(test, side).pixels
    if method == "probe":
        guesses = peers.linear_probe(*given)
    else:
        guesses = peers.fine_tune(*given, seconds, task.seed, task.flip, pretrained=method == "fine-tune")
    return {"accuracy": float(np.mean(guesses == class_numbers(test, classes)))}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("rows", nargs="*", help=f"tasks: {', '.join(TASKS)}; methods: {', '.join([*PRESETS, *PEERS])}")
    parser.add_argument("--data", type=Path, default=Path("../shared/data"))
    parser.add_argument("--out", type=Path, default=Path("runs/accuracy"))
    parser.add_argument("--seconds", type=int, default=600)
    parser.add_argument(
        "--one-core", action="store_true", help="one thread and no Ray, so that rows can run side by side"
    )
    parser.add_argument("--baselines", action="store_true", help="also score each run's own baseline")
    options = parser.parse_args()
    data = options.data.resolve()
    options.out.mkdir(parents=True, exist_ok=True)
    for task, method in (row.split(":") for row in options.rows):
        name = f"{task}.{method}.{options.seconds}s" + " on one core" * options.one_core
        if method in PEERS:
            result = run_peer(TASKS[task], method, data, options.seconds * (1 if options.one_core else os.cpu_count()))
        else:
            result = run_preset(
                TASKS[task], method, data, options.seconds, options.out / name, options.one_core, options.baselines
            )
        (options.out / f"{name}.json").write_text(json.dumps(result))

    print(
        "| Task | Method | Budget | Accuracy | Calibration error | Took | Delivered | Its baseline |\n"
        + "|---" * 8
        + "|"
    )
    for path in sorted(options.out.glob("*.json")):
        result = json.loads(path.read_text())
        cells = [*path.stem.split("."), f"{result['accuracy']:.2%}"]
        if "model" in result:
            cells += [f"{result['calibration_error']:.1%}", f"{result['seconds']:.0f} s", result["model"]]
            cells.append(f"{result['baseline']:.2%}" if result.get("baseline") else "")
        print("| " + " | ".join(cells) + " |")


if __name__ == "__main__":
    main()
