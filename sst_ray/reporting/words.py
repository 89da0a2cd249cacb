"""Formats durations, costs and metrics, and writes a run's closing lines."""

import json
from typing import Any

from sst_ray.evaluation.scales import Scale
from sst_ray.tasks.registry import scale_of

Summary = dict[str, Any]
_JUDGED_ON = {
    "test": "on {images:,} test images",
    "val": "on {images:,} validation images, which also chose the model",
    "held-out": "estimated from {images:,} held-out labels, which also chose the model",
}
_ROLES = {
    "teacher": "Teacher",
    "own_finetune": "Own fine-tune",
    "baseline": "Baseline",
    "start": "Probe at the start",
    "final": "Final",
}


def duration(seconds: float) -> str:
    if seconds < 90:
        return f"{seconds:.0f} s"
    return f"{seconds / 60:.1f} min" if seconds < 5400 else f"{seconds / 3600:,.1f} h"


def dollars(cost: float | None) -> str:
    return "-" if cost is None else f"${cost:,.{2 if cost >= 0.01 else 4}f}"


def spent(seconds: float, cost: float | None) -> str:
    return duration(seconds) + ("" if cost is None else f" and {dollars(cost)}")


def figure(metrics: dict[str, Any], scale: Scale) -> str:
    low, high = map(scale.show, metrics[f"{scale.key}_interval"])
    line = f"{scale.show(metrics[scale.key])} (95% interval {low} to {high})"
    if not metrics.get("uneven"):
        return line
    balanced, commonest = metrics["balanced_accuracy"], metrics["commonest_class_accuracy"]
    return f"{line[:-1]}; balanced accuracy {balanced:.1%}; always guessing the commonest class scores {commonest:.1%})"


def parameters(params: dict[str, Any]) -> str:
    return ", ".join(f"{key}={setting(value)}" for key, value in params.items())


def setting(value: Any) -> str:
    return f"{value:.4g}" if isinstance(value, float) else value if isinstance(value, str) else json.dumps(value)


def outcome(summary: Summary) -> str:
    """The one sentence that a reader should take away."""
    scale, figures = scale_of(summary["metric"]), summary.get("gain")
    if summary["command"] == "sweep":
        best = summary["best"]
        if _has_too_few(summary):
            return f"The best trial has {parameters(best['params'])}, but too few images validated it to give a figure."
        return f"The best trial has {parameters(best['params'])}: {scale.show(best['check'])} on validation images."
    if not summary.get("has_stream", True):
        return "The model was trained on the labelled images alone. Give --unlabeled to let it learn from more."
    if not figures:
        remedy = "--test or --val" if summary["command"] != "continual" else "--probe-train and --probe-test"
        if _has_too_few(summary):
            remedy = f"more labels, or {'--test' if summary['command'] != 'continual' else '--probe-test'}"
        return f"The gain is unmeasured: give {remedy}."
    low, high = map(scale.change, figures["interval"])
    change = f"{scale.change(figures[scale.key])} {scale.difference_unit} (95% interval {low} to {high})"
    subject, other = ("stream", "baseline") if summary["command"] != "continual" else ("tasks", "starting backbone")
    if not figures["measurable"]:
        return f"The {subject} gave no measurable gain over the {other}: {change}."
    return f"The {subject} {'gained' if scale.sign * figures[scale.key] > 0 else 'lost'} against the {other}: {change}."


def verdict(summary: Summary) -> list[str]:
    """The closing lines of a run."""
    scale, lines, metrics = scale_of(summary["metric"]), [], summary["final"]["metrics"]
    for role, title in _ROLES.items():
        if (model := summary.get(role)) and (role == "final" or model["metrics"][scale.key] is not None):
            measured = f": {figure(model['metrics'], scale)}" if model["metrics"][scale.key] is not None else ""
            lines.append(f"{title}, {model['architecture']} at {model['size']} px{measured}")
    if summary.get("judged_on"):
        lines.append(f"{scale.title} is {_JUDGED_ON[summary['judged_on']].format(**metrics)}.")
        if summary["judged_on"] == "held-out" and summary.get("class_mix") and metrics["uneven"]:
            name, share = max(summary["class_mix"].items(), key=lambda entry: entry[1])
            lines.append(f"Each class counts as it does in the stream, of which about {share:.0%} is {name}.")
    elif _has_too_few(summary):
        lines.append(f"{scale.title} is unknown: too few distinct labelled images could be held out to tell.")
    lines += _continual_lines(metrics)
    skipped = (
        f" Images or shards not used: {summary['skipped']:,}, listed in skipped.csv." if summary["skipped"] else ""
    )
    lines.append(f"It took {spent(summary['seconds'], summary['cost_usd'])}.{skipped}")
    if summary["command"] == "sweep":
        done, alone = (sum(trial[key] for trial in summary["trials"]) for key in ("seconds", "alone_seconds"))
        lines.append(f"Its trials worked for {duration(done)}; apart, they would have needed {duration(alone)}.")
        lines.append(f"Settings of the best trial: {summary['best']['config']}")
    return [*lines, outcome(summary), f"Model: {summary['model']}"]


def _has_too_few(summary: Summary) -> bool:
    """Whether a model was to be judged, but on too few images for a figure."""
    found = [model["metrics"] for model in (summary["final"], summary.get("baseline")) if model]
    return any(metrics[summary["metric"]] is None and "images" in metrics for metrics in found)


def _continual_lines(metrics: dict[str, Any]) -> list[str]:
    facts = [f"k-NN accuracy {metrics['knn_accuracy']:.1%}"] if metrics.get("knn_accuracy") is not None else []
    facts += [
        f"{name} {100 * metrics[name]:.1f} points"
        for name in ("forgetting", "intransigence")
        if metrics.get(name) is not None
    ]
    facts += [f"{name} {value:.1%}" for name, value in metrics.get("transfer", {}).items()]
    return [f"{'; '.join(facts)}."] if facts else []
