"""Models and runs side by side, for the page and the terminal alike."""

from dataclasses import dataclass
from typing import Any

from sst_ray.reporting import words
from sst_ray.reporting.stored_run import StoredRun

_NONE = "-"
_UNFINISHED = {
    "running": "This run was still going when the report was made, or was killed.",
    "interrupted": "This run was interrupted.",
    "failed": "This run failed.",
}


@dataclass
class Standings:
    header: list[str]
    rows: list[list[str]]


def unfinished(summary: dict[str, Any]) -> str | None:
    return None if summary["status"] == "done" else f"{_UNFINISHED[summary['status']]} The same command resumes it."


def verdict(summary: dict[str, Any]) -> tuple[str, list[str]]:
    """The headline, and the rest of the run's closing lines."""
    if not summary["final"]:
        return "There is no model yet.", []
    outcome = words.gain(summary)
    rest = [line for line in words.verdict(summary) if line != outcome]
    return "There is only the baseline so far." if _too_early(summary) else outcome, rest


def gain(summary: dict[str, Any]) -> dict[str, Any] | None:
    return None if _too_early(summary) else summary["gain"]


def _too_early(summary: dict[str, Any]) -> bool:
    return summary["status"] != "done" and len(summary["models"]) < 2


def of_models(summary: dict[str, Any]) -> Standings:
    rows = [
        [
            model["name"] + " (delivered)" * (model["key"] == summary["final"]["key"]),
            f"{model['architecture']}, {model['size']} px",
            _accuracy(model),
            _interval(model),
            words.duration(model["seconds"]),
            dollars(model["cost_usd"]),
        ]
        for model in summary["models"]
    ]
    return _without_empty_columns(["Model", "Network", "Accuracy", "95% interval", "Work so far", "Cost"], rows)


def of_runs(runs: list[StoredRun]) -> Standings:
    rows = []
    for name, summary in zip(names_of(runs), (run.summary for run in runs), strict=True):
        final = summary["final"]
        rows.append(
            [
                name,
                summary["status"],
                final["architecture"] if final else _NONE,
                f"{final['metrics']['images']:,} {summary['judged_on']}" if summary["judged_on"] else _NONE,
                _accuracy(summary["baseline"]),
                _accuracy(final),
                _points(gain(summary)),
                words.duration(summary["seconds"]),
                dollars(summary["cost_usd"]),
            ]
        )
    header = ["Run", "Status", "Network", "Judged on", "Baseline", "Final", "Gain, points (95%)", "Time", "Cost"]
    return _without_empty_columns(header, rows)


def names_of(runs: list[StoredRun]) -> list[str]:
    """The shortest ends of their paths that tell the runs apart."""
    paths = [run.url.split("/") for run in runs]
    for depth in range(1, max(map(len, paths)) + 1):
        names = ["/".join(path[-depth:]) for path in paths]
        if len(set(names)) == len(names):
            break
    return names


def dollars(cost: float | None) -> str:
    return _NONE if cost is None else f"${cost:,.{2 if cost >= 0.01 else 4}f}"


def _accuracy(model: dict[str, Any] | None) -> str:
    return f"{model['metrics']['accuracy']:.1%}" if model and model["metrics"]["accuracy"] is not None else _NONE


def _interval(model: dict[str, Any]) -> str:
    interval = model["metrics"].get("accuracy_interval")
    return "{:.1%} to {:.1%}".format(*interval) if interval else _NONE


def _points(change: dict[str, Any] | None) -> str:
    if not change:
        return _NONE
    return "{:+.1f} ({:+.1f} to {:+.1f})".format(*(100 * end for end in (change["accuracy"], *change["interval"])))


def _without_empty_columns(header: list[str], rows: list[list[str]]) -> Standings:
    kept = [at for at in range(len(header)) if any(row[at] != _NONE for row in rows)]
    return Standings([header[at] for at in kept], [[row[at] for at in kept] for row in rows])
