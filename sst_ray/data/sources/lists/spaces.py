"""Lists whose cells end at spaces. Names and labels may hold spaces too, so the images decide where a name ends."""

import re
from collections import defaultdict

from sst_ray.data.sources.lists import columns
from sst_ray.data.sources.lists.cells import Line, is_number, sample_of, text_lines
from sst_ray.data.sources.lists.lookup import ImageLookup

_MOST_WORDS_BEFORE, _MOST_WORDS = 4, 16


def best_reading(lines: list[Line], text: str, lookup: ImageLookup) -> list[Line]:
    """The text cut around the names of images, if that finds more images than its `lines` as they were cut."""
    odd = [line for line in lines if not any(_is_name(cell, lookup) for cell in line.cells[:_MOST_WORDS_BEFORE])]
    if not odd:
        return lines
    sample = list({line.number: line for line in (*sample_of(lines), *sample_of(odd))}.values())
    texts = text_lines(text)
    first = texts[min(texts)].split()
    has_header = not _name_in(texts[min(texts)], lookup) and any(map(columns.is_label, first))

    def cut(number: int) -> Line:
        return Line(number, _around_name(texts[number], lookup, has_header and len(first) > 2))

    found = _images_named([cut(line.number) for line in sample if line.number in texts], lookup)
    is_better = found > _images_named(sample, lookup) and 2 * found[0] >= len(sample)
    return list(map(cut, texts)) if is_better else lines


def _is_name(cell: str, lookup: ImageLookup) -> bool:
    return not cell.isdecimal() and lookup.fits_exactly(cell)


def _images_named(lines: list[Line], lookup: ImageLookup) -> tuple[int, int]:
    """By the best column: at all, and letter for letter."""
    by_column = defaultdict(set)
    for line in lines:
        for at, cell in enumerate(line.cells):
            if cell and lookup.find(cell):
                by_column[at].add(cell)
    return max(((len(own), sum(map(lookup.fits_exactly, own))) for own in by_column.values()), default=(0, 0))


def _around_name(text: str, lookup: ImageLookup, is_table: bool) -> list[str]:
    if not (span := _name_in(text, lookup)):
        return text.split()
    cells = str.split if is_table else _label_and_numbers
    return [cell.strip('"') for cell in (*cells(text[: span[0]]), text[slice(*span)], *cells(text[span[1] :]))]


def _name_in(text: str, lookup: ImageLookup) -> tuple[int, int] | None:
    """The longest run of words that names an image. A bare number does not count, as it may be the row's."""
    words = list(re.finditer(r"\S+", text))[:_MOST_WORDS]
    # What follows a slash is still the path.
    starts = [word.start() for word in words[:_MOST_WORDS_BEFORE] if not re.search(r"[/\\]", text[: word.start()])]
    spans = [(start, word.end()) for start in starts for word in words if word.end() > start]
    names = {span: text[slice(*span)].strip('"') for span in sorted(spans, key=lambda span: span[0] - span[1])}
    names = {span: name for span, name in names.items() if not name.isdecimal()}
    exact = next((span for span, name in names.items() if lookup.fits_exactly(name)), None)
    return exact or next((span for span, name in names.items() if lookup.find(name)), None)


def _label_and_numbers(text: str) -> list[str]:
    """`sea lion` and `grade 2` are one cell. Numbers that stand alone or in a row, as those of a box, are one each."""
    words = text.split()
    end = len(words)
    while end and is_number(words[end - 1]):
        end -= 1
    if end and end == len(words) - 1:
        end += 1
    return [" ".join(words[:end])] * bool(end) + words[end:]
