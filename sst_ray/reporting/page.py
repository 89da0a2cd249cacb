"""report.html: one page that needs no other file, no network and no script."""

import re
from collections import Counter
from typing import Any

import jinja2
from markupsafe import Markup

from sst_ray import storage
from sst_ray.reporting import galleries, standings, words
from sst_ray.reporting.axes import Axis
from sst_ray.reporting.mistakes import Mistakes
from sst_ray.reporting.stored_run import StoredRun
from sst_ray.reporting.thumbnails import Thumbnails

PAGE = "report.html"
_MOST_CURVES = 24
_MOST_CHARACTERS = 1000
_URL_SECRETS = re.compile(r"(://)(?:[^/\s]*@)?([^\s?#]*)(?:[?#][^\s'\"]*)?")


def write_report(run_url: str, image_seconds: float = 0.7) -> None:
    """Thumbnails that are not read within `image_seconds` are left out."""
    run, thumbnails = StoredRun.at(run_url), Thumbnails()
    summary, confusions = run.summary, run.confusions()
    mistakes = Mistakes(**confusions) if confusions else None
    worst_first = [entry["name"] for entry in mistakes.worst_first] if mistakes else []
    pictures = {
        "label_next": galleries.label_next(run, thumbnails),
        "doubtful": galleries.doubtful_labels(run, thumbnails),
        "pseudo": galleries.pseudo_labels(run, worst_first, thumbnails),
    }
    thumbnails.read(image_seconds)
    page = _render(
        "run.html",
        title=run.name,
        summary=summary,
        unfinished=standings.unfinished(summary),
        verdict=standings.verdict(summary),
        gain=standings.gain(summary),
        models=standings.of_models(summary),
        frontier=_frontier([run]),
        curves=run.curves()[-_MOST_CURVES:],
        mistakes=mistakes,
        missing_images=thumbnails.problem,
        skipped=run.csv_rows("skipped.csv"),
        time_spent=_time_spent(summary),
        **pictures,
    )
    storage.write_bytes(f"{run_url}/{PAGE}", page)


def write_comparison(runs: list[StoredRun], url: str) -> None:
    title = f"{len(runs)} runs compared"
    storage.write_bytes(url, _render("runs.html", title=title, runs=standings.of_runs(runs), frontier=_frontier(runs)))


def _frontier(runs: list[StoredRun]) -> dict[str, Any] | None:
    """Each scored model's accuracy against what its run had spent by then: dollars if all have a price, else time."""
    lines = {name: points for name, run in zip(standings.names_of(runs), runs, strict=True) if (points := _points(run))}
    everyone = [point for points in lines.values() for point in points]
    if not everyone:
        return None
    priced = all(point["cost_usd"] is not None for point in everyone)
    longest = max(point["seconds"] for point in everyone)
    unit, scale = ("Hours", 3600) if longest > 7200 else ("Minutes", 60) if longest > 180 else ("Seconds", 1)
    for point in everyone:
        point["spent"] = point["cost_usd"] if priced else point["seconds"] / scale
    return {"priced": priced, "unit": "Dollars" if priced else f"{unit} of work", "lines": lines}


def _points(run: StoredRun) -> list[dict[str, Any]]:
    return [
        {**model, **model["metrics"], "delivered": model["key"] == run.summary["final"]["key"]}
        for model in run.summary["models"]
        if model["metrics"]["accuracy"] is not None
    ]


def _time_spent(summary: dict[str, Any]) -> list[dict[str, Any]]:
    """Stages of one name together, and the rest of the wall time."""
    seconds, images = Counter[str](), Counter[str]()
    for stage in summary["stages"]:
        seconds[stage["name"]] += stage["seconds"]
        images[stage["name"]] += stage["images"]
    parts = [{"name": name, "seconds": spent, "images": images[name]} for name, spent in seconds.items()]
    return [*parts, {"name": "all else", "seconds": max(0, summary["seconds"] - seconds.total()), "images": None}]


def _render(template: str, **values: Any) -> bytes:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("sst_ray.reporting"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        finalize=_fit_to_show,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.globals["axis"] = Axis.over
    environment.filters.update(
        duration=words.duration, dollars=standings.dollars, percent="{:.1%}".format, number="{:,.0f}".format
    )
    return environment.get_template(template).render(values).encode(errors="replace")


def _fit_to_show(value: Any) -> Any:
    """Every text on the page passes here. A URL loses its user and query, where tokens and signatures are."""
    if not isinstance(value, str) or isinstance(value, Markup) or value.startswith("data:image/jpeg;base64,"):
        return value
    return _URL_SECRETS.sub(r"\1\2", value)[:_MOST_CHARACTERS]
