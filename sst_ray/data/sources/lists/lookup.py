"""Finds the image that a cell of a list names."""

import copy
import os
import posixpath
import re
import unicodedata
from collections import defaultdict
from typing import Self
from urllib.parse import unquote, unquote_plus

import pyarrow as pa

from sst_ray import storage
from sst_ray.data.rows import values
from sst_ray.data.sources.lists.cells import whole_number
from sst_ray.data.sources.lists.selection import Document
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
    """A cell may be any tail of an image's path, in any letter case, with or without the ending.

    `aliases` has another file for each row, such as its mask, by which a list may also name it.
    """

    def __init__(self, rows: pa.Table, aliases: pa.Table | None = None) -> None:
        self.keys, self._parts = values(rows["key"]), values(rows["part"])
        self._aliases = None if aliases is None else ImageLookup(aliases)
        self._folder_url = self._folder_key = ""
        files = enumerate(zip(values(rows["file"]), values(rows["container"]), strict=True))
        self._by_url = {url: at for at, (url, container) in files if container == "file"}
        self._by_tail: dict[str, list[int]] = defaultdict(list)
        self._by_stem: dict[str, list[int]] = defaultdict(list)
        self._by_number: dict[str, list[int]] = defaultdict(list)
        for at, key in enumerate(self.keys):
            steps = _steps(key)
            for first in range(len(steps)):
                tail = "/".join(steps[first:])
                for form in {tail, without_ending(tail)}:
                    self._by_tail[form].append(at)
            self._by_stem[_portable(stem := without_ending(steps[-1]))].append(at)
            if stem.isdecimal():
                self._by_number[stem.lstrip("0")].append(at)

    def for_list(self, document: Document) -> Self:
        """The same lookup, for cells that are relative to this list's folder."""
        lookup = copy.copy(self)
        lookup._folder_url, lookup._folder_key = document.folder, posixpath.dirname(document.key)
        lookup._aliases = self._aliases and self._aliases.for_list(document)
        return lookup

    def find(self, cell: str, part: str | None = None) -> list[int]:
        """The rows that fit a cell equally well."""
        return self._find_by_path(cell, part) or self._find_by_stem(cell, part)

    def fits_exactly(self, cell: str) -> bool:
        """Whether nothing has to be cut from the cell for it to name an image."""
        return "/".join(_steps(cell)) in self._by_tail or bool(self._aliases and self._aliases.fits_exactly(cell))

    def find_all(self, cells: list[str], parts: list[str | None]) -> list[list[int]]:
        """Stems count only in a list that needs them often. The odd path that fits no image is a missing file."""
        found = [self._find_by_path(cell, part) if cell else [] for cell, part in zip(cells, parts, strict=True)]
        by_stem = {at: self._find_by_stem(cells[at], parts[at]) for at, rows in enumerate(found) if not rows}
        named_by = defaultdict(set)  # dog/1.jpg and cat/1.jpg cannot both be the one 1.jpg that is here
        for at, cell in enumerate(cells if any(by_stem.values()) else []):
            if len(rows := found[at] or by_stem[at]) == 1:
                named_by[rows[0]].add(cell)
        by_stem = {at: rows for at, rows in by_stem.items() if len(rows) > 1 or (rows and len(named_by[rows[0]]) == 1)}
        if 2 * len(by_stem) < sum(map(bool, found)):
            return found
        return [by_stem.get(at, rows) for at, rows in enumerate(found)]

    def _find_by_path(self, cell: str, part: str | None) -> list[int]:
        fits = (own._find_path(path, part) for own in (self, self._aliases) if own for path in _paths_in(cell))
        return next(filter(None, fits), [])

    def _find_by_stem(self, cell: str, part: str | None) -> list[int]:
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
                return self._outermost([at for at, count in zip(found, shared, strict=True) if count == most])
        return []

    def _find_path(self, cell: str, part: str | None) -> list[int]:
        if (at := self._by_url.get(resolve(self._folder_url, cell))) is not None:
            return [at]
        steps, own = _steps(cell), _steps(self._folder_key)
        tail = "/".join(steps)
        found = self._by_tail.get(tail) or self._from_elsewhere(steps, own)
        if not found and (number := whole_number(tail)).isdecimal():  # a spreadsheet has turned 00042 into 42
            found = self._by_number.get(number.lstrip("0"), [])
        if len(found) > 1:
            beside = "/".join([*own, *steps])
            found = [at for at in found if self._is_whole(at, beside)] or found
            found = [at for at in found if self.keys[at].startswith(f"{self._folder_key}/")] or found
            found = self._outermost([at for at in found if part and self._parts[at] == part] or found)
        return found

    def _outermost(self, found: list[int]) -> list[int]:
        """`a` means images/a.jpg, and not images/old/a.jpg."""
        folders = [posixpath.dirname(self.keys[at]) for at in found]
        shared = posixpath.commonpath(folders)
        return [at for at, folder in zip(found, folders, strict=True) if folder == shared] or found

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
