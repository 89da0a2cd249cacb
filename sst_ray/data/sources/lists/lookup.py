"""Finds the image that a cell of a list names."""

import os
import posixpath
import re
import unicodedata
from collections import defaultdict
from functools import cached_property
from urllib.parse import unquote, unquote_plus

import pyarrow as pa

from sst_ray import storage
from sst_ray.data.rows import values
from sst_ray.data.sources.lists.cells import whole_number
from sst_ray.data.sources.names import is_image, is_shard, without_ending
from sst_ray.data.sources.parts import part_named

_UPLOAD_PREFIX = re.compile(r"(?<=upload/)(\d+/)?[0-9a-f]{8}-")  # Label Studio puts it before a file's name


def resolve(folder: str, cell: str) -> str:
    """The path or URL that a cell means if it is taken literally."""
    path = cell.replace("\\", "/").removeprefix("file://")
    if not storage.is_local(path):
        return path
    protocol, mark, inside = folder.rpartition("://")
    return protocol + mark + posixpath.normpath(posixpath.join(inside, os.path.expanduser(path)))


class ImageLookup:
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
        fits = (self._find(path, folder_url, folder_key, part) for path in _paths_in(cell))
        return next(filter(None, fits), [])

    def has_tail(self, cell: str) -> bool:
        return "/".join(_steps(cell)) in self._by_tail

    def find_by_stem(self, cell: str, part: str | None) -> list[int]:
        """For a path whose folders or ending are not the image's: the rows of its stem that share most folders."""
        for path in _paths_in(cell):
            steps = _steps(_UPLOAD_PREFIX.sub("", path))
            if not steps or not (is_image(path) or len(steps) > 1):
                continue
            part = next(filter(None, map(part_named, steps[-2::-1])), part)
            found = self._by_stem.get(_portable(without_ending(steps[-1]) if is_image(path) else steps[-1]), [])
            # train/1.jpg is never test/1.jpg.
            if found := [at for at in found if not part or self._parts[at] in (None, part)]:
                shared = [len(set(steps) & set(_steps(self.keys[at]))) for at in found]
                most = max(shared)
                return [at for at, count in zip(found, shared, strict=True) if count == most]
        return []

    @cached_property
    def _by_stem(self) -> dict[str, list[int]]:
        found = defaultdict(list)
        for at, key in enumerate(self.keys):
            found[_portable(without_ending(_steps(key)[-1]))].append(at)
        return found

    def _find(self, cell: str, folder_url: str, folder_key: str, part: str | None) -> list[int]:
        if (at := self._by_url.get(resolve(folder_url, cell))) is not None:
            return [at]
        steps, own = _steps(cell), _steps(folder_key)
        tail = "/".join(steps)
        found = self._by_tail.get(tail) or self._from_elsewhere(steps, own)
        if not found and (number := whole_number(tail)).isdecimal():  # a spreadsheet has turned 00042 into 42
            found = self._by_number.get(number.lstrip("0"), [])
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


class ListLookup:
    """Finds the images of one list, which lies in the given folder."""

    def __init__(self, lookup: ImageLookup, folder_url: str, folder_key: str) -> None:
        self._lookup, self._folder = lookup, (folder_url, folder_key)

    def any_fit(self, cell: str, part: str | None) -> list[int]:
        return self._lookup.find(cell, *self._folder, part) or self._lookup.find_by_stem(cell, part)

    def fits_exactly(self, cell: str) -> bool:
        """Whether nothing has to be cut from the cell for it to name an image."""
        return self._lookup.has_tail(cell)

    def find_all(self, cells: list[str], parts: list[str | None]) -> list[list[int]]:
        """Stems count only in a list that needs them often. The odd path that fits no image is a missing file."""
        found = [self._lookup.find(c, *self._folder, part) if c else [] for c, part in zip(cells, parts, strict=True)]
        by_stem = {at: self._lookup.find_by_stem(cells[at], parts[at]) for at, rows in enumerate(found) if not rows}
        named_by = defaultdict(set)  # dog/1.jpg and cat/1.jpg cannot both be the one 1.jpg that is here
        for at, cell in enumerate(cells if any(by_stem.values()) else []):
            if len(rows := found[at] or by_stem[at]) == 1:
                named_by[rows[0]].add(cell)
        by_stem = {at: rows for at, rows in by_stem.items() if len(rows) > 1 or (rows and len(named_by[rows[0]]) == 1)}
        if 2 * len(by_stem) < sum(map(bool, found)):
            return found
        return [by_stem.get(at, rows) for at, rows in enumerate(found)]


def _paths_in(cell: str) -> list[str]:
    """The cell as it is, and the paths in it if it is a URL, such as `/files/?d=a%20b.jpg` or `a.jpg?token=1`."""
    if not re.search(r"[%?+#]", cell):
        return [cell]
    pieces = [cell, *filter(is_image, map(unquote, re.split(r"[?&#]\w*=?", cell)))]
    return list(dict.fromkeys([*pieces, unquote(cell), *map(unquote_plus, pieces)]))


def _portable(stem: str) -> str:
    """As web frameworks rename an upload."""
    return re.sub(r"[^-\w.]", "", stem.replace(" ", "_"))


def _steps(path: str) -> list[str]:
    """macOS stores accents in another form than editors type them."""
    plain = unicodedata.normalize("NFKC", path).casefold().replace("\\", "/")
    return [step for step in plain.split("/") if step not in ("", ".", "..") and not is_shard(step)]
