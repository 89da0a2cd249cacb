"""Makes sense of one list: where its header is, and which image, label and part each line gives."""

import functools
import re
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from sst_ray.data.names import is_image, some
from sst_ray.data.options import ReadOptions
from sst_ray.data.parts import part_named
from sst_ray.data.readers.cells import Line
from sst_ray.data.readers.columns import image_columns, label_columns, part_columns, which_label
from sst_ray.errors import InputError

_SAMPLE_LINES = 500
_TITLE_LINES = 30
_TICKS = {"true": True, "x": True, "yes": True, "false": False, "no": False, "": False}
_NO_LABEL = ("", "#N/A", "N/A", "NaN", "nan", "NULL", "null")
Find = Callable[[str, str | None], list[int]]


class Entry(NamedTuple):
    line: int
    cell: str
    found: list[int]  # the rows that the cell may mean
    label: str | None
    part: str | None


@dataclass
class Sheet:
    name: str
    entries: list[Entry] = field(default_factory=list)
    is_guess: bool = False  # the labels are from a column whose name does not say so
    doubt: str | None = None  # why its labels cannot be used
    hint: str | None = None  # how to get labels from it, where it gave none


def read_sheet(name: str, lines: list[Line], find: Find, part: str | None, options: ReadOptions) -> Sheet:
    """A list that names none of the images has no entries."""
    sheet = Sheet(name)
    layout = _find_layout(lines, lambda cell: bool(cell and find(cell, part)), options)
    if layout is None:
        return sheet
    header, image, body = layout
    numbers = [str(column + 1) for column in range(max(len(line.cells) for line in lines))]
    names = dict(enumerate(header.cells if header else numbers))
    parts = [part] * len(body)
    for at in [at for at, title in names.items() if part_columns([title])]:
        if any(named := [part_named(line.cell(at)) for line in body]):
            parts = [own or part for own in named]
            del names[at]
    names.pop(image, None)
    found = [find(line.cell(image), own) if line.cell(image) else [] for line, own in zip(body, parts, strict=True)]
    data = [line for line, rows in zip(body, found, strict=True) if rows]  # not totals, units or notes
    labels = {}
    try:
        if header:
            _refuse_overflow(name, header, data)
        if cells := _labels(sheet, names, data, header is not None, options):
            labels = dict(zip((line.number for line in data), _tidy(name, cells, options), strict=True))
        elif titles := [title for at, title in names.items() if title and any(line.cell(at) for line in data)]:
            sheet.hint = which_label(name, titles, options)
    except InputError as error:
        sheet.doubt = str(error)
    sheet.entries = [
        Entry(line.number, line.cell(image), rows, labels.get(line.number), own)
        for line, rows, own in zip(body, found, parts, strict=True)
    ]
    return sheet


