"""Lists that divide a source's images into parts, such as val.txt, split.csv or splits.json."""

import functools
import json
import posixpath
import re
from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

from sst_ray.data.sources.lists.cells import counts_up, read_lines
from sst_ray.data.sources.lists.selection import Document, UnusedFiles
from sst_ray.data.sources.masks.paths import PicturePath, is_picture, plain
from sst_ray.data.sources.names import TEXT_ENDINGS, some, without_ending
from sst_ray.data.sources.parts import beside_part, most_held_out, part_named, words
from sst_ray.errors import InputError

_VOC_FOLDER = "ImageSets/Segmentation"
_UNION = re.compile(r"(?i)train[-_ +]?val(?:id|idation)?")


class Entry(NamedTuple):
    part: str | None
    cells: list[str]


class Names:
    """Finds files by any end of their paths, as a list may have been written in another folder."""

    def __init__(self, keys: dict[str, int], aliases: dict[str, int] | None = None) -> None:
        self._aliases = Names(aliases) if aliases else None  # tried only if no key fits
        self._files: dict[str, list[tuple[str, int]]] = defaultdict(list)
        self._folders = {posixpath.basename(posixpath.dirname(key)) for key in keys} - {""}
        for key, at in keys.items():
            for name in {key, without_ending(key)}:
                for end in _ends(name):
                    self._files[end].append((key, at))

    def find(self, cell: str, folder: str = "") -> list[int]:
        """If several fit, those below the list's `folder`, and then those nearest to the top."""
        found: list[tuple[str, int]] = []
        for end in _ends(cell):
            found = self._files.get(end) or self._files.get(without_ending(end) if is_picture(end) else end, [])
            if found or (end.count("/") == 1 and end.partition("/")[0] in self._folders):  # val/a is not train/a
                break
        if not found and self._aliases:
            return self._aliases.find(cell, folder)
        ranks = [(not key.startswith(f"{folder}/"), key.count("/")) for key, _ in found]
        least = min(ranks, default=None)
        return sorted({at for (_, at), rank in zip(found, ranks, strict=True) if rank == least})


def read_entries(document: Document) -> list[Entry]:
    """A line's part is in one of its cells, or else in the name of the list."""
    key, stem = document.key, without_ending(posixpath.basename(document.key))
    named = part_named(_in_usual_words(stem))
    if key.lower().endswith(".json"):
        return _json_entries(document.content, named)
    if key.lower().endswith(TEXT_ENDINGS):
        text = document.content.decode("utf-16" if document.content[:2] == b"\xff\xfe" else "utf-8-sig", "replace")
        rows = [_readings(line.strip()) for line in text.splitlines() if line.strip()]
    else:
        rows = [line.cells for line in read_lines(key, document.content)]
    rows = [row + [""] * (width - len(row)) for width in [max(map(len, rows), default=0)] for row in rows]
    for column in zip(*rows, strict=True):
        said = [None if beside_part(cell) or not cell.isalpha() else part_named(cell) for cell in column]
        if 2 * sum(map(bool, said)) > len(rows):
            return [Entry(part, row) for part, row in zip(said, rows, strict=True)]
    return [Entry(named, row) for row in rows]


def is_read_in_format_1(key: str) -> bool:
    return key.endswith((f"{_VOC_FOLDER}/train.txt", f"{_VOC_FOLDER}/val.txt"))


def stated_pairs(lists: dict[str, list[Entry]], keys: list[str]) -> list[tuple[int, int]]:
    """The files that a line names together."""
    lines = [(key, {*filter(is_picture, entry.cells)}) for key, entries in lists.items() for entry in entries]
    if not (lines := [(key, cells) for key, cells in lines if len(cells) > 1]):
        return []
    names = Names({key: at for at, key in enumerate(keys)})
    found = ([names.find(cell, posixpath.dirname(key)) for cell in cells] for key, cells in lines)
    files = (sorted({fitting[0] for fitting in line if len(fitting) == 1}) for line in found)
    return [(line[0], line[1]) for line in files if len(line) == 2]


