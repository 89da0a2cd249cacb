"""The cells of a list, whether it is delimited text, JSON or Parquet."""

import codecs
import csv
import io
import json
import re
from collections import Counter
from itertools import islice, pairwise
from typing import Any, NamedTuple

import pyarrow as pa
import pyarrow.parquet as pq

from sst_ray.data.sources.names import TEXT_ENDINGS, is_image, is_json, is_parquet, is_picture
from sst_ray.data.sources.parts import part_named
from sst_ray.errors import InputError

_DELIMITERS = "\t;,|"
_UTF_16_MARKS = codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE
_SAMPLE_LINES = 200
_SPREAD_LINES = 500
_MOST_DIGITS = 20


class Line(NamedTuple):
    number: int
    cells: list[str]

    def cell(self, column: int) -> str:
        return self.cells[column] if column < len(self.cells) else ""


def read_lines(name: str, content: bytes) -> list[Line]:
    """The lines that are not empty, with no stray spaces. The field names of records come first, as a header."""
    if is_parquet(name):
        lines = _from_records(list(enumerate(pq.read_table(pa.BufferReader(content)).to_pylist(), 1)))
    elif name.lower().endswith((".jsonl", ".ndjson")):
        lines = _from_records(_json_records(name, decode_text(name, content)))
    elif is_json(name):
        lines = _json_lines(name, decode_text(name, content))
    else:
        lines = _delimited(name, decode_text(name, content))
    tidy = (Line(number, [cell.replace("\xa0", " ").strip() for cell in cells]) for number, cells in lines)
    return [line for line in tidy if any(line.cells)]


def decode_text(name: str, content: bytes, errors: str = "strict") -> str:
    """UTF-8, or UTF-16 with a byte-order mark, as PowerShell and Excel's "Unicode text" write it."""
    try:
        return content.decode("utf-16" if content.startswith(_UTF_16_MARKS) else "utf-8-sig", errors)
    except UnicodeDecodeError as error:
        raise InputError(f'{name} is not UTF-8 text (at byte {error.start}). Save it as "CSV UTF-8".') from error


def text_lines(text: str) -> dict[int, str]:
    """The lines that are not empty, by their numbers."""
    return {number: line.strip() for number, line in enumerate(io.StringIO(text, newline=None), 1) if line.strip()}


def sample_of(lines: list[Line]) -> list[Line]:
    return lines[:: len(lines) // _SPREAD_LINES + 1]


def is_number(cell: str) -> bool:
    return re.fullmatch(r"[-+\d.,eE]*", cell) is not None and not cell.isalpha()


def is_fraction(cell: str) -> bool:
    """A measurement, unlike the grade 2.5 or the 3.000000 of a list that has only decimals."""
    return re.fullmatch(r"-?\d*\.\d{3,}", cell) is not None and not float(cell).is_integer()


def whole_number(cell: str) -> str:
    """3.0 and 3,00 are the 3 of a column that was saved as decimals."""
    return re.sub(r"^(-?\d+)[.,]0{1,2}$", r"\1", cell)


def counts_up(cells: list[str]) -> bool:
    """Whether these could be the numbers of rows, of which some may have been deleted."""
    numbers = (int(cell) for cell in cells if cell.isdecimal() and len(cell) < _MOST_DIGITS)
    steps = [second - first for first, second in pairwise(numbers)]
    return 2 * steps.count(1) >= len(cells) and min(steps, default=0) > 0


def _delimited(name: str, text: str) -> list[Line]:
    sample = list(islice(filter(str.strip, io.StringIO(text, newline=None)), _SAMPLE_LINES))
    reader = None
    try:
        agreeing = {delimiter: _lines_of_one_width(sample, delimiter) for delimiter in _DELIMITERS}
        delimiter = max(agreeing, key=agreeing.__getitem__)
        if name.lower().endswith(TEXT_ENDINGS) and 2 * agreeing[delimiter] <= len(sample):
            return [Line(number, _split_at_spaces(line)) for number, line in enumerate(text.splitlines(), 1)]
        reader = csv.reader(io.StringIO(text, newline=None), delimiter=delimiter, skipinitialspace=True, strict=True)
        return [Line(reader.line_num, cells) for cells in reader]
    except csv.Error as error:
        where = f"{name}, line {reader.line_num}" if reader else name
        raise InputError(f"{where}: {error}. Check the quotation marks there and above.") from error


def _lines_of_one_width(sample: list[str], delimiter: str) -> int:
    widths = Counter(len(cells) for cells in csv.reader(sample, delimiter=delimiter, skipinitialspace=True))
    return max((count for width, count in widths.items() if width > 1), default=0)


def _split_at_spaces(line: str) -> list[str]:
    """`some path.jpg 3`, as in Caffe's lists, or `some path.jpg its mask.png`."""
    cells = re.sub(r"(\.\w{3,4})\s+", lambda end: f"{end[1]}\n" if is_picture(end[1]) else end[0], line).split("\n")
    if sum(map(is_picture, cells)) > 1:
        return cells
    return [line] if is_image(line.strip()) else line.rsplit(None, 1)


def _json_records(name: str, text: str) -> list[tuple[int, dict[str, Any]]]:
    records = []
    for number, line in text_lines(text).items():
        try:
            records.append((number, dict(json.loads(line).items())))
        except (ValueError, AttributeError, RecursionError) as error:
            raise InputError(f"{name}, line {number} is not a JSON object. Give one object a line.") from error
    return records


def _json_lines(name: str, text: str) -> list[Line]:
    """Of an array of objects or of names, or of an object that gives each key a value or an array of values."""
    try:
        content = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise InputError(
            f"{name} is not valid JSON. If it has an object on each line, end its name in .jsonl."
        ) from error
    if isinstance(content, list) and all(isinstance(item, dict) for item in content):
        return _from_records(list(enumerate(content, 1)))
    if isinstance(content, dict):
        arrays = {key: own for key, own in content.items() if isinstance(own, list)}
        if 2 * sum(bool(part_named(key)) for key in arrays) > len(arrays):  # a seed and the like may stand beside them
            content = {"split": "file"} | {key: own for key, own in arrays.items() if part_named(key)}
        rows = [[key, item] for key, own in content.items() for item in (own if isinstance(own, list) else [own])]
    else:
        rows = [item if isinstance(item, list) else [item] for item in content] if isinstance(content, list) else [[{}]]
    if any(isinstance(item, dict | list) for row in rows for item in row):
        raise InputError(f"{name} is JSON that is not a table. Write it as a CSV with the columns file and label.")
    return [Line(number, list(map(_cell, row))) for number, row in enumerate(rows, 1)]


def _from_records(records: list[tuple[int, dict[str, Any]]]) -> list[Line]:
    fields = list(dict.fromkeys(field for _, record in records for field in record))
    return [Line(0, fields), *(Line(number, [_cell(record.get(f)) for f in fields]) for number, record in records)]


def _cell(value: Any) -> str:
    if isinstance(value, list) and len(value) == 1:
        value = value[0]
    return "" if value is None else str(value)
