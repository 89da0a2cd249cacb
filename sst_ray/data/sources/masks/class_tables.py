"""Files that name the classes of masks, such as labelmap.txt, _classes.csv, class_names.txt or id2label.json."""

import json
import re
from typing import NamedTuple

from sst_ray.data.images.encoding import GREY, IGNORED, Encoding

_NAME = re.compile(r"(?i)(?:class|label|colou?r|palette|legend|categor)[^/]*\.(?:txt|csv|tsv|json)$")
_HEADING = re.compile(r"(?i)(?:(?:pixel|class|label|category|value|name|id|index|colou?r|rgb|hex)s?[ _]?)+|[rgb]")
_NUMBER = re.compile(r"-?\d{1,9}")
_HEX = re.compile(r"#[0-9a-fA-F]{6}")
_VOID = re.compile(r"(?i)ignore|void|unlabel|unknown|undefined|no.?data|bound|border|ambig")
_MOST_BYTES = 1 << 16


class Entry(NamedTuple):
    name: str
    number: int | None
    colour: int | None


class ClassTable(NamedTuple):
    key: str
    entries: list[Entry]

    @property
    def states_values(self) -> bool:
        return self.entries[0][1:] != (None, None)

    def names(self, encoding: Encoding, found: set[int]) -> dict[int, str] | None:
        """The name of each value in this encoding, if the table has all that were found."""
        first = -1 if means_ignore(self.entries[0].name) else 0  # as labelme counts
        numbered = {at if e.number is None else e.number: e.name for at, e in enumerate(self.entries, first)}
        coloured = {entry.colour: entry.name for entry in self.entries if entry.colour is not None}
        if encoding.kind == "colour":
            readings = [coloured]
        elif encoding.kind == "palette":
            # UnusedFiles places of a palette repeat a colour, which then belongs to the place in use or else the first.
            places = sorted(range(len(encoding.palette)), key=lambda at: (at in found, -at))
            index_of = {encoding.palette[at]: at for at in places}
            readings = [{index_of[c]: name for c, name in coloured.items() if c in index_of}, numbered]
        else:
            readings = [{c // GREY: name for c, name in coloured.items() if c % GREY == 0}, numbered]
            if len(self.entries) == len(found):  # as 0 and 255 are the classes 0 and 1
                readings.append(dict(zip(sorted(found), (numbered[at] for at in sorted(numbered)), strict=False)))
        return next((names for names in readings if found <= names.keys()), None)


def means_ignore(name: str) -> bool:
    return name.strip("_").lower() in ("ignore", "ignored")


def means_void(name: str) -> bool:
    """Whether a table's name for 255 leaves it what it is by custom."""
    return _VOID.search(name) is not None


def may_be_table(key: str, size: int) -> bool:
    return size <= _MOST_BYTES and _NAME.search(key) is not None


def read_table(key: str, text: str) -> ClassTable | None:
    """Each line has a name, and perhaps a number, a colour or both, in any order. None for any other file."""
    lines = _json_lines(text) if key.lower().endswith(".json") else text.splitlines()
    lines = [line.strip() for line in lines]
    rows = [_cells(line) for line in lines if line and (not line.startswith("#") or _HEX.match(line))]
    if rows and all(_HEADING.fullmatch(cell) for cell in rows[0]) and len(rows[0]) > 1:
        rows = rows[1:]
    entries = [entry for row in rows if (entry := _entry(row))]
    names = {entry.name for entry in entries}
    if len(names) != len(rows) or not 2 <= len(rows) <= IGNORED + 1:
        return None
    numbers = [entry.number for entry in entries if entry.number is not None]
    return ClassTable(key, entries) if len(set(numbers)) == len(numbers) else None


def _json_lines(text: str) -> list[str]:
    """A list of names, or an object that pairs names with numbers or colours either way round."""
    try:
        content = json.loads(text)
    except (ValueError, RecursionError):
        return []
    pairs = content.items() if isinstance(content, dict) else enumerate(content) if isinstance(content, list) else []
    return [] if "{" in text.strip()[1:] else [f"{first},{second}" for first, second in pairs]


def _cells(line: str) -> list[str]:
    cells = [cell.strip(" \"'()[]") for cell in re.split(r"[,:;\t=]", line)]
    if len(cells) == 1:  # `0 traffic light`, but not `zone 1`
        cells = re.split(r"(?<=\d) +| +(?=\d+ +\d+ +\d+$)", line) if re.match(r"-?\d|.*( +\d+){3}$", line) else cells
    return [piece for cell in cells for piece in (cell.split() if re.fullmatch(r"[\d ]*", cell) else [cell])]


def _entry(cells: list[str]) -> Entry | None:
    numbers = [int(cell) for cell in cells if _NUMBER.fullmatch(cell)]
    colours = [int(cell[1:], 16) for cell in cells if _HEX.fullmatch(cell)]
    names = [cell for cell in cells if not (_NUMBER.fullmatch(cell) or _HEX.fullmatch(cell))]
    if len(numbers) in (3, 4) and all(0 <= channel < 256 for channel in numbers[-3:]):
        colours, numbers = [int.from_bytes(bytes(numbers[-3:]))], numbers[:-3]
    if not names or len(numbers) > 1:
        return None
    return Entry(names[0], numbers[0] if numbers else None, colours[0] if colours else None)
