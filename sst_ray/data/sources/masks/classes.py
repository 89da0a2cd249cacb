"""Works out from the labelled masks how they are encoded and what their classes are."""

import re
from collections.abc import Callable, Sequence
from typing import NamedTuple

from sst_ray.data.images.blurred_masks import DRIFT
from sst_ray.data.images.encoding import GREY, IGNORED, NO_VALUE, Encoding, Kind
from sst_ray.data.sources.masks.class_tables import ClassTable, means_ignore, means_void
from sst_ray.data.sources.masks.values import MaskValues
from sst_ray.data.sources.names import some
from sst_ray.errors import InputError

_VOIDS = {255, 65535}  # the largest value of 8 and of 16 bits
_LARGEST_VALUE = 65535  # that a predicted PNG can hold


class MaskClasses(NamedTuple):
    encoding: Encoding
    names: list[str]  # of the encoding's values
    notes: list[str]


def find_classes(
    masks: MaskValues,
    ignore: Sequence[int | str] | None = None,
    given: list[str] | None = None,
    tables: Sequence[ClassTable] = (),
    read_eval: Callable[[], MaskValues] = MaskValues,
) -> MaskClasses:
    """`ignore` and the `given` names are the user's. `read_eval` reads the masks that score the model."""
    kind = masks.kind()
    files = masks.files(kind)
    encoding = Encoding(kind=kind, palette=masks.palette() if kind == "palette" else ())
    ignored = {_value(entry, kind) for entry in ignore or []} | {value for value in files if value < 0}
    found = [value for value in files if value not in ignored]
    if len(found) != len(given or []) and masks.is_blurred(kind):
        encoding, found = Encoding(kind=kind, blurred=True), _levels(masks, kind, ignored, len(given or []))
    else:
        if len(found) != len(given or []) and not _name_all(tables, found):
            masks.refuse_two_encodings(encoding, ignored)
        others = [value for value in found if value not in _VOIDS]
        are_all_named = len(found) == len(given or []) and max(others, default=0) >= len(found)  # as 0, 38 and 255 are
        if ignore is None and kind != "colour" and _are_small(others) and not are_all_named:
            stated = {entry.number for table in tables for entry in table.entries if not means_void(entry.name)}
            ignored |= ({255} | (_VOIDS & set(found))) - stated  # beside 0 alone, 255 is the foreground
            found = [value for value in found if value not in ignored]

    table, named = _agreed_names(tables, encoding, set(found))
    listed = {value: name for value, name in named.items() if value >= 0 and value not in ignored}
    if ignore is None:
        listed = {value: name for value, name in listed.items() if not means_ignore(name)}
    if table and (not given or sorted(given) == sorted(listed.values())):
        ignored |= {value for value in named if value not in listed}
        values = list(listed) if kind == "colour" else sorted(listed)
        values.sort(key=lambda value: given.index(listed[value]) if given else 0)
        names, origin = [listed[value] for value in values], table.key
    else:
        is_open = kind != "colour" and not encoding.blurred
        values = _with_absent(found, ignored, len(given or []), masks, read_eval) if is_open else found
        names, origin, table = given or list(map(encoding.name_of, values)), "`classes`" if given else "", None

    encoding = encoding.model_copy(update={"values": tuple(values), "ignored": tuple(sorted(ignored))})
    _refuse_misfits(masks, encoding, found, len(names))
    refuse_other_names(tables if table else (), encoding, names)
    pairs = (f"{name} is {encoding.name_of(value)}" for name, value in zip(names, values, strict=True))
    notes = [f"The classes are named by {origin}: {some(pairs, 32)}."] if origin else []
    cause = "`classes` gives other names" if given else "it does not have all the values of the masks"
    unused = [other.key for other in tables if not table or not other.names(encoding, set(found))]
    notes += [f"{some(unused)} is not used, as {cause}."] if unused else []
    if encoding.blurred:
        notes.append(f"The masks have noise or soft edges, so a pixel takes the nearest of {some(map(str, found))}.")
    return MaskClasses(encoding, names, notes + ignored_notes(encoding))


def ignored_notes(encoding: Encoding) -> list[str]:
    listed = some(map(encoding.name_of, encoding.ignored))
    return [f"Any pixels of value {listed} are ignored."] if listed else []


def refuse_other_encoding(masks: MaskValues, encoding: Encoding) -> None:
    """Refuses masks that `encoding` would read without complaint, though they are saved in another way."""
    files = masks.files(encoding.kind)
    if encoding.blurred:
        known = [*encoding.values, *encoding.ignored]
        levels = masks.filling_levels() if masks.is_blurred("grey") else [value for value in files if value >= 0]
        nearest = [min(known, key=lambda value: abs(value - level)) for level in levels]
        for at, level in enumerate(levels):
            is_number = 0 < level < 16 and at > 0 and nearest[at] == nearest[at - 1]
            if is_number or abs(nearest[at] - level) > max(known) / 8:
                raise InputError(
                    f"{files.get(level, files[max(files)])[0]} has the value {level}, and the classes are "
                    f"{some(map(str, encoding.values))}. Save these masks as the labelled ones are."
                )
    elif 255 in encoding.ignored and 255 in files:
        if set(files) == {0, 255} and set(files[0]) & set(files[255]):
            raise InputError(
                f"{files[255][0]} and the masks beside it have only the values 0 and 255, but the classes are "
                f"{some(map(str, encoding.values))}, and 255 is ignored. Save these masks as the labelled ones are."
            )
        # Where nearly all masks hold an object or ignored pixels, chance alone would put both into some.
        masks.refuse_two_encodings(encoding, set(), least_share=0.5)


