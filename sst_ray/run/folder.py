"""Which folders a command may take as its --out: new ones, empty ones, and runs of the same command."""

import contextlib
import os
from collections.abc import Iterable, Iterator
from typing import Any

from sst_ray import storage
from sst_ray.data.sources.names import is_litter
from sst_ray.errors import InputError
from sst_ray.run.migration import FORMAT, MARKER, mark_format

_OF_A_NEW_DISK = "lost+found"
_BEFORE_THE_FIRST_SUMMARY = {"lock", "plans", "config.yaml"}  # in format 1


@contextlib.contextmanager
def claimed(out: str, command: str, sources: Iterable[str]) -> Iterator[None]:
    """Marks `out` as a run before anything else is written to it. A command that wrote nothing takes the mark back."""
    for source in sources:
        storage.refuse_inside(out, source)
    with storage.writing(out):
        existed = storage.exists(out)
        _refuse_another_kind(out, command)
        mark_format(out)
    try:
        yield
    except InputError:
        names = storage.names_in(out)
        if _visible(names) == [MARKER]:
            storage.remove(out if names == [MARKER] and not existed else f"{out}/{MARKER}")
        raise


def _refuse_another_kind(out: str, command: str) -> None:
    if os.path.isfile(out):
        raise InputError(f"--out {out} is a file. Name a new folder.")
    names = _visible(storage.names_in(out))
    marker, summary = _record(f"{out}/{MARKER}", "defaults"), _record(f"{out}/summary.json", "command", "stages")
    is_format_1 = MARKER not in names and bool(summary or _BEFORE_THE_FIRST_SUMMARY.issubset(names))
    if names and not (marker or is_format_1):
        raise InputError(f"--out {out} is not a run, and holds {names[0]}. Name a new or empty folder.")
    if marker.get("format", 1) > FORMAT:
        raise InputError(f"--out {out} holds a run of a later version. Upgrade sst-ray, or name a new folder.")
    if (earlier := summary.get("command", command)) != command:
        raise InputError(f"--out {out} holds a `{earlier}` run, whose model would be replaced. Name a new folder.")


def _visible(names: list[str]) -> list[str]:
    return [name for name in names if name and name != _OF_A_NEW_DISK and not is_litter(name)]


def _record(url: str, *keys: str) -> dict[str, Any]:
    """The JSON file if it is one of ours, with a format and these keys. Other tools use the same file names."""
    try:
        content = storage.read_json(url)
    except (ValueError, IsADirectoryError):
        return {}
    is_ours = isinstance(content, dict) and isinstance(content.get("format"), int) and content.keys() >= set(keys)
    return content if is_ours else {}
