"""`report`: the page and the table of one run, or of several side by side."""

import os

from sst_ray import storage
from sst_ray.api.own_files import check_replaceable, write_own
from sst_ray.errors import InputError
from sst_ray.reporting import comparison
from sst_ray.reporting.page import PAGE, comparison_page, write_report
from sst_ray.reporting.stored_run import StoredRun
from sst_ray.reporting.stream_use import unused_stream_lines

_IMAGE_SECONDS = 20


def report(*runs: str | os.PathLike[str], out: str | os.PathLike[str] | None = None, overwrite: bool = False) -> str:
    """Rebuilds each run's page, and returns their table as text. `out` is a further page that compares them."""
    if not runs:
        raise InputError("There is no run to report on. Give the --out folder of one or more.")
    if out and not os.fspath(out).lower().endswith(".html"):
        raise InputError(f"--out {out} is not a page's name. End it with .html.")
    stored = [StoredRun.at(url) for url in dict.fromkeys(map(storage.absolute, runs))]
    pages = [f"{run.url}/{PAGE}" for run in stored]
    try:
        if out:
            pages.append(storage.absolute(out))
            check_replaceable(pages[-1], overwrite)
        for run in stored:
            write_report(run.url, _IMAGE_SECONDS)
        if out:
            write_own(pages[-1], comparison_page(stored), overwrite)
    except OSError as error:
        raise InputError(f"The report cannot be made: {error}. Check the path and your access to it.") from error
    lines = _one_run(stored[0]) if len(stored) == 1 else comparison.of_runs(stored).lines()
    return "\n".join([*lines, *(f"Report: {page}" for page in pages)])


def _one_run(run: StoredRun) -> list[str]:
    (headline, details), warning = comparison.verdict(run.summary), comparison.unfinished(run.summary)
    table = comparison.of_summary(run.summary).lines()
    return [*table, headline, *details, *unused_stream_lines(run.summary), *([warning] if warning else [])]
