"""Where a list's header is, and which of its columns names the images."""

import re
from collections import defaultdict
from collections.abc import Callable
from typing import NamedTuple

from sst_ray.data.options import ReadOptions
from sst_ray.data.sources.lists import columns
from sst_ray.data.sources.lists.cells import Line, counts_up, is_fraction, sample_of, whole_number
from sst_ray.data.sources.names import is_image, some

_TITLE_LINES = 30
_FEW_LINES = 5
_CLOSE_SHARE = 0.8  # of the images that the best column names; ages and grades repeat, and so name fewer
Find = Callable[[str], list[int]]


class ImageColumn(NamedTuple):
    header: Line | None
    image: int
    body: list[Line]
    problem: str | None = None  # why another column could be meant


class _Column(NamedTuple):
    at: int
    title: str  # empty without a header
    cells: list[str]  # of the sampled lines
    found: list[list[int]]  # the rows that each cell may mean
    hits: float  # how many different cells of the whole list name an image, judging by the sample
    is_counter: bool

    @property
    def is_numeric(self) -> bool:
        naming = [cell for cell, rows in zip(self.cells, self.found, strict=True) if rows]
        return 2 * sum(whole_number(cell).isdecimal() for cell in naming) > len(naming)

    @property
    def has_file_names(self) -> bool:
        return 2 * sum(map(is_image, self.cells)) > len(self.cells)

    @property
    def has_ids(self) -> bool:
        """Whether each line has a word of its own here, other than a measurement or the line's number."""
        is_distinct = len(set(self.cells)) == len(self.cells) > _FEW_LINES
        is_words = not any(not cell or " " in cell or is_fraction(cell) for cell in self.cells)
        return is_distinct and is_words and not self.is_counter and _may_number_images(self)

    def __str__(self) -> str:
        return self.title or str(self.at + 1)


def find_image_column(name: str, lines: list[Line], find: Find, options: ReadOptions) -> ImageColumn | None:
    """None for a list that names none of the images."""
    hits: dict[int, int] = defaultdict(int)
    for at, cell in sorted({pair for line in sample_of(lines) for pair in enumerate(line.cells)}):
        if cell and find(cell):
            hits[at] += 1 if cell.isdecimal() else 2  # row numbers and labels can pass for numbered images
    if not hits:
        return None
    header, body = _header_and_body(lines, max(hits, key=hits.__getitem__), find, options)
    titles, chosen = header.cells if header else [], options.image_column or ""
    if chosen and (named := columns.image_columns(titles, options)):
        return ImageColumn(header, titles.index(named[0]), body)
    if chosen.isdecimal():
        return ImageColumn(header, int(chosen) - 1, body)
    width = max((len(line.cells) for line in body), default=0)
    table = [_column(at, header, body, find if at in hits else lambda _: []) for at in range(width)]
    likeliest = _likeliest(table)
    if not likeliest:
        return None
    image, problem = likeliest[0], None
    if not all(_agree(image, other) for other in likeliest[1:]):
        problem = (
            f"In {name}, the images could be named by any of the columns {some(map(str, likeliest))}. "
            "Say which with --set read.image_column=NAME, or with its number."
        )
    elif _is_one_off(image, body, find):
        problem = (
            f"In {name}, the column {image} counts from {image.cells[0]}, and the images' numbers seem to be one off. "
            f"Correct it, or confirm it with --set read.image_column={image.at + 1}."
        )
    return ImageColumn(header, image.at, body, problem)


def _header_and_body(lines: list[Line], image: int, find: Find, options: ReadOptions) -> tuple[Line | None, list[Line]]:
    """`image` is any column whose cells name images."""
    first = next(at for at, line in enumerate(lines) if line.cell(image) and find(line.cell(image)))
    least_cells = min(sum(map(bool, lines[first].cells)), 2)  # a title has only one
    start = next(at for at, line in enumerate(lines) if sum(map(bool, line.cells)) >= least_cells)
    above = [line for line in lines[start : min(first, _TITLE_LINES)] if not any(map(is_image, line.cells))]
    usual = [
        line
        for line in above
        if columns.image_columns(line.cells, options) or columns.label_columns(line.cells, options)
    ]
    wordy = [line for line in above if _is_wordy(line, image)]
    if not (usual or wordy):
        return None, lines[start:]
    header = (usual or wordy)[-1]
    return header, [line for line in lines[lines.index(header) + 1 :] if line.cells != header.cells]


