"""How lists divide a source into parts: by their names, by their folders, or by a column."""

import posixpath
import re
import unicodedata
from collections import Counter

from sst_ray.data.sources.lists import columns, one_hot
from sst_ray.data.sources.names import without_ending
from sst_ray.data.sources.parts import beside_part, part_named, words

_HELD_OUT = ("val", "test")
_RUN_TOGETHER = re.compile(r"(?i)(train|val|test)(?=list|files|images|split|labels|data|val)")
_EVAL = {"eval", "evaluation"}
_DIVISION_WORDS = {"split", "splits", "partition", "fold", "folds"}


def parts_of_lists(keys: list[str], by_folder: bool) -> dict[str, str | None]:
    """The part that each list is of. `by_folder` allows for val/files.txt beside train/files.txt."""
    parts = {key: _part_in_name(key) for key in keys}
    for key in keys:  # eval.txt is for validation, unlike CelebA's list_eval_partition.txt
        if not parts[key] and _EVAL & set(_words(key)) and ("train" in parts.values() or not is_about_parts(key)):
            parts[key] = "val"
    folders = {key: part_named(posixpath.basename(posixpath.dirname(key))) for key in keys}
    if by_folder and len(set(folders.values()) - {None}) > 1:
        return {key: parts[key] or folders[key] for key in keys}
    return parts


def is_about_parts(name: str) -> bool:
    """Whether a column or a list, such as `split.txt`, gives parts and not classes."""
    return not _DIVISION_WORDS.isdisjoint(_words(name)) and not _part_in_name(name)


def parts_in_column(title: str, cells: list[str]) -> list[str | None] | None:
    """For a column with a usual name such as `split`, with nothing but the names of parts, or such as `is_test`."""
    named = {cell: part_named(unicodedata.normalize("NFKC", cell)) for cell in set(cells) if cell}
    bare = {cell for cell in named if named[cell] and not beside_part(cell)}  # unlike the class test_tube
    is_mostly_parts = None not in named.values() or 2 * sum(cell in bare for cell in cells) > len(cells)
    divides = len(set(named.values()) - {None}) > 1 or set(named) in ({"val"}, {"test"})
    holds_parts = is_mostly_parts and divides and not columns.is_label(title)
    if holds_parts or (columns.part_columns([title]) and any(named.values())):
        return [named.get(cell) for cell in cells]
    flagged = part_named(title) if words(title)[:1] == ["is"] else None
    if flagged not in ("train", *_HELD_OUT):
        return None
    marks = list(map(one_hot.as_boolean, cells))
    count = Counter(marks)
    # An is_valid that is mostly true marks sound records.
    if None in count or len(count) < 2 or (flagged == "val" and count[True] > count[False]):
        return None
    return [flagged if mark else "test" if flagged == "train" else "train" for mark in marks]


def is_division(divisions: list[dict[int, str]], images: int) -> bool:
    """Whether lists hold some images out, unlike a lone `trained_on.txt`, or a `valid.txt` of nearly all."""
    held_out = {at for own in divisions for at, part in own.items() if part in _HELD_OUT}
    return bool(held_out) and (2 * len(held_out) <= images or any("train" in own.values() for own in divisions))


def are_folds(divisions: list[dict[int, str]]) -> bool:
    """Whether lists, each given as its rows' parts, hold out rows in turn, as those of cross-validation do."""
    trained = [{at for at, part in own.items() if part == "train"} for own in divisions]
    held_out = [{at for at, part in own.items() if part in _HELD_OUT} for own in divisions]
    # One pair of lists may overlap by mistake, and trainval.txt holds val.txt.
    mostly_in = [
        (first, second)
        for first, held in enumerate(held_out)
        for second, own in enumerate(trained)
        if 4 * len(held & own) > len(held)
    ]
    return any(a != c and b != d and (a, d) not in mostly_in for a, b in mostly_in for c, d in mostly_in)


def name_without_part(key: str) -> tuple[str, ...]:
    """The same for fold1/train.txt and fold1/val.txt, and not for fold2/val.txt or val2.txt."""
    others = beside_part(" ".join(word for word in _words(key) if word not in _EVAL))
    return posixpath.dirname(key), *others, *re.findall(r"\d+", posixpath.basename(key))


def _words(key: str) -> list[str]:
    return words(_RUN_TOGETHER.sub(r"\1 ", without_ending(posixpath.basename(key))))


def _part_in_name(key: str) -> str | None:
    """`trainval` is for training, but for what another list holds out."""
    found = set(map(part_named, _words(key))) - {None}
    return "train" if found == {"train", "val"} else found.pop() if len(found) == 1 else None