class Division:
    """The part of each image, by its folder and by the lists. An image that the lists leave out has no entry."""

    def __init__(
        self, source: str, keys: list[str], paths: list[PicturePath], names: Names, unused: UnusedFiles
    ) -> None:
        self._source, self._keys, self._paths, self._names, self._unused = source, keys, paths, names, unused
        self.notes: list[str] = []

    def parts(self, lists: dict[str, list[Entry]], by_folder: dict[int, str | None]) -> dict[int, str | None]:
        found = {key: self._images(key, entries) for key, entries in self._preferred(lists).items()}
        listed: dict[int, dict[str, str]] = defaultdict(dict)  # for each image, the lists by the part that they give
        for key, images in found.items():
            for at, part in images:
                if part:
                    listed[at][part] = key
            if not any(part for _, part in images) and {at for at, _ in images} != by_folder.keys():
                cause = "it gives no part, such as train or val" if images else "it names none of the images"
                self._unused.add(key, cause)
        has_train = any("train" in parts for parts in listed.values())
        rest = {at: part or "train" for at, part in by_folder.items() if part or not has_train}
        if not listed:
            return by_folder
        if left_out := [at for at in by_folder if at not in listed and at not in rest]:
            used = some(sorted({key for parts in listed.values() for key in parts.values()}))
            self.notes.append(
                f"{len(left_out):,} images of {self._source} are in none of its lists ({used}) and are left out, such "
                f"as {self._keys[left_out[0]]}."
            )
        return rest | {at: self._agreed(at, parts, by_folder[at]) for at, parts in listed.items()}

    def _preferred(self, lists: dict[str, list[Entry]]) -> dict[str, list[Entry]]:
        """VOC has lists for other tasks too, and train.txt comes before trainval.txt or train_small.txt."""
        in_voc = [key for key in lists if posixpath.dirname(key).endswith(_VOC_FOLDER)]
        parts = {key: {entry.part for entry in entries} for key, entries in lists.items()}
        stems = {key: without_ending(posixpath.basename(key)) for key in lists}
        bare = [key for key in lists if part_named(stems[key]) and len(words(stems[key])) == 1 and stems[key].isalpha()]
        kept = {}
        for key, entries in lists.items():
            beside = (other for other in bare if posixpath.dirname(other) == posixpath.dirname(key))
            if in_voc and key not in in_voc:
                self._unused.add(key, f"the lists in {_VOC_FOLDER} divide the images")
            elif key not in bare and (other := next((k for k in beside if parts[k] == parts[key]), None)):
                self._unused.add(key, f"{other} gives that part")
            else:
                kept[key] = entries
        return kept

    def _images(self, key: str, entries: list[Entry]) -> list[tuple[int, str | None]]:
        """By the column that names most images. One that counts up may be of row numbers, so it comes last."""
        readings = []
        for column in zip(*(entry.cells for entry in entries), strict=False):
            found = [self._names.find(cell, posixpath.dirname(key)) for cell in column]
            distinct = len({at for images in found for at in images})
            has_endings = any(map(is_picture, column))
            readings.append(((distinct > 0 and has_endings, distinct, not counts_up(list(column))), found, column))
        if not readings:
            return []
        divides = any(entry.part for entry in entries)
        rank, found, column = max(readings, key=lambda reading: reading[0])
        images, missing = [], []
        for entry, fitting, cell in zip(entries, found, column, strict=True):
            fitting = [at for at in fitting if self._paths[at].part == entry.part] or fitting
            if len(fitting) > 1 and entry.part:
                raise InputError(
                    f"{key} in {self._source} names {cell}, which may be {self._keys[fitting[0]]} or "
                    f"{self._keys[fitting[1]]}. Write the names with their folders."
                )
            images += [(at, entry.part) for at in fitting]
            missing += [cell] * bool(entry.part and not fitting and entry is not entries[0])
        for other_rank, other, cells in readings:
            theirs = {(at, entry.part) for entry, fitting in zip(entries, other, strict=True) for at in fitting}
            if divides and other_rank == rank and theirs != set(images) and all(len(fitting) < 2 for fitting in other):
                raise InputError(
                    f"{key} in {self._source} has two columns that could name the images, which start with "
                    f"{column[0]!r} and {cells[0]!r}. Remove one, or write the names with their endings."
                )
        if images and missing:
            self.notes.append(f"{key} names {len(missing):,} images that are not there, such as {missing[0]}.")
        return images

    def _agreed(self, at: int, lists: dict[str, str], by_folder: str | None) -> str | None:
        """Lists of one set may overlap, and the image is then held out. Those of two folds are not of one set."""
        sets = {(posixpath.dirname(key), *_beside_part(key)) for key in lists.values()}
        if len(sets) > 1:
            (part, key), (other, second) = list(lists.items())[:2]
            raise InputError(
                f"{self._source} is divided in more than one way: {self._keys[at]} is {part} in {key}, and {other} in "
                f"{second}. Remove the lists that are not meant, or end the source with ?split=none to use none."
            )
        return functools.reduce(most_held_out, lists, by_folder)


def _in_usual_words(stem: str) -> str:
    return re.sub(r"(?i)(?<![a-z])eval(?:uation)?", "val", _UNION.sub("train", stem))


def _beside_part(key: str) -> tuple[str, ...]:
    stem = _in_usual_words(without_ending(posixpath.basename(key)))
    return (*beside_part(stem), *re.findall(r"\d+", stem))


def _ends(name: str) -> Iterator[str]:
    steps = plain(name).replace("\\", "/").split("/")
    return ("/".join(steps[start:]) for start in range(len(steps)))


def _readings(line: str) -> list[str]:
    """A space may be inside a name, or come before a mask, a part or numbers. Each reading becomes a column."""
    if (two := re.fullmatch(r"(.+?\.\w{3,4})[\s,;]+(.+)", line)) and is_picture(two[1]):
        return [two[1], two[2]]
    fields = re.split(r"[\s,;]+", line)
    return [line, line.removesuffix(fields[-1]).rstrip(" \t,;"), fields[-1], fields[0]]


def _json_entries(content: bytes, part: str | None) -> list[Entry]:
    """A list of names, or an object of such lists by their parts."""
    try:
        value = json.loads(content)
    except (ValueError, RecursionError):
        return []
    lists = [(part_named(name), names) for name, names in value.items()] if isinstance(value, dict) else [(part, value)]
    named = ((part, name) for part, names in lists if part and isinstance(names, list) for name in names)
    return [Entry(part, [str(name)]) for part, name in named if isinstance(name, str | int)]
