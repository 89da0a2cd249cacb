"""`report`: the page and the table of one run, or of several side by side."""

import os

from sst_ray import storage
from sst_ray.errors import InputError
from sst_ray.reporting import standings
from sst_ray.reporting.page import PAGE, write_comparison, write_report
from sst_ray.reporting.stored_run import StoredRun

_IMAGE_SECONDS = 20


def report(*runs: str | os.PathLike[str], out: str | os.PathLike[str] | None = None) -> str:
    """Rebuilds each run's page, and returns their table as text. `out` is a further page that compares them."""
    if not runs:
        raise InputError("There is no run to report on. Give the --out folder of one or more.")
    if out and not os.fspath(out).lower().endswith(".html"):
        raise InputError(f"--out {out} is not a page's name. End it with .html.")
    stored = [StoredRun.at(url) for url in dict.fromkeys(map(storage.absolute, runs))]
    pages = [f"{run.url}/{PAGE}" for run in stored]
    try:
        for run in stored:
            write_report(run.url, _IMAGE_SECONDS)
        if out:
            pages.append(storage.absolute(out))
            write_comparison(stored, pages[-1])
    except OSError as error:
        raise InputError(f"The report cannot be made: {error}. Check the path and your access to it.") from error
    lines = _one_run(stored[0]) if len(stored) == 1 else standings.of_runs(stored).lines()
    return "\n".join([*lines, *(f"Report: {page}" for page in pages)])


def _one_run(run: StoredRun) -> list[str]:
    (headline, details), warning = standings.verdict(run.summary), standings.unfinished(run.summary)
    table = standings.of_summary(run.summary).lines()
    return [*table, headline, *details, *([warning] if warning else [])]
