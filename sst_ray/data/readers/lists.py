"""Labels and parts from lists of files: CSV, TSV, JSON Lines and text, found among the images or given as SRC."""

import posixpath
from collections import defaultdict
from typing import NamedTuple

from sst_ray.data.names import some, without_ending
from sst_ray.data.options import ReadOptions
from sst_ray.data.parts import most_held_out, part_named
from sst_ray.data.readers.cells import read_lines
from sst_ray.data.readers.finder import Finder
from sst_ray.data.readers.sheet import Sheet, read_sheet
from sst_ray.data.rows import Listing, Skipped, refuse_mostly_unreadable, values, with_columns
from sst_ray.errors import InputError

CONFLICT = "it is listed with conflicting labels"


class Document(NamedTuple):
    key: str
    folder: str  # the path or URL that its cells are relative to
    content: bytes


def annotate(source: str, listing: Listing, documents: list[Document], options: ReadOptions, is_source: bool) -> bool:
    """Returns whether the lists gave the labels. A list that is the source also decides which images belong."""
    finder = Finder(listing.rows)
    sheets = [
        sheet for document in documents if (sheet := _read(source, document, finder, listing, options, is_source))
    ]
    if not sheets:
        return False
    parts = values(listing.rows["part"])
    for sheet in sheets:
        for entry in sheet.entries:
            for at in entry.found:
                parts[at] = most_held_out(parts[at], entry.part)
    listing.rows = with_columns(listing.rows, part=parts)

    given = {} if options.labels == "folders" else _labels_given(source, sheets, listing, is_source)
    labels = values(listing.rows["label"])
    is_chosen = is_source or options.labels is not None or options.label_column is not None
    is_used = bool(given) and (is_chosen or _overrules(source, sheets, given, labels, finder, listing))
    labels = [None] * len(labels) if is_used else labels
    for at, own in given.items():
        labels[at] = labels[at] or next(iter(own))
    if is_used:
        listing.layout = f"labels in {some((sheet.name for sheet in sheets if _has_labels(sheet)), 3)}"
    elif hints := [sheet.hint for sheet in sheets if sheet.hint and options.labels != "folders"]:
        (listing.notes if len(set(labels) - {None}) > 1 and not options.label_column else listing.doubts).append(
            hints[0]
        )

    conflicts = {at: own for at, own in given.items() if len(own) > 1}
    listing.skipped += [
        Skipped(source, finder.keys[at], f"{CONFLICT}: {some(sorted(own))}") for at, own in conflicts.items()
    ]
    listed = {entry.found[0] for sheet in sheets for entry in sheet.entries if len(entry.found) == 1}
    kept = [at not in conflicts and (at in listed or not is_source) for at in range(len(labels))]
    listing.rows = with_columns(listing.rows, label=labels).filter(kept)
    return is_used


def _read(
    source: str, document: Document, finder: Finder, listing: Listing, options: ReadOptions, is_source: bool
) -> Sheet | None:
    folder_key, name = posixpath.split(document.key)
    try:
        lines = read_lines(document.key, document.content)
    except InputError as error:
        if is_source:
            raise
        if options.labels != "folders":
            listing.doubts.append(f"{error} If it holds no labels, add --set read.labels=folders.")
        return None

    def find(cell: str, part: str | None) -> list[int]:
        return finder.find(cell, document.folder, folder_key, part)

    sheet = read_sheet(document.key, lines, find, part_named(without_ending(name)), options)
    if sheet.entries:
        return sheet
    example = f" Its last line is: {some(lines[-1].cells)}." if lines else ""
    if is_source:
        raise InputError(
            f"{source} names no image in {document.folder}.{example} "
            "If the images are elsewhere, add --set read.image_folder=FOLDER."
        )
    listing.notes.append(f"{document.key} is not used, as it names none of the images.")
    return None


def _labels_given(source: str, sheets: list[Sheet], listing: Listing, is_source: bool) -> dict[int, set[str]]:
    """Each listed row's labels. Lines that name no image, or several, are reported."""
    given: dict[int, set[str]] = defaultdict(set)
    giver: dict[int, str] = {}
    for sheet in sheets:
        lost = []
        for line, cell, found, label, _ in sheet.entries:
            if len(found) != 1:
                cause = f"fits {len(found)} files. Give more of its path" if found else "is not among the images"
                lost.append(Skipped(source, cell, f"it is listed in {sheet.name}, line {line}, and {cause}"))
            elif label is not None:
                at = found[0]
                if giver.setdefault(at, sheet.name) != sheet.name and label not in given[at]:
                    sheet.doubt = (
                        f"{giver[at]} and {sheet.name} give {cell} different labels. "
                        "Choose a list with --set read.labels=NAME."
                    )
                else:
                    given[at].add(label)
        listing.skipped += lost
        try:
            refuse_mostly_unreadable(len(sheet.entries) - len(lost), lost)
        except InputError as error:
            if is_source:
                raise
            sheet.doubt = str(error)
        if sheet.doubt:
            listing.doubts.append(sheet.doubt)
    return given


def _has_labels(sheet: Sheet) -> bool:
    return any(entry.label for entry in sheet.entries)


def _overrules(
    source: str,
    sheets: list[Sheet],
    given: dict[int, set[str]],
    labels: list[str | None],
    finder: Finder,
    listing: Listing,
) -> bool:
    """Whether lists replace the labels of folders. Where either could be meant, that is a doubt."""
    differing = [at for at, own in given.items() if labels[at] is not None and labels[at] not in own]
    if not differing:
        return all(label is None or at in given for at, label in enumerate(labels))
    classes = {labels[at] for at in given} - {None}
    sheet = next(sheet for sheet in sheets if _has_labels(sheet))
    pairs = {(labels[at], label) for at, own in given.items() for label in own}
    listed = {label for _, label in pairs}
    if len(classes) > 1 and len(pairs) == len(classes) == len(listed) and not classes & listed:
        return not all(label.isdecimal() for label in listed)  # the same classes: names are of more use than numbers
    if classes & listed or (sheet.is_guess and len(classes) > 1):
        at = differing[0]
        listing.doubts.append(
            f"In {source}, {finder.keys[at]} is {labels[at]} by its folder and {some(given[at])} by a list. "
            f"Choose with --set read.labels=folders or --set read.labels={posixpath.basename(sheet.name)}."
        )
    return True