def refuse_other_names(tables: Sequence[ClassTable], encoding: Encoding, names: list[str]) -> None:
    """Refuses a source whose table gives one of the classes another value."""
    value_of = dict(zip(names, encoding.values, strict=True))
    for table in [table for table in tables if table.states_values] or tables:
        theirs = table.names(encoding, set(encoding.values)) or table.names(encoding, {encoding.values[0]}) or {}
        for value, name in theirs.items():
            if value_of.get(name, value) != value and theirs.get(value_of[name]) != name:
                raise InputError(
                    f"{table.key} gives {name} the value {encoding.name_of(value)}, and in the labelled masks it is "
                    f"{encoding.name_of(value_of[name])}. Export both with the same classes in the same order."
                )


def _levels(masks: MaskValues, kind: Kind, ignored: set[int], count: int) -> list[int]:
    """JPEG may have moved a level by a little from the value that the user knows it by."""
    levels = masks.levels(kind, count)
    return [level for level in levels if all(value < 0 or abs(level - value) > DRIFT for value in ignored)]


def _name_all(tables: Sequence[ClassTable], found: list[int]) -> bool:
    """Whether a table states these very values."""
    stated = ({value for e in table.entries for value in (e.number, e.colour)} for table in tables)
    return any(set(found) <= values for values in stated)


def _agreed_names(
    tables: Sequence[ClassTable], encoding: Encoding, found: set[int]
) -> tuple[ClassTable | None, dict[int, str]]:
    readings = [(table, names) for table in tables if (names := table.names(encoding, found))]
    # A table that states its values outranks a bare list of names.
    readings = [pair for pair in readings if pair[0].states_values] or readings
    for table, names in readings[1:]:
        first, theirs = readings[0]
        if value := [value for value in sorted(found) if names[value] != theirs[value]]:
            raise InputError(
                f"{first.key} calls the value {encoding.name_of(value[0])} {theirs[value[0]]}, and {table.key} calls "
                f"it {names[value[0]]}. Export the masks with the same classes, or remove the table that is wrong."
            )
    return readings[0] if readings else (None, {})


def _with_absent(
    found: list[int], ignored: set[int], count: int, masks: MaskValues, read_eval: Callable[[], MaskValues]
) -> list[int]:
    """The values of the classes. Class numbers include those that no labelled mask happens to have."""
    kind = masks.kind()
    usual = _without_strays(found, masks.files(kind), len(masks))
    are_numbers = _are_small(usual) and usual[-1] - usual[0] + 1 < 2 * len(usual)  # fewer are absent than present
    if count:
        has_gaps = are_numbers and usual[-1] - usual[0] >= len(usual) + len(ignored & set(range(usual[0], usual[-1])))
        if len(usual) == len(found) == count and not (has_gaps and len(found) > 2):
            return found
        return [value for value in range(count + len(ignored)) if value not in ignored][:count]
    if not _are_small(usual):
        return found
    between = [value for value in range(usual[0], usual[-1] + 1) if value not in ignored]
    if are_numbers:
        return between
    theirs = read_eval().files(kind).keys() & between
    # Masks that share no class but the background with these are saved in another way.
    return sorted({*usual, *theirs}) if theirs & set(usual[1:]) else usual


def _without_strays(values: list[int], files: dict[int, list[str]], masks: int) -> list[int]:
    """Drops values that lie far above class numbers and occur in one mask of several."""
    kept = values
    while len(kept) > 2 and len(files[kept[-1]]) == 1 < masks and kept[-1] > 2 * kept[-2] + 20:
        kept = kept[:-1]
    return kept if _are_small(kept) else values


def _are_small(values: list[int]) -> bool:
    """Whether these may be class numbers, as opposed to grey levels that were chosen to be seen."""
    return len(values) >= 2 and values[-1] < max(48, 3 * len(values)) and values[-1] < 255


def _refuse_misfits(masks: MaskValues, encoding: Encoding, found: list[int], count: int) -> None:
    files, values = masks.files(encoding.kind), encoding.values
    listed = some(map(encoding.name_of, values))
    if strange := sorted(set(found) - {*values, *encoding.ignored}):
        raise InputError(
            f"{files[strange[0]][0]} has the value {encoding.name_of(strange[0])}, which is outside the classes "
            f"({listed}). Mend the mask, add --ignore-label {strange[0]}, or name all classes with `classes`."
        )
    if len(values) > IGNORED or (encoding.kind != "colour" and max(values, default=0) > _LARGEST_VALUE):
        raise masks.too_many_values()
    if len(values) < 2 or len(values) != count:
        wanted = f"`classes` names {count}" if len(values) != count else "at least two are needed"
        negative = " Negative values and NaN are never classes." if min(files) < 0 else ""
        raise InputError(
            f"The masks, such as {files[min(files)][0]}, have {len(values)} classes ({listed}), but {wanted}."
            f"{negative} Check the masks and --ignore-label."
        )


def _value(given: int | str, kind: Kind) -> int:
    if str(given).lower() in ("nan", "inf", "-inf"):
        return NO_VALUE
    if re.fullmatch(r"-?\d+", str(given)):
        return max(int(given), NO_VALUE) * (GREY if kind == "colour" and 0 <= int(given) < 256 else 1)
    if not re.fullmatch(r"#[0-9a-fA-F]{6}", str(given)) or kind == "palette":
        raise InputError(
            f"--ignore-label {given} is not a value of these masks. Give a number, or a colour as #rrggbb."
        )
    return int(str(given)[1:], 16) // (1 if kind == "colour" else GREY)
