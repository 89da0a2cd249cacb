"""Tables that compare models, runs, trials or estimated stages, for the page and the terminal."""

from dataclasses import dataclass, field
from typing import Any

from sst_ray.evaluation.scales import Scale
from sst_ray.reporting import words
from sst_ray.reporting.stored_run import StoredRun
from sst_ray.reporting.words import dollars, duration
from sst_ray.tasks.registry import scale_of

_NONE = "-"
_LONGEST_CELL = 80
_UNFINISHED = {
    "running": "This run was still going when the report was made, or was killed. The same command resumes it.",
    "interrupted": "This run was interrupted. The same command resumes it.",
    "failed": "This run failed. The same command resumes it.",
    "stopped": "Its sweep stopped this trial early.",
}
Cell = str | tuple[str, float | None]  # text, or text and the number that it sorts by


@dataclass
class Table:
    header: list[str]
    rows: list[list[str]]
    numbers: list[list[float | None]] = field(default_factory=list)

    @classmethod
    def of(cls, rows: list[dict[str, Cell]]) -> "Table":
        """Without the columns that are empty."""
        pairs = [
            {title: (cell, None) if isinstance(cell, str) else cell for title, cell in row.items()} for row in rows
        ]
        header = list(dict.fromkeys(title for row in pairs for title in row))
        header = [title for title in header if any(row.get(title, (_NONE,))[0] != _NONE for row in pairs)]
        cells = [[row.get(title, (_NONE, None)) for title in header] for row in pairs]
        return cls(
            header, [[text for text, _ in row] for row in cells], [[number for _, number in row] for row in cells]
        )

    def lines(self) -> list[str]:
        rows = [self.header, *self.rows]
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        return [*("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows), ""] if self.rows else []


def unfinished(summary: dict[str, Any]) -> str | None:
    return _UNFINISHED.get(summary["status"])


def verdict(summary: dict[str, Any]) -> tuple[str, list[str]]:
    """The headline, and the rest of the run's closing lines."""
    if not summary["final"]:
        return "There is no model yet.", []
    outcome = words.outcome(summary)
    rest = [line for line in words.verdict(summary) if line != outcome]
    return "There is only the baseline so far." if _too_early(summary) else outcome, rest


def gain(summary: dict[str, Any]) -> dict[str, Any] | None:
    return None if _too_early(summary) else summary["gain"]


def _too_early(summary: dict[str, Any]) -> bool:
    return summary["command"] in ("train", "distill") and summary["status"] != "done" and len(summary["models"]) < 2


def of_summary(summary: dict[str, Any]) -> Table:
    return _of_trials(summary) if summary["command"] == "sweep" else _of_models(summary)


def _of_models(summary: dict[str, Any]) -> Table:
    scale = scale_of(summary["metric"])
    return Table.of(
        [
            {
                "Model": model["name"] + " (delivered)" * (model["key"] == summary["final"]["key"]),
                "Network": f"{model['architecture']}, {model['size']} px",
                scale.title: _value(model, scale),
                "95% interval": " to ".join(map(scale.show, model["metrics"].get(f"{scale.key}_interval", [])))
                or _NONE,
                **_further(model["metrics"]),
                "Work so far": duration(model["seconds"]),
                "Cost": dollars(model["cost_usd"]),
            }
            for model in summary["models"]
        ]
    )


def _of_trials(summary: dict[str, Any]) -> Table:
    scale, best = scale_of(summary["metric"]), (summary["best"] or {}).get("name")
    several_seeds = len({trial["seed"] for trial in summary["trials"]}) > 1
    return Table.of(
        [
            {
                "Trial": trial["name"] + " (best)" * (trial["name"] == best),
                **{f"{key}": _setting(value) for key, value in trial["params"].items()},
                "Seed": _setting(trial["seed"]) if several_seeds else _NONE,
                "Status": trial["status"],
                "Validation": (scale.show(trial["check"]), trial["check"]),
                "Test": _value(trial if trial["judged_on"] == "test" else None, scale),
                **_further(trial["metrics"]),
                "Spent": (duration(trial["seconds"]), trial["seconds"]),
                "Cost": (dollars(trial["cost_usd"]), trial["cost_usd"]),
                "Alone": (duration(trial["alone_seconds"]), trial["alone_seconds"]),
                "Cost alone": (dollars(trial["alone_cost_usd"]), trial["alone_cost_usd"]),
            }
            for trial in summary["trials"]
        ]
    )


def of_runs(runs: list[StoredRun]) -> Table:
    rows: list[dict[str, Cell]] = []
    for name, summary in zip(names_of(runs), (run.summary for run in runs), strict=True):
        final, scale, change = summary["final"], scale_of(summary["metric"]), gain(summary)
        ends = change and map(scale.change, (change[scale.key], *change["interval"]))
        rows.append(
            {
                "Run": name,
                "Status": summary["status"],
                "Network": final["architecture"] if final else _NONE,
                "Judged on": f"{final['metrics']['images']:,} {summary['judged_on']}"
                if summary["judged_on"]
                else _NONE,
                "Start": _value(summary.get("start"), scale),
                "Baseline": _value(summary.get("baseline"), scale),
                "Final": _value(final, scale),
                f"Gain, {scale.difference_unit} (95%)": "{} ({} to {})".format(*ends) if ends else _NONE,
                **_further(final["metrics"] if final else {}),
                "Time": duration(summary["seconds"]),
                "Cost": dollars(summary["cost_usd"]),
            }
        )
    return Table.of(rows)


def of_estimate(estimate: dict[str, Any]) -> list[str]:
    rows: list[dict[str, Cell]] = [
        {
            "Stage": stage["name"],
            "Images": f"{stage['images']:,}" if stage["images"] else _NONE,
            "Time": duration(stage["seconds"]),
            "Cost": dollars(stage["cost_usd"]),
            "Memory a worker": _bytes(stage["memory_bytes"]),
            "Storage": _bytes(stage["storage_bytes"]),
        }
        for stage in estimate["stages"]
    ]
    spent = words.spent(estimate["seconds"], estimate["cost_usd"])
    total = f"In all: {spent}, and {_bytes(estimate['storage_bytes'])} of storage."
    return [*Table.of(rows).lines(), *estimate["notes"], total]


def names_of(runs: list[StoredRun]) -> list[str]:
    """The shortest ends of their paths that tell the runs apart."""
    paths = [run.url.split("/") for run in runs]
    for depth in range(1, max(map(len, paths)) + 1):
        names = ["/".join(path[-depth:]) for path in paths]
        if len(set(names)) == len(names):
            break
    return names


def _value(model: dict[str, Any] | None, scale: Scale) -> Cell:
    value = model["metrics"].get(scale.key) if model else None
    return scale.show(value), value


def _further(metrics: dict[str, Any]) -> dict[str, Cell]:
    share, angle = scale_of("accuracy"), scale_of("mean_angle")
    uneven = metrics if metrics.get("uneven") else {}
    columns = {
        "Balanced": (share, uneven.get("balanced_accuracy")),
        "Commonest class": (share, uneven.get("commonest_class_accuracy")),
        "k-NN": (share, metrics.get("knn_accuracy")),
        "Forgetting": (share, metrics.get("forgetting")),
        "Intransigence": (share, metrics.get("intransigence")),
        **{name: (share, value) for name, value in metrics.get("transfer", {}).items()},
        "Pixel accuracy": (share, metrics.get("pixel_accuracy")),
        "Median": (angle, metrics.get("median_angle")),
        "RMSE": (angle, metrics.get("rmse_angle")),
        **{f"Within {key[7:]}°": (share, value) for key, value in metrics.items() if key.startswith("within_")},
    }
    return {title: (scale.show(value), value) for title, (scale, value) in columns.items()}


def _setting(value: Any) -> Cell:
    return words.setting(value)[:_LONGEST_CELL], value if isinstance(value, int | float) else None


def _bytes(count: float) -> str:
    return _NONE if not count else f"{count / 1e6:,.0f} MB" if count < 1e9 else f"{count / 1e9:,.1f} GB"
