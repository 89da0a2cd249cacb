"""The results as Markdown, each beside its target."""

import platform
import re
import statistics
from importlib.metadata import version
from pathlib import Path

from benchmarks.speed.contest import Result
from benchmarks.speed.markdown import markdown, spread
from benchmarks.speed.peer_parts import DTYPE
from benchmarks.speed.workloads import ALONE, LATER, OURS, PLAIN, STOCK, STOCK_TUNED, TIMM, TUNED, WITH_PFR

_TASKS = {
    "decode": "Read and decode",
    "label": "Labelling",
    "train": "Training",
    "barlow": "Barlow Twins",
    "segment": "Segmentation",
}
_DECODE_TARGETS, _LATER_TARGET = {64: 4, 224: 2.5}, 10  # times stock Ray
_TUNED_PEERS = (STOCK_TUNED, TUNED, TIMM)
_PEERS = (STOCK, PLAIN, *_TUNED_PEERS, ALONE)


def hardware() -> str:
    info = Path("/proc/cpuinfo")
    found = re.search(r"model name\s*: (.+)", info.read_text()) if info.exists() else None
    versions = ", ".join(f"{name} {version(name)}" for name in ("torch", "ray"))
    precision = str(DTYPE).removeprefix("torch.")
    return f"{found[1] if found else platform.machine()}; {versions}; tuned contenders in {precision}."


def rate_tables(results: list[Result]) -> str:
    first, lines, notes = results[0], [["", "Images a second", *(f"÷ {peer}" for peer in _PEERS), "Target"]], []
    for result in results:
        title = f"{_TASKS[result.workload.task]}, {result.workload.size} px"
        for name in (name for name in (OURS, LATER) if name in result.rates):
            ratios = {peer: _ratios(result, name, peer) for peer in _PEERS}
            cells = [spread(ratios[peer], ".2f") for peer in _PEERS]
            verdict = _met(_meets_targets(result, name, ratios))
            lines.append(
                [title + ", later epochs" * (name == LATER), spread(result.rates[name], ",.0f"), *cells, verdict]
            )
        if added := [100 * (ratio - 1) for ratio in _ratios(result, OURS, WITH_PFR)]:
            notes.append(f"PFR adds {spread(added, '.0f')} percent to a step; the target is at most 35.")
    heading = (
        f"{first.workload.cores} cores, ResNet-18. Median (least to most) of {len(first.rates[OURS])} interleaved "
        "passes, without the first and last eighth of each."
    )
    return "\n\n".join([heading, markdown(lines), *notes])


def command_table(rows: list[tuple[str, list[float], str, float]]) -> str:
    """Each row is a title, figures, their unit, and the target: the most seconds or the least ratio."""
    lines = [["Whole process", OURS, "Target", "Result"]]
    for title, figures, unit, target in rows:
        met = statistics.median(figures) <= target if unit == "s" else statistics.median(figures) >= target
        lines.append([title, f"{spread(figures, '.1f')} {unit}", f"{target} {unit}", _met(met)])
    return markdown(lines)


def _ratios(result: Result, name: str, peer: str) -> list[float]:
    """Within each repeat, so that a slow spell of the machine cancels out."""
    return [mine / theirs for mine, theirs in zip(result.rates[name], result.rates.get(peer, []), strict=False)]


def _meets_targets(result: Result, name: str, ratios: dict[str, list[float]]) -> bool:
    if result.workload.task == "decode":
        targets = {STOCK: _LATER_TARGET if name == LATER else _DECODE_TARGETS[result.workload.size]}
    elif result.workload.task == "label":
        targets = {STOCK: 4, **dict.fromkeys(_TUNED_PEERS, 2)}
    else:
        targets = {ALONE: 0.9, **dict.fromkeys(_TUNED_PEERS, 1)}
    return all(statistics.median(ratios[peer]) >= least for peer, least in targets.items() if ratios[peer])


def _met(met: bool) -> str:
    return "met" if met else "**missed**"
