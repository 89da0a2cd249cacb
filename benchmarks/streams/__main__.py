import argparse
import json
import multiprocessing
import os
from collections import defaultdict
from functools import partial
from pathlib import Path

import numpy as np

from benchmarks.speed.markdown import markdown
from benchmarks.streams.embeddings import data_set
from benchmarks.streams.grid import cases_of, run_case
from benchmarks.streams.peers import PEERS

CLASSES = {"EuroSAT": 10, "NEU": 6, "tiles": 5, "CIFAR-100": 20, "Omniglot": 30, "Tiny ImageNet": 10}
METHODS = ["Baseline", *PEERS, "auto", "All labels"]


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
