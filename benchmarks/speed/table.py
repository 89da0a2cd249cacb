"""The results as Markdown, each beside its target."""

import platform
import re
import statistics
from importlib.metadata import version
from pathlib import Path

from benchmarks.speed.contest import Result
from benchmarks.speed.model_alone import DTYPE
from benchmarks.speed.workloads import ALONE, OURS, PLAIN, STOCK, WITH_PFR

_TASKS = {
    "decode": "Read and decode",
    "label": "Labelling",
    "train": "Training",
    "barlow": "Barlow Twins",
    "segment": "Segmentation",
}
_DECODE_TARGETS = {64: 3, 224: 2}  # times stock Ray
_STOCK_TARGET, _ALONE_TARGET = 2, 0.9  # the lower of the two counts
_FIXED_TARGET_SECONDS = 45
_PEERS = (STOCK, PLAIN, ALONE)


def hardware() -> str:
    info = Path("/proc/cpuinfo")
    found = re.search(r"model name\s*: (.+)", info.read_text()) if info.exists() else None
    versions = ", ".join(f"{name} {version(name)}" for name in ("torch", "ray"))
    precision = str(DTYPE).removeprefix("torch.")
    return f"{found[1] if found else platform.machine()}; {versions}; sst-ray and the model alone in {precision}."


def rate_tables(results: list[Result]) -> str:
    first = results[0]
    rates = [["Images a second", OURS, *_PEERS, "DataLoader workers"]]
    ratios = [["sst-ray divided by", *_PEERS, "Target", "Result"]]
    for result in results:
        title = f"{_TASKS[result.workload.task]}, {result.workload.size} px"
        cells = [_spread(result.rates.get(name, []), ",.0f") for name in (OURS, *_PEERS)]
        rates.append([title, *cells, str(result.loader_workers)])
        ratios.append([title, *(_spread(_ratios(result, peer), ".2f") for peer in _PEERS), *_verdict(result)])
    heading = (
        f"{first.workload.cores} cores, ResNet-18. Median (least to most) of {len(first.rates[OURS])} interleaved "
        "passes, without the first and last eighth of each."
    )
    added = [[100 * (ratio - 1) for ratio in _ratios(result, WITH_PFR)] for result in results]
    pfr = [
        f"PFR adds {_spread(shares, '.0f')} percent to a step; the target is at most 35." for shares in added if shares
    ]
    return "\n\n".join([heading, _markdown(ratios), _markdown(rates), *pfr])


def fixed_cost_table(seconds: float) -> str:
    row = ["One round, one step a stage, one run", f"{seconds:.1f} s", f"under {_FIXED_TARGET_SECONDS} s"]
    return _markdown([["Fixed cost", OURS, "Target", "Result"], [*row, _met(seconds < _FIXED_TARGET_SECONDS)]])


def _ratios(result: Result, peer: str) -> list[float]:
    """Within each repeat, so that a slow spell of the machine cancels out."""
    return [mine / theirs for mine, theirs in zip(result.rates[OURS], result.rates.get(peer, []), strict=False)]


def _verdict(result: Result) -> tuple[str, str]:
    if result.workload.task == "decode":
        targets = {STOCK: _DECODE_TARGETS[result.workload.size]}
    else:
        targets = {STOCK if STOCK in result.rates else PLAIN: _STOCK_TARGET, ALONE: _ALONE_TARGET}
    met = any(statistics.median(_ratios(result, peer)) >= least for peer, least in targets.items())
    return " or ".join(f"{least}x {peer}" for peer, least in targets.items()), _met(met)


def _met(met: bool) -> str:
    return "met" if met else "**missed**"


def _spread(values: list[float], style: str) -> str:
    if not values:
        return ""
    return f"{statistics.median(values):{style}} ({min(values):{style}} to {max(values):{style}})"


def _markdown(rows: list[list[str]]) -> str:
    return "\n".join(f"| {' | '.join(row)} |" for row in [rows[0], ["---"] * len(rows[0]), *rows[1:]])
