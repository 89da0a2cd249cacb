"""What a pretrained ResNet-18 forgets of CIFAR-100 while it adapts to EuroSAT: `python -m benchmarks.forgetting`.

The number of steps is fixed, so a busy machine gives the same figures. Stages are kept in the output folder.
"""

import argparse
from pathlib import Path

import numpy as np

import sst_ray


def adapt(data, out, method, seed, changes):
    """The CIFAR-100 probe before and after, then the EuroSAT probe before and after."""
    summary = sst_ray.continual(
        task=data / "eurosat/unlabeled",
        probe_train=data / "cifar100/train.parquet",
        probe_test=data / "cifar100/test.parquet",
        probe_shots=60,
        transfer={"eurosat": {"train": data / "eurosat/labeled-0", "test": data / "eurosat/test"}},
        schedule={"steps": 200, "batch": 64},
        method=method,
        seed=seed,
        out=out / f"{method}-{seed}",
        inline=True,
        set=changes,
    )
    start, final = (summary[role]["metrics"] for role in ("start", "final"))
    return start["accuracy"], final["accuracy"], start["transfer"]["eurosat"], final["transfer"]["eurosat"]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("methods", nargs="*", default=["ft", "pfr"])
    parser.add_argument("--seeds", nargs="+", type=int, default=[0, 1, 2])
    parser.add_argument("--data", type=Path, default=Path("../shared/data"))
    parser.add_argument("--out", type=Path, default=Path("runs/forgetting"))
    parser.add_argument("--set", action="append", default=[], metavar="KEY.PATH=VALUE")
    options = parser.parse_args()
    print("| Method | CIFAR-100 before | after | forgotten | EuroSAT before | after |\n" + "|---" * 6 + "|")
    for method in options.methods:
        found = (
            100 * np.array([adapt(options.data, options.out, method, seed, options.set) for seed in options.seeds]).T
        )
        columns = [*found[:2], found[0] - found[1], *found[2:]]
        print(f"| {method} | " + " | ".join(f"{c.mean():.1f} ({c.min():.1f} to {c.max():.1f})" for c in columns) + " |")


if __name__ == "__main__":
    main()
