"""One-hot columns, with a 1, an x or a yes under each line's class."""

import functools

from sst_ray.data.sources.lists.cells import Line
from sst_ray.data.sources.names import some
from sst_ray.errors import InputError

_BOOLEANS = {"true": True, "x": True, "yes": True, "false": False, "no": False, "": False}
_LINES_PER_ODD_ONE = 10


def is_mostly_boolean(cells: list[str]) -> bool:
    return any(cells) and sum(as_boolean(cell) is not None for cell in cells) > 0.8 * len(cells)


def is_a_class(column: str, columns: dict[str, list[str]]) -> bool:
    """Whether a column with a name such as `label` is one class among the others, and not a yes or no of its own."""
    totals: dict[bool, list[int]] = {True: [], False: []}
    for cell, line in zip(columns[column], zip(*columns.values(), strict=True), strict=True):
        totals[bool(as_boolean(cell))].append(sum(bool(as_boolean(own)) for own in line))
    if len(columns) > 2 and 0 not in totals[False]:  # no line is without a class
        return True
    return bool(totals[False]) and all(
        _LINES_PER_ODD_ONE * (len(own) - own.count(1)) <= len(own) for own in totals.values()
    )


def labels_of(name: str, columns: dict[str, list[str]], data: list[Line]) -> list[str | None]:
    """A few lines may mark no class or several. They get no label."""
    marked: list[list[str]] = [[] for _ in data]
    for label, cells in columns.items():
        for line, cell, own in zip(data, cells, marked, strict=True):
            if (is_marked := as_boolean(cell)) is None:
                raise InputError(f"{name}, line {line.number} has {cell} in the column {label}. Make it 0 or 1.")
            own += [label] * is_marked
    odd = sum(len(own) != 1 for own in marked)
    if odd > max(1, len(marked) // _LINES_PER_ODD_ONE):
        raise InputError(
            f"In {name}, {odd} of {len(marked)} lines mark none or several of {some(columns)}, and an image has one "
            "class. Mend them, or learn one column with --set read.label_column=NAME."
        )
    return [own[0] if len(own) == 1 else None for own in marked]


@functools.lru_cache(1024)
def as_boolean(cell: str) -> bool | None:
    try:
        return {0.0: False, 1.0: True}.get(float(cell.replace(",", ".")))
    except ValueError:
        return _BOOLEANS.get(cell.lower())
