"""The points of the report's charts."""

from typing import Any

from sst_ray.reporting import words
from sst_ray.reporting.comparison import names_of
from sst_ray.reporting.stored_run import StoredRun
from sst_ray.tasks.registry import scale_of

Point = dict[str, Any]


def frontier(runs: list[StoredRun]) -> dict[str, Any] | None:
    """Each scored model against what its run had spent by then. Only runs with the first one's metric count."""
    metric = runs[0].summary["metric"]
    named = zip(names_of(runs), (run.summary for run in runs), strict=True)
    lines = {name: points for name, summary in named if summary["metric"] == metric and (points := _models(summary))}
    return _against_cost(lines, metric)


def trial_frontier(summary: dict[str, Any]) -> dict[str, Any] | None:
    """Each trial's validation score against what it would cost alone, and the trials that no cheaper one beats."""
    sign, best = scale_of(summary["metric"]).sign, (summary["best"] or {}).get("name")
    points = [
        {
            "name": words.parameters(trial["params"]),
            "value": trial["check"],
            "interval": [trial["check"]] * 2,
            "seconds": trial["alone_seconds"],
            "cost_usd": trial["alone_cost_usd"],
            "delivered": trial["name"] == best,
            "done": trial["status"] == "done",
        }
        for trial in summary["trials"]
        if trial["check"] is not None
    ]
    chart = _against_cost({"trials": points} if points else {}, summary["metric"])
    if chart:
        front: list[Point] = []
        for point in sorted(points, key=lambda point: point["spent"]):
            if point["done"] and (not front or sign * (point["value"] - front[-1]["value"]) > 0):
                front.append(point)
        chart |= {"lines": {"frontier": front}, "others": [point for point in points if point not in front]}
    return chart


def trade_off(named: list[tuple[str, dict[str, Any]]]) -> list[Point]:
    """Of those metrics that have both forgetting and intransigence."""
    keys = "forgetting", "intransigence"
    return [
        {"name": name, **{key: 100 * metrics[key] for key in keys}}
        for name, metrics in named
        if all(metrics.get(key) is not None for key in keys)
    ]


def _models(summary: dict[str, Any]) -> list[Point]:
    metric = summary["metric"]
    return [
        {
            **model,
            "value": model["metrics"][metric],
            "interval": model["metrics"][f"{metric}_interval"],
            "delivered": model["key"] == summary["final"]["key"],
        }
        for model in summary["models"]
        if model["metrics"][metric] is not None
    ]


def _against_cost(lines: dict[str, list[Point]], metric: str) -> dict[str, Any] | None:
    """In dollars if all have a price, or else in time."""
    all_points = [point for points in lines.values() for point in points]
    if not all_points:
        return None
    priced = all(point["cost_usd"] is not None for point in all_points)
    longest = max(point["seconds"] for point in all_points)
    unit, seconds = ("Hours", 3600) if longest > 7200 else ("Minutes", 60) if longest > 180 else ("Seconds", 1)
    for point in all_points:
        point["spent"] = point["cost_usd"] if priced else point["seconds"] / seconds
    title = "Dollars" if priced else f"{unit} of work"
    return {"priced": priced, "unit": title, "scale": scale_of(metric), "lines": lines, "others": []}
