"""A ResNet-18 that has really learned EuroSAT, as whether 8 bits are faithful depends on the weights."""

import functools
from pathlib import Path

import pyarrow.parquet as pq

import sst_ray
from sst_ray.engine import int8


@functools.cache
def eurosat_model(data: Path, scratch: Path) -> str:
    sets = {"labeled": "labeled-0", "val": "labeled-2", "unlabeled": "labeled-1"}
    sets = {flag: data / "eurosat" / name for flag, name in sets.items()}
    schedules = {"supervised": {"steps": 120, "batch": 32}, "rounds": [{"pretrain": {"steps": 1}, "finetune": None}]}
    summary = sst_ray.train(**sets, **schedules, out=scratch / "eurosat", inline=True)
    return summary["model"]


def cost_of_8_bits(data: Path, scratch: Path) -> str:
    """`predict` with its trial of 8 bits forced, against fp32, on EuroSAT's test images."""
    model, is_worth_trying, tables = eurosat_model(data, scratch), int8.is_worth_trying, []
    int8.is_worth_trying = lambda *_: True
    try:
        for precision in (None, "fp32"):
            sst_ray.predict(model, data / "eurosat/test", scratch / "labels.parquet", precision=precision)
            tables.append(pq.read_table(scratch / "labels.parquet").to_pylist())
    finally:
        int8.is_worth_trying = is_worth_trying
    fast, exact = (sum(row["label"] in row["key"] for row in rows) / len(rows) for rows in tables)
    same = [one["label"] == other["label"] for one, other in zip(*tables, strict=True) if other["score"] > 0.8]
    return (
        f"On {len(tables[0]):,} test images, the fast path scores {fast:.2%} and fp32 {exact:.2%}. They agree on "
        f"{sum(same) / len(same):.2%} of the {len(same):,} labels that fp32 scores over 0.8."
    )
