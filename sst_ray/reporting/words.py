"""Figures as sentences."""

from typing import Any

_JUDGED_ON = {
    "test": "on {images:,} test images",
    "val": "on {images:,} validation images, which also chose the model",
    "held-out": "estimated from {images:,} held-out labels, which also chose the model",
}


def duration(seconds: float) -> str:
    if seconds < 90:
        return f"{seconds:.0f} s"
    return f"{seconds / 60:.1f} min" if seconds < 5400 else f"{seconds / 3600:.1f} h"


def accuracy(metrics: dict[str, Any]) -> str:
    low, high = metrics["accuracy_interval"]
    return f"{metrics['accuracy']:.1%} (95% interval {low:.1%} to {high:.1%})"


def gain(summary: dict[str, Any]) -> str:
    if not summary.get("gain"):
        return "The gain is unmeasured: give --test or --val."
    figures = summary["gain"]
    low, high = (100 * end for end in figures["interval"])
    change = f"{100 * figures['accuracy']:+.1f} points (95% interval {low:+.1f} to {high:+.1f})"
    if not figures["measurable"]:
        return f"The stream gave no measurable gain over the baseline: {change}."
    return f"The stream {'gained' if figures['accuracy'] > 0 else 'lost'} against the baseline: {change}."


def verdict(summary: dict[str, Any]) -> list[str]:
    """The closing lines of a run."""
    lines = []
    for role, title in (("own_finetune", "Own fine-tune"), ("baseline", "Baseline"), ("final", "Final")):
        if model := summary.get(role):
            figure = f": {accuracy(model['metrics'])}" if model["metrics"]["accuracy"] is not None else ""
            lines.append(f"{title}, {model['architecture']} at {model['size']} px{figure}")
    if summary.get("judged_on"):
        lines.append(f"Accuracy is {_JUDGED_ON[summary['judged_on']].format(**summary['final']['metrics'])}.")
    cost = "" if summary["cost_usd"] is None else f" and ${summary['cost_usd']:,.2f}"
    skipped = (
        f" Images or shards not used: {summary['skipped']:,}, listed in skipped.csv." if summary["skipped"] else ""
    )
    return [
        *lines,
        f"It took {duration(summary['seconds'])}{cost}.{skipped}",
        gain(summary),
        f"Model: {summary['model']}",
    ]