def _find_layout(
    lines: list[Line], names_image: Callable[[str], bool], options: ReadOptions
) -> tuple[Line | None, int, list[Line]] | None:
    """The header if there is one, the column of images, and the lines of data."""
    sample = lines[:: len(lines) // _SAMPLE_LINES + 1]
    hits: Counter[int] = Counter()
    for column, cell in sorted({(column, cell) for line in sample for column, cell in enumerate(line.cells)}):
        if names_image(cell):
            hits[column] += 1 if cell.isdecimal() else 2  # row numbers and labels can pass for numbered images
    if not hits:
        return None
    image = hits.most_common(1)[0][0]
    first = next(at for at, line in enumerate(lines) if names_image(line.cell(image)))
    least_cells = min(sum(map(bool, lines[first].cells)), 2)  # a title has only one
    start = next(at for at, line in enumerate(lines) if sum(map(bool, line.cells)) >= least_cells)
    above = [line for line in lines[start : min(first, _TITLE_LINES)] if not is_image(line.cell(image))]
    usual = [line for line in above if image_columns(line.cells, options) or label_columns(line.cells, options)]
    wordy = [line for line in above if re.fullmatch(r"\D+", line.cell(image))]
    if not (usual or wordy):
        chosen = options.image_column or ""
        return None, int(chosen) - 1 if chosen.isdecimal() else image, lines[start:]
    header = (usual or wordy)[-1]
    named = [header.cells.index(name) for name in image_columns(header.cells, options)]
    image = next((column for column in named if options.image_column or 2 * hits[column] >= hits[image]), image)
    return header, image, [line for line in lines[lines.index(header) + 1 :] if line.cells != header.cells]


def _refuse_overflow(name: str, header: Line, body: list[Line]) -> None:
    for line in body:
        if any(line.cells[len(header.cells) :]):
            raise InputError(
                f"{name}, line {line.number} has more cells than the header. "
                "Put quotation marks around a cell that holds the delimiter."
            )


def _labels(
    sheet: Sheet, names: dict[int, str], data: list[Line], has_header: bool, options: ReadOptions
) -> Sequence[str | None] | None:
    """`names` are those of the columns that could hold them."""
    columns = {at: [line.cell(at) for line in data] for at, name in names.items() if name}
    usual = label_columns(list(names.values()), options)
    chosen = {tuple(cells) for at, cells in columns.items() if names[at] in usual}
    if len(chosen) > 1:
        raise InputError(which_label(sheet.name, usual, options))
    if chosen or options.label_column:
        return next(iter(chosen), None)
    ticked = {names[at]: cells for at, cells in columns.items() if _is_mostly_ticks(cells)}
    if has_header and len(ticked) > 1:
        return _from_ticks(sheet.name, ticked, data)
    others = [cells for cells in columns.values() if any(cells)]
    if not has_header:  # boxes and other measurements may follow the label
        others = [cells for cells in others if not all(map(_is_number, cells))] or others
    if len(others) == 1 and (len(set(others[0])) < len(data) or not has_header):  # captions do not repeat
        sheet.is_guess = True
        return others[0]
    return None


def _from_ticks(name: str, columns: dict[str, list[str]], data: list[Line]) -> list[str | None]:
    """One-hot columns. The odd line with no tick or several has no label."""
    ticked: list[list[str]] = [[] for _ in data]
    for label, cells in columns.items():
        for line, cell, own in zip(data, cells, ticked, strict=True):
            if (tick := _tick(cell)) is None:
                raise InputError(f"{name}, line {line.number} has {cell} in the column {label}. Make it 0 or 1.")
            own += [label] * tick
    odd = sum(len(own) != 1 for own in ticked)
    if odd > max(1, len(ticked) // 10):
        raise InputError(
            f"In {name}, {odd} of {len(ticked)} lines mark none or several of {some(columns)}, and an image has one "
            "class. Mend them, or learn one column with --set read.label_column=NAME."
        )
    return [own[0] if len(own) == 1 else None for own in ticked]


@functools.lru_cache(1024)
def _tick(cell: str) -> bool | None:
    try:
        return {0.0: False, 1.0: True}.get(float(cell.replace(",", ".")))
    except ValueError:
        return _TICKS.get(cell.lower())


def _is_mostly_ticks(cells: list[str]) -> bool:
    return any(cells) and sum(_tick(cell) is not None for cell in cells) > 0.8 * len(cells)


def _tidy(name: str, labels: Sequence[str | None], options: ReadOptions) -> list[str | None]:
    spelling = {label: " ".join(_whole(label).split()) for label in set(labels) if label and label not in _NO_LABEL}
    if options.label_case == "lower":
        spelling = {label: tidy.lower() for label, tidy in spelling.items()}
    seen: dict[str, str] = {}
    for tidy in sorted(spelling.values()):
        if tidy.startswith(("['", '["', "{'")) or re.fullmatch(r"\[[\d., ]*\]", tidy):
            raise InputError(f"{name} has the label {tidy}, and an image has one class. Give one label a line.")
        if (other := seen.setdefault(tidy.casefold(), tidy)) != tidy and options.label_case is None:
            raise InputError(
                f"{name} has the labels {other} and {tidy}, which differ only in letter case. "
                "Join them with --set read.label_case=lower, or keep both with --set read.label_case=keep."
            )
    return [spelling.get(label) if label else None for label in labels]


def _whole(cell: str) -> str:
    """3.0 and 3,00 are the 3 of a column that was saved as decimals."""
    return re.sub(r"^(-?\d+)[.,]0{1,2}$", r"\1", cell)


def _is_number(cell: str) -> bool:
    return re.fullmatch(r"[-+\d.,eE]*", cell) is not None and not cell.isalpha()