def _is_wordy(line: Line, image: int) -> bool:
    if columns.is_row_number(line.cell(image)) or not line.cell(image):  # as pandas heads its index
        return not any(cell.isdecimal() for cell in line.cells)
    return re.search(r"\d", line.cell(image)) is None


def _column(at: int, header: Line | None, body: list[Line], find: Find) -> _Column:
    cells = [line.cell(at) for line in sample_of(body)]
    found = [find(cell) if cell else [] for cell in cells]
    whole = [line.cell(at) for line in body]
    hits = len({cell for cell, rows in zip(cells, found, strict=True) if rows}) / len(set(cells)) * len(set(whole))
    title = (header.cell(at) or columns.UNNAMED) if header else ""
    return _Column(at, title, cells, found, hits, counts_up(whole))


def _likeliest(table: list[_Column]) -> list[_Column]:
    """The columns between which nothing decides. Any whole number may be an image's name, so names count for more."""
    naming = [column for column in table if column.hits]
    most = max((column.hits for column in naming), default=0)
    texts = [c for c in naming if not c.is_numeric and (c.has_file_names or 2 * c.hits >= most)]
    if not texts:
        return _likeliest_numbers([column for column in naming if column.is_numeric], table)
    most = max(column.hits for column in texts)
    titled = [column for column in texts if 2 * column.hits >= most and columns.image_rank(column.title) is not None]
    if titled:
        return [min(titled, key=lambda column: columns.image_rank(column.title) or 0)]
    texts = [column for column in texts if column.has_file_names] or texts
    return _best(texts)


def _likeliest_numbers(naming: list[_Column], table: list[_Column]) -> list[_Column]:
    if titled := [column for column in naming if columns.is_image_id(column.title)]:
        return _best(titled)
    naming = [column for column in naming if _may_number_images(column)]
    ids = [column for column in naming if columns.image_rank(column.title) is not None]
    others = [column for column in naming if not columns.is_row_number(column.title)]
    if shuffled := [column for column in ids if not column.is_counter]:
        best = _best(shuffled)
        return best + [c for c in others if c not in ids and not c.is_counter and c.hits >= best[0].hits > _FEW_LINES]
    best = _best(others) if others and 2 * _best(others)[0].hits >= _best(naming)[0].hits else _best(naming)
    best = [column for column in ids if column not in best] + best
    # File names that fit no image. Images from the web, though, are usually saved under their rows' numbers.
    rest = [column for column in table if column not in best and any(column.cells) and not _is_web(column)]
    if lost := [column for column in rest if column.has_file_names or columns.is_image_id(column.title)]:
        return [*best, *lost] if any(column.is_counter for column in best) else []
    rest = [column for column in rest if column.has_ids and not columns.is_row_number(column.title)]
    if best and all(columns.is_row_number(column.title) for column in best):
        return best + rest
    if best and all(column.is_counter for column in best):  # names such as img_7, unlike those of products
        return best + [c for c in rest if columns.image_rank(c.title) is not None and _have_digits(c.cells)]
    return best


def _have_digits(cells: list[str]) -> bool:
    return all(re.search(r"\d", cell) for cell in cells)


def _is_one_off(column: _Column, body: list[Line], find: Find) -> bool:
    """Whether it counts from 0 and the images from 1, or the other way round."""
    first, last = body[0].cell(column.at), body[-1].cell(column.at)
    if not (column.is_counter and first in ("0", "1") and last.isdecimal() and int(last) == int(first) + len(body) - 1):
        return False
    ends, step = (int(first), int(last)), 1 if first == "0" else -1
    return not all(find(str(end)) for end in ends) and all(find(str(end + step)) for end in ends)


def _may_number_images(column: _Column) -> bool:
    if columns.image_rank(column.title) is not None or columns.is_row_number(column.title):
        return True
    is_varied = 2 * len(set(column.cells)) > len(column.cells)
    return is_varied and not columns.is_label(column.title) and not columns.is_measurement(column.title)


def _best(candidates: list[_Column]) -> list[_Column]:
    ranked = sorted(candidates, key=lambda column: -column.hits)
    return [column for column in ranked if column.hits >= _CLOSE_SHARE * ranked[0].hits]


def _is_web(column: _Column) -> bool:
    return any(cell.startswith(("http://", "https://")) for cell in column.cells)


def _agree(first: _Column, second: _Column) -> bool:
    both = [(own, other) for own, other in zip(first.found, second.found, strict=True) if own and other]
    return bool(both) and all(set(own) & set(other) for own, other in both)
