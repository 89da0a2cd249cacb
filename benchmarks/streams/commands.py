"""Whole `train` commands on uneven, open and web streams: `python -m benchmarks.streams.commands [TASK ...]`.

All runs but those on tiles share an index, so only the first on a stream pays for embedding it. They stop at the head.
"""

import argparse
import csv
import json
import subprocess
import sys
import time
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pyarrow.parquet as pq

import sst_ray
from benchmarks.speed.markdown import markdown

# The classes of CIFAR-100 that have a relative among those of Tiny ImageNet, going by their names.
RELATIVES = """aquarium_fish bear bee beetle bottle bridge bus butterfly camel cattle chair chimpanzee cockroach
elephant keyboard lamp lawn_mower lion lobster mountain mushroom orange plate sea snail snake spider streetcar
sweet_pepper table telephone tractor train""".split()  # noqa: SIM905
_TEST, _POOL = 150, 210  # of each class's shuffled files: the test ones come first, and the stream starts at the second

Files = dict[str, list[Path]]


class Task(NamedTuple):
    labeled: Files
    stream: Files
    test: Files
    web: bool = False  # Tiny ImageNet is in the stream too


def shuffled_classes(folder: Path) -> Files:
    random = np.random.default_rng(0)
    return {each.name: list(random.permutation(sorted(each.iterdir()))) for each in sorted(folder.iterdir())}


def eurosat(given, draw, labels, sizes, classes=10, with_others=False, web=False) -> Task:
    files = shuffled_classes(given.eurosat)
    order = np.random.default_rng(draw).permutation(list(files))
    own, start = order[:classes], _TEST + 20 * draw
    counts = dict(zip(order, np.broadcast_to(sizes, 10), strict=True))
    return Task(
        {name: files[name][start : start + labels] for name in own},
        {name: files[name][_POOL : _POOL + counts[name]] for name in (order if with_others else own)},
        {name: files[name][:_TEST] for name in own},
        web,
    )


def tiles(given, draw) -> Task:
    """The first draw is the sample data's own. The others take their labels from its stream."""
    folder = given.data / "tiles"
    labeled, stream = shuffled_classes(folder / "labeled"), {}
    for key, name in list(csv.reader((folder / "truth.csv").read_text().splitlines()))[1:]:
        stream.setdefault(name, []).append(folder / "unlabeled" / key)
    for name in labeled if draw else []:
        pool = list(np.random.default_rng(draw).permutation(labeled[name] + stream[name]))
        labeled[name], stream[name] = pool[:10], pool[10:]
    return Task(labeled, stream, shuffled_classes(folder / "test"))


def cifar(given, draw) -> Task:
    for part in ("train", "test"):
        if not (folder := given.out / "cifar" / part).exists():
            table = pq.read_table(given.data / f"cifar100/{part}.parquet")
            features = json.loads(table.schema.metadata[b"huggingface"])["info"]["features"]
            column, names = next((key, value["names"]) for key, value in features.items() if "names" in value)
            image = next(key for key, value in features.items() if value["_type"] == "Image")
            for number, row in enumerate(table.to_pylist()):
                if (name := names[row[column]]) in RELATIVES:
                    (folder / name).mkdir(parents=True, exist_ok=True)
                    (folder / name / f"{number}.jpg").write_bytes(row[image]["bytes"])
    train, test = (shuffled_classes(given.out / "cifar" / part) for part in ("train", "test"))
    labeled = {name: files[4 * draw : 4 * draw + 4] for name, files in train.items()}
    return Task(labeled, {}, {name: files[:60] for name, files in test.items()}, web=True)


TASKS = {
    "even-20": lambda given, draw: eurosat(given, draw, 20, 800),
    "even-4": lambda given, draw: eurosat(given, draw, 4, 800),
    "uneven": lambda given, draw: eurosat(given, draw, 20, np.geomspace(800, 8, 10).round().astype(int)),
    "open": lambda given, draw: eurosat(given, draw, 20, 800, classes=5, with_others=True),
    "open-filtered": lambda given, draw: eurosat(given, draw, 20, 800, classes=5),
    "tiles": tiles,
    "needles": lambda given, draw: eurosat(given, draw, 4, 200, web=True),
    "needles-alone": lambda given, draw: eurosat(given, draw, 4, 200),
    "web": cifar,
}


def measured(given, name: str, draw: int) -> list[float]:
    """Accuracy with the classes mixed as in the stream, and balanced accuracy, before and after; and the seconds."""
    task, out = TASKS[name](given, draw), given.out / f"{name}-{draw}"
    if (result := out.with_suffix(".json")).exists():
        return json.loads(result.read_text())
    index = out.with_suffix(".index") if name == "tiles" else given.out / "index"
    command = [sys.executable, "-m", "sst_ray", "train", "--index", index, "--set=auto.student=none"]
    command += ["--time", "20m" if task.web else "10m", *["--inline"] * given.inline]
    for flag, files in zip(("labeled", "unlabeled", "test"), task, strict=False):
        if files:
            lines = [f"{file},{label}\n" for label, own in files.items() for file in own]
            (listed := given.out / f"{name}-{draw}-{flag}.csv").write_text("".join(["file,label\n", *lines]))
            command += [f"--{flag}", listed]
    start = time.time()
    subprocess.run([*command, *["--unlabeled", given.web] * task.web, "--out", out], check=True, stdout=sys.stderr)
    seconds, classes = time.time() - start, sorted(task.labeled)
    mix = np.array([len(task.stream.get(each, [0])) for each in classes], float)
    summary, found = json.loads((out / "summary.json").read_text()), []
    for role in ("baseline", "final"):
        metrics = summary[role]["metrics"]
        is_even = mix.min() == mix.max()
        recalls = None if is_even else _recalls(out / "stages" / summary[role]["key"], task.test, classes)
        found += [metrics["accuracy"] if is_even else float(recalls @ mix / mix.sum()), metrics["balanced_accuracy"]]
    result.write_text(json.dumps([*found, seconds]))
    return [*found, seconds]


def _recalls(folder: Path, test: Files, classes: list[str]) -> np.ndarray:
    model = sst_ray.load(folder, precision="auto")
    return np.array([np.mean([each["label"] == name for each in model.predict(test[name])]) for name in classes])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tasks", nargs="*", default=list(TASKS), help=", ".join(TASKS))
    for name, meaning in {
        "data": "the sample data",
        "eurosat": "all of EuroSAT",
        "web": "Tiny ImageNet's train",
    }.items():
        parser.add_argument(f"--{name}", type=lambda text: Path(text).resolve(), required=True, help=meaning)
    parser.add_argument("--out", type=lambda text: Path(text).resolve(), default="runs/streams")
    parser.add_argument("--draws", type=int, default=3)
    parser.add_argument("--inline", action="store_true")
    given = parser.parse_args()
    given.out.mkdir(parents=True, exist_ok=True)
    lines = [["Task", "Baseline", "balanced", "Delivered", "balanced", "Gain in each draw", "Longest"]]
    for name in given.tasks:
        found = np.array([measured(given, name, draw) for draw in range(given.draws)])
        gains = ", ".join(f"{100 * gain:+.1f}" for gain in found[:, 2] - found[:, 0])
        lines.append([name, *(f"{mean:.1%}" for mean in found[:, :4].mean(0)), gains, f"{found[:, 4].max():.0f} s"])
    print(markdown(lines))


if __name__ == "__main__":
    main()
