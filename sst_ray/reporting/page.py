"""report.html: one page that needs no other file and no network."""

import base64
import hashlib
from collections import Counter
from importlib import resources
from typing import Any

import jinja2
from markupsafe import Markup

from sst_ray import storage
from sst_ray.redaction import redacted
from sst_ray.reporting import charts, comparison, galleries, words
from sst_ray.reporting.axes import Axis
from sst_ray.reporting.confusions import Confusions
from sst_ray.reporting.stored_run import StoredRun
from sst_ray.reporting.thumbnails import Thumbnails
from sst_ray.tasks.registry import scale_of

PAGE = "report.html"
_MOST_CURVES = 24
_MOST_CHARACTERS = 1000


def write_report(run_url: str, image_seconds: float = 0.7) -> None:
    """Thumbnails that are not read within `image_seconds` are left out."""
    run = StoredRun.at(run_url)
    summary = run.summary
    template, parts = (
        ("sweep.html", _of_sweep(summary)) if "trials" in summary else ("run.html", _of_run(run, image_seconds))
    )
    page = _render(
        template,
        title=run.name,
        summary=summary,
        scale=scale_of(summary["metric"]),
        unfinished=comparison.unfinished(summary),
        verdict=comparison.verdict(summary),
        gain=comparison.gain(summary),
        models=comparison.of_summary(summary),
        **parts,
    )
    storage.write_bytes(f"{run_url}/{PAGE}", page)


def comparison_page(runs: list[StoredRun]) -> bytes:
    named = zip(comparison.names_of(runs), (run.summary["final"] for run in runs), strict=True)
    return _render(
        "runs.html",
        title=f"{len(runs)} runs compared",
        runs=comparison.of_runs(runs),
        frontier=charts.frontier(runs),
        trade_off=charts.trade_off([(name, final["metrics"]) for name, final in named if final]),
    )


def _of_run(run: StoredRun, image_seconds: float) -> dict[str, Any]:
    thumbnails, confusions = Thumbnails(), run.confusions()
    mistakes = Confusions(**confusions) if confusions else None
    worst_first = [entry["name"] for entry in mistakes.worst_first] if mistakes else []
    pictures = {
        "label_next": galleries.label_next(run, thumbnails),
        "doubtful": galleries.doubtful_labels(run, thumbnails),
        "left_out": galleries.left_out(run, thumbnails),
        "pseudo": galleries.pseudo_labels(run, worst_first, thumbnails),
        "examples": run.examples(),
    }
    thumbnails.read(image_seconds)
    return pictures | {
        "frontier": charts.frontier([run]),
        "trade_off": charts.trade_off(
            [(f"after {model['name']}", model["metrics"]) for model in run.summary["models"]]
        ),
        "curves": run.curves()[-_MOST_CURVES:],
        "mistakes": mistakes,
        "missing_images": thumbnails.problem,
        "skipped": run.csv_rows("skipped.csv"),
        "time_spent": _time_spent(run.summary),
    }


def _of_sweep(summary: dict[str, Any]) -> dict[str, Any]:
    sorting = resources.files("sst_ray.reporting").joinpath("templates/sort.js").read_text()
    done = [trial for trial in summary["trials"] if trial["status"] == "done"]
    return {
        "frontier": charts.trial_frontier(summary),
        "trade_off": charts.trade_off(
            [(" ".join(map(words.setting, t["params"].values())), t["metrics"]) for t in done]
        ),
        "sorting": Markup(sorting),
        "sorting_hash": base64.b64encode(hashlib.sha256(sorting.encode()).digest()).decode(),
    }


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
        duration=words.duration, dollars=words.dollars, percent="{:.1%}".format, number="{:,.0f}".format
    )
    return environment.get_template(template).render(values).encode(errors="replace")


def _fit_to_show(value: Any) -> Any:
    """Every text on the page passes here. A URL loses its user and query, where tokens and signatures are."""
    if not isinstance(value, str) or isinstance(value, Markup) or value.startswith("data:image/jpeg;base64,"):
        return value
    return redacted(value)[:_MOST_CHARACTERS]
