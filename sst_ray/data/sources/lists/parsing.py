"""Parses one list: which image, label and part each line gives."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from sst_ray.data.options import ReadOptions
from sst_ray.data.sources.class_names import placeholders
from sst_ray.data.sources.lists import columns, one_hot, spaces, splits
from sst_ray.data.sources.lists.cells import Line, counts_up, decode_text, is_fraction, is_number, whole_number
from sst_ray.data.sources.lists.image_column import find_image_column
from sst_ray.data.sources.lists.lookup import ImageLookup
from sst_ray.data.sources.lists.selection import Document
from sst_ray.data.sources.names import is_plain_text
from sst_ray.errors import InputError

_NO_LABEL = ("", "#N/A", "N/A", "NaN", "nan", "NULL", "null")
_FEW_LINES = 10  # so few may each have a class of their own


class Entry(NamedTuple):
    line: int
    cell: str
    found: list[int]  # the rows that the cell may mean
    label: str | None
    part: str | None


@dataclass
class ParsedList:
    name: str
    entries: list[Entry] = field(default_factory=list)
    is_tentative: bool = False  # its name only suggests a list, so its own flaws are no reason to stop
    is_guess: bool = False  # the labels are from a column whose name does not say so
    note: str | None = None  # which column gave the labels, where that is not plain
    problem: str | None = None  # why its labels cannot be used
    hint: str | None = None  # how to get labels from it, where it gave none
    undivided: str | None = None  # a column that seems to give parts, and does not name them

    @property
    def has_labels(self) -> bool:
        return any(entry.label for entry in self.entries)

    @property
    def has_parts(self) -> bool:
        return any(entry.part for entry in self.entries)

    @property
    def labels(self) -> set[str]:
        return {entry.label for entry in self.entries if entry.label}

    def drop(self, *fields: str) -> None:
        self.entries = [entry._replace(**dict.fromkeys(fields)) for entry in self.entries]  # type: ignore[arg-type]


def parse_list(
    document: Document,
    lines: list[Line],
    lookup: ImageLookup,
    part: str | None,
    options: ReadOptions,
    with_labels: bool,
) -> ParsedList:
    """A list has no entries if it names none of the images, or if it is unclear which column does."""
    name, lookup, parsed = document.key, lookup.for_list(document), ParsedList(document.key)
    if is_plain_text(name):
        lines = spaces.best_reading(lines, decode_text(name, document.content), lookup)
    if not (image_column := find_image_column(name, lines, lambda cell: lookup.find(cell, part), options)):
        return parsed
    header, image, body, problem = image_column
    numbers = [str(column + 1) for column in range(max(len(line.cells) for line in lines))]
    names = dict(enumerate(header.cells if header else numbers))
    parts = [part] * len(body)
    names.pop(image, None)
    # A column with a usual name has the last word.
    for at in sorted(names, key=lambda at: bool(columns.part_columns([names[at]]))):
        is_labels = options.label_column and columns.label_columns([names[at]], options)
        if not is_labels and (named := splits.parts_in_column(names[at], [line.cell(at) for line in body])):
            parts = [own or part for own in named]
            del names[at]
    if not any(parts) and (unclear := [title for title in names.values() if splits.is_about_parts(title)]):
        parsed.undivided = f"The column {unclear[0]} of {name}"
    found = lookup.find_all([line.cell(image) for line in body], parts)
    if not any(found):
        return parsed
    labels = {}
    if not header and image and not options.label_column and counts_up([line.cell(0) for line in body]):
        names.pop(0, None)  # row numbers
    if with_labels:
        data = [line for line, rows in zip(body, found, strict=True) if rows]  # not totals, units or notes
        labels = _labels_by_line(parsed, names, header, data, options)
    if problem and (labels or any(parts)):
        return ParsedList(name, problem=problem)
    parsed.entries = [
        Entry(line.number, line.cell(image), rows, labels.get(line.number), own)
        for line, rows, own in zip(body, found, parts, strict=True)
    ]
    return parsed


def _labels_by_line(
    parsed: ParsedList, names: dict[int, str], header: Line | None, data: list[Line], options: ReadOptions
) -> dict[int, str | None]:
    """If there are none, `parsed` gets the reason."""
    try:
        if header:
            _refuse_overflow(parsed.name, header, data)
        if cells := _labels(parsed, names, data, header is not None, options):
            return dict(zip((line.number for line in data), _tidy(cells, options), strict=True))
        if titles := [title for at, title in names.items() if title and any(line.cell(at) for line in data)]:
            parsed.hint = columns.which_label(parsed.name, titles, options)
    except InputError as error:
        parsed.problem = str(error)
    return {}


def _refuse_overflow(name: str, header: Line, body: list[Line]) -> None:
    for line in body:
        if any(line.cells[len(header.cells) :]):
            raise InputError(
                f"{name}, line {line.number} has more cells than the header. "
                "Put quotation marks around a cell that holds the delimiter."
            )


def _labels(
    parsed: ParsedList, names: dict[int, str], data: list[Line], has_header: bool, options: ReadOptions
) -> Sequence[str | None] | None:
    """`names` are those of the columns that could hold them."""
    table = [(name, [line.cell(at) for line in data]) for at, name in names.items() if name]
    usual = columns.label_columns(list(names.values()), options)
    flags = {
        name: cells for name, cells in table if one_hot.is_mostly_boolean(cells) and not columns.is_row_number(name)
    }
    may_be_one_hot = has_header and len(flags) > 1 and not options.label_column
    if may_be_one_hot and all(name in flags and one_hot.is_a_class(name, flags) for name in usual):
        return one_hot.labels_of(parsed.name, flags, data)
    chosen = {tuple(cells) for name, cells in table if name in usual}
    if len(chosen) > 1:
        raise InputError(columns.which_label(parsed.name, usual, options))
    if not chosen:
        return None if options.label_column else _guess(parsed, table, has_header)
    labels = chosen.pop()
    others = [name for name, cells in table if columns.is_label(name) and not _same_classes(cells, labels)]
    if others and not options.label_column:
        parsed.note = _taken_from(parsed.name, f"{usual[0]}, and not {' or '.join(others)}")
    return labels


def _guess(parsed: ParsedList, table: list[tuple[str, list[str]]], has_header: bool) -> list[str] | None:
    """The only other column, if it could be one of classes."""
    others = [(name, cells) for name, cells in table if any(cells) and not columns.is_row_number(name)]
    others = [(name, cells) for name, cells in others if not splits.is_about_parts(name)]
    if not has_header:  # boxes and other measurements may follow the label
        others = [(name, cells) for name, cells in others if not all(map(is_number, cells))] or others
    if len(others) != 1:
        return None
    name, cells = others[0]
    repeats = len(set(cells)) < len(cells)  # captions and ids do not
    if columns.is_bookkeeping(name) or any(map(is_fraction, cells)):
        return None
    if not repeats and (has_header or len(cells) >= _FEW_LINES):
        return None
    if splits.is_about_parts(parsed.name) and all(map(is_number, cells)):
        return None
    parsed.is_guess = True
    parsed.note = _taken_from(parsed.name, name) if has_header else None
    return cells


def _taken_from(name: str, column: str) -> str:
    return f"The labels of {name} are taken from its column {column}. To change that, set read.label_column."


def _same_classes(first: Sequence[str], second: Sequence[str]) -> bool:
    return len(set(zip(first, second, strict=True))) == len(set(first)) == len(set(second))


def _tidy(labels: Sequence[str | None], options: ReadOptions) -> list[str | None]:
    given = {label for label in set(labels) if label and label not in _NO_LABEL}
    spelling = {label: " ".join(whole_number(label).split()) for label in given - placeholders(given)}
    if options.label_case == "lower":
        spelling = {label: tidy.lower() for label, tidy in spelling.items()}
    return [spelling.get(label) if label else None for label in labels]
