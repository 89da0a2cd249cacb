import argparse
import json
import multiprocessing
import os
from collections import defaultdict
from functools import cache, partial
from pathlib import Path

import numpy as np
import torch

from benchmarks.speed.markdown import markdown
from benchmarks.streams.embeddings import DataSet, embedded
from benchmarks.streams.grid import Case, accuracies, cases_of
from benchmarks.streams.peers import PEERS

CLASSES = {"EuroSAT": 10, "NEU": 6, "tiles": 5, "CIFAR-100": 20, "Omniglot": 30, "Tiny ImageNet": 10}
METHODS = ["Baseline", *PEERS, "auto", "All labels"]


@cache
def data_set(name: str, store: Path, data: Path, eurosat: Path, omniglot: Path) -> DataSet:
    def with_truth(folder):
        return [data / folder / part for part in ("labeled", "truth.csv", "test")]

    sources, size, most = {
        "EuroSAT": ([eurosat], 112, 900),
        "NEU": (with_truth("neu"), 112, 1000),
        "tiles": (with_truth("tiles"), 224, 1000),
        "CIFAR-100": ([data / "cifar100/train.parquet"], 112, 200),
        "Omniglot": ([omniglot], 112, 20),
        "Tiny ImageNet": ([data / "imagenet-small"], 112, 80),
        "photos": ([data / "imagenet-small"], 224, 8),
    }[name]
    found = embedded(store, name, [str(source.resolve()) for source in sources], size, most)
    kept = found.truth >= (50 if name == "CIFAR-100" else 0)  # constants were chosen on its first classes
    return DataSet(found.embeddings[kept], found.truth[kept])


def run_case(load, case: Case):
    torch.set_num_threads(1)
    unrelated = load({"Tiny ImageNet": "EuroSAT", "tiles": "photos"}.get(case.data, "Tiny ImageNet"))
    return accuracies(case, load(case.data), unrelated.embeddings)


def table(title, groups):
    lines = [[title, "Cases", *METHODS, "Balanced gain", "Losses", "Covered"]]
    for name, results in groups.items():
        column = {key: np.array([each[key] for each in results], float) for key in results[0]}
        losses, covered = (column["auto"] < column["Baseline"] - 0.02).sum(), column["covered"]
        means = [f"{100 * column[method].mean():.1f}" for method in METHODS]
        ending = (
            f"{100 * column['balanced gain'].mean():+.1f}",
            f"{np.nansum(covered):.0f} of {np.isfinite(covered).sum()}",
        )
        lines.append([str(name), str(len(results)), *means, ending[0], str(losses), ending[1]])
    return markdown(lines)


def main() -> None:
    os.environ["OMP_NUM_THREADS"] = "1"  # for the pool's processes
    parser = argparse.ArgumentParser()
    parser.add_argument("--data", type=Path, required=True, help="the sample data")
    parser.add_argument("--eurosat", type=Path, required=True, help="all of EuroSAT, in class folders")
    parser.add_argument(
        "--omniglot", type=Path, required=True, help="an alphabet of Omniglot with 30 characters or more"
    )
    parser.add_argument("--store", type=Path, default=Path("embeddings"), help="for the embeddings and cases.json")
    parser.add_argument("--draws", type=int, default=2)
    given = parser.parse_args()
    load = partial(data_set, store=given.store, data=given.data, eurosat=given.eurosat, omniglot=given.omniglot)
    cases = [case for name, classes in CLASSES.items() for case in cases_of(name, load(name), classes, given.draws)]
    load("photos")
    with multiprocessing.get_context("spawn").Pool() as pool:
        results = pool.map(partial(run_case, load), cases, chunksize=1)
    (given.store / "cases.json").write_text(json.dumps(list(zip(cases, results, strict=True)), default=float))
    for field in ("data", "stream", "labels"):
        groups = defaultdict(list)
        for case, result in zip(cases, results, strict=True):
            groups[getattr(case, field)].append(result)
        print(table(field.title(), groups | {"All": results}), end="\n\n")


if __name__ == "__main__":
    main()
