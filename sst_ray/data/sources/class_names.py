"""Checks class names for two spellings of one class, several labels in one name, and names that mean no label."""

import re
import unicodedata
from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence

import pyarrow as pa
import pyarrow.compute as pc

from sst_ray.data import large
from sst_ray.data.options import ReadOptions
from sst_ray.data.rows import counts, with_columns
from sst_ray.errors import InputError

_NO_CLASS = re.compile(r"(?i)[\W_]*(no[\W_]?labels?|(un|not[\W_]?)(label+ed|annotated))[\W_]*")
_SEPARATORS = re.compile(r"[\s;|,+&/]+")
_LIST_SEPARATORS = re.compile(r"\s*[;|]\s*")
_PRINTED_LIST = re.compile(r"""[\[{(]\s*['"]|\[[\d., ]*\]$""")


def unify_classes(rows: pa.Table, options: ReadOptions, where: str, known: Sequence[str] = ()) -> pa.Table:
    """The rows with one spelling for each class: that in `known`, the classes of a model or of earlier sources.

    Names that differ only in letter case are an InputError about `where`, unless `read.label_case` decides.
    """
    spelling = spellings(counts(rows["label"]), known, options.label_case == "lower")
    if options.label_case is None:
        by_folded = {_visible(name).casefold(): name for name in known}
        for name in sorted(set(spelling.values()) - set(known)):
            if (other := by_folded.setdefault(_visible(name).casefold(), name)) != name:
                found = f"label {name} for the class {other}" if other in known else f"labels {other} and {name}"
                raise InputError(
                    f"{where} has the {found}, and they differ only in letter case. "
                    "Join them with --set read.label_case=lower, or keep both with --set read.label_case=keep."
                )
    return _renamed(rows, spelling)


def spellings(names: Iterable[str], known: Sequence[str] = (), lower: bool = False) -> dict[str, str]:
    """Maps names that look the same to one of them. Any other name is kept as it is, as stage keys depend on it."""
    case = str.lower if lower else str
    first = {case(_visible(name)): name for name in known}
    found = {name: name for name in known}
    ordered = sorted(set(names), key=lambda name: (name != _visible(name), name))  # as people type them, if possible
    return {name: found.get(name) or first.setdefault(case(_visible(name)), case(name)) for name in ordered}


def placeholders(names: Collection[str]) -> set[str]:
    """Names such as CVAT's `no_label`, which are classes only beside one such as `with_label`."""
    found = {name for name in names if _NO_CLASS.fullmatch(name)}
    return set() if any("label" in name.lower() for name in names if name not in found) else found


def printed_list(names: Iterable[str]) -> str | None:
    """A name such as ['scab', 'rust']."""
    return next((name for name in sorted(names) if _PRINTED_LIST.match(name)), None)


def joined_labels(names: Collection[str]) -> list[str]:
    """Names such as `scab rust`, where the other names show them to be several labels, unlike `sea lion`."""
    ordered = {name: tuple(filter(None, _SEPARATORS.split(name))) for name in sorted(names)}
    alone = {own[0] for own in ordered.values() if len(own) == 1}
    orders: dict[frozenset[str], set[tuple[str, ...]]] = defaultdict(set)
    for own in ordered.values():
        orders[frozenset(own)].add(own)

    def is_joined(name: str, own: tuple[str, ...]) -> bool:
        is_reordered = len(set(own)) == len(own) and sum(len(other) == len(own) for other in orders[frozenset(own)]) > 1
        is_numbers = all(map(str.isdecimal, name.split())) and any(map(str.isdecimal, alone))
        return alone >= set(own) or is_reordered or is_numbers or not alone.isdisjoint(_LIST_SEPARATORS.split(name))

    # Tags that never stand alone: a few words make many names, and most names are another name plus one word.
    longer = [name for name, own in ordered.items() if any(frozenset(own) - {word} in orders for word in own)]
    if 2 * len(longer) > len(ordered) > len(frozenset().union(*orders)):
        return longer
    return [name for name, own in ordered.items() if len(set(own)) > 1 and is_joined(name, own)]


def _visible(name: str) -> str:
    """macOS stores accents in another form than editors type them, and stray spaces do not show."""
    return " ".join(unicodedata.normalize("NFC", name).split())


def _renamed(rows: pa.Table, spelling: dict[str, str]) -> pa.Table:
    if all(old == new for old, new in spelling.items()):
        return rows
    old, new = pa.array(list(spelling)), pa.array(list(spelling.values()))
    labels = (pa.table({"label": new.take(pc.index_in(part["label"], old))}) for part in large.parts(rows))
    return with_columns(rows, label=large.gathered(labels)[0])
