"""Finds the image that a cell of a list names."""

import os
import posixpath
import unicodedata
from collections import defaultdict

import pyarrow as pa

from sst_ray import storage
from sst_ray.data.names import is_shard, without_ending
from sst_ray.data.rows import values


def resolve(folder: str, cell: str) -> str:
    """The path or URL that a cell means if it is taken literally."""
    path = cell.replace("\\", "/").removeprefix("file://")
    if not storage.is_local(path):
        return path
    protocol, mark, inside = folder.rpartition("://")
    return protocol + mark + posixpath.normpath(posixpath.join(inside, os.path.expanduser(path)))


class Finder:
    """A cell may be any tail of an image's path, in any letter case, with or without the ending."""

    def __init__(self, rows: pa.Table) -> None:
        self.keys, self._parts = values(rows["key"]), values(rows["part"])
        files = enumerate(zip(values(rows["file"]), values(rows["container"]), strict=True))
        self._by_url = {url: at for at, (url, container) in files if container == "file"}
        self._by_tail: dict[str, list[int]] = defaultdict(list)
        self._by_number: dict[str, list[int]] = defaultdict(list)
        for at, key in enumerate(self.keys):
            steps = _steps(key)
            for first in range(len(steps)):
                tail = "/".join(steps[first:])
                for form in {tail, without_ending(tail)}:
                    self._by_tail[form].append(at)
            if (stem := without_ending(steps[-1])).isdecimal():
                self._by_number[stem.lstrip("0")].append(at)

    def find(self, cell: str, folder_url: str, folder_key: str, part: str | None) -> list[int]:
        """The rows that fit a cell of a list in the given folder equally well."""
        if (at := self._by_url.get(resolve(folder_url, cell))) is not None:
            return [at]
        steps, own = _steps(cell), _steps(folder_key)
        tail = "/".join(steps)
        found = self._by_tail.get(tail) or self._from_elsewhere(steps, own)
        if not found and tail.isdecimal():  # a spreadsheet has turned 00042 into 42
            found = self._by_number.get(tail.lstrip("0"), [])
        if len(found) > 1:
            beside = "/".join([*own, *steps])
            found = [at for at in found if self._is_whole(at, beside)] or found
            found = [at for at in found if self.keys[at].startswith(f"{folder_key}/")] or found
            found = [at for at in found if part and self._parts[at] == part] or found
        return found

    def _from_elsewhere(self, steps: list[str], own: list[str]) -> list[int]:
        """A path from the machine where the list was made, whose tail is an image's whole path here."""
        for first in range(1, len(steps)):
            tail = "/".join(steps[first:])
            for whole in (tail, "/".join([*own, tail])):
                if found := [at for at in self._by_tail.get(whole, ()) if self._is_whole(at, whole)]:
                    return found
        return []

    def _is_whole(self, at: int, path: str) -> bool:
        key = "/".join(_steps(self.keys[at]))
        return path in (key, without_ending(key))


def _steps(path: str) -> list[str]:
    """macOS stores accents in another form than editors type them."""
    plain = unicodedata.normalize("NFKC", path).casefold().replace("\\", "/")
    return [step for step in plain.split("/") if step not in ("", ".", "..") and not is_shard(step)]
