"""Applies the labels and parts of lists, whether those lie among the images or are the source."""

import posixpath
from collections import defaultdict
from functools import cached_property

from sst_ray.data.options import ReadOptions
from sst_ray.data.rows import Listing, Skipped, refuse_mostly_unreadable, values, with_columns
from sst_ray.data.sources.class_names import spellings
from sst_ray.data.sources.lists import selection, splits
from sst_ray.data.sources.lists.cells import counts_up, read_lines
from sst_ray.data.sources.lists.lookup import ImageLookup
from sst_ray.data.sources.lists.parsing import ParsedList, parse_list
from sst_ray.data.sources.lists.selection import CHOOSE, GUESSES, Document
from sst_ray.data.sources.names import some
from sst_ray.data.sources.parts import most_held_out
from sst_ray.data.sources.unused import UnusedFiles
from sst_ray.errors import InputError

CONFLICT = "it is listed with conflicting labels"
_Given = dict[int, set[str]]  # each listed row's labels


class ListLabels:
    """Applies lists to a listing. A list that is the source also decides which images belong."""

    def __init__(
        self, source: str, listing: Listing, options: ReadOptions, is_source: bool, unused: UnusedFiles
    ) -> None:
        self._source, self._listing, self._options = source, listing, options
        self._is_source, self._unused = is_source, unused
        self.with_labels: list[str] = []  # the lists that have labels, or may have

    @cached_property
    def _lookup(self) -> ImageLookup:
        return ImageLookup(self._listing.rows)

    def annotate(self, documents: list[Document]) -> bool:
        """Returns whether the lists gave the labels."""
        listing, options = self._listing, self._options
        is_undivided = listing.rows["part"].null_count == len(listing.rows)
        parts = splits.parts_of_lists([document.key for document in documents], by_folder=is_undivided)
        is_only_source = self._is_source and len(documents) == 1
        lists = [parsed for own in documents if (parsed := self._read(own, parts[own.key], is_only_source))]
        if not lists:
            return False
        self._take_parts(lists)
        labels = self._spelled_alike(values(listing.rows["label"]), lists)
        self._drop_foreign_labels(lists, labels)
        given = {} if options.labels == "folders" else self._labels_given(lists)
        self.with_labels += [parsed.name for parsed in lists if parsed.has_labels or parsed.problem or parsed.hint]
        is_chosen = self._is_source or options.labels is not None or options.label_column is not None
        is_used = bool(given) and (is_chosen or self._overrules(lists, given, labels))
        labels = [None] * len(labels) if is_used else labels
        added = {at for at in given if labels[at] is None}
        for at in added:
            labels[at] = min(given[at])
        if is_used:
            listing.layout = f"labels in {some((parsed.name for parsed in lists if parsed.has_labels), 3)}"
        for parsed in lists:
            self._mention(parsed, added, is_used or len(set(labels) - {None}) > 1, is_used)

        conflicts = {at: own for at, own in given.items() if len(own) > 1}
        listing.skipped += [
            Skipped(self._source, self._lookup.keys[at], f"{CONFLICT}: {some(sorted(own))}")
            for at, own in conflicts.items()
        ]
        listed = {entry.found[0] for parsed in lists for entry in parsed.entries if len(entry.found) == 1}
        kept = [at not in conflicts and (at in listed or not self._is_source) for at in range(len(labels))]
        listing.rows = with_columns(listing.rows, label=labels).filter(kept)
        return is_used

    def _read(self, document: Document, part: str | None, is_only_source: bool) -> ParsedList | None:
        key, options = document.key, self._options
        is_asked_for = self._is_source or selection.is_named(key, options)
        is_tentative = not (is_asked_for or selection.is_plainly_a_list(key))
        try:
            lines = read_lines(key, document.content)
        except InputError as error:
            self._cannot_use(key, str(error), is_tentative)
            return None
        reason = selection.own_output(lines, options)
        if reason and not (is_only_source or selection.is_named_exactly(key, options)):
            remedy = "If you have corrected them, add --set read.labels=NAME." if reason == GUESSES else ""
            self._unused.add(key, reason, remedy)
            return None
        parsed = parse_list(document, lines, self._lookup, part, options, with_labels=True)
        parsed.is_tentative = is_tentative
        if reason == GUESSES and parsed.has_labels:
            parsed.note = f"The labels in {key} are a model's predictions, unless you have corrected them."
        if not is_asked_for and self._numbers_classes(parsed):
            self._unused.add(key, "it numbers classes, not images", "If not, add --set read.labels=NAME.")
        elif parsed.problem and (is_tentative or not parsed.entries):
            self._cannot_use(key, parsed.problem, is_tentative)
        elif is_tentative and 2 * sum(len(entry.found) == 1 for entry in parsed.entries) < len(parsed.entries):
            self._unused.add(key, "most of its lines name no image, or several")
        elif parsed.entries:
            return parsed
        elif self._is_source:
            example = f" Its last line is: {some(lines[-1].cells)}." if lines else ""
            raise InputError(
                f"{self._source} names no image in {document.folder}.{example} "
                "If the images are elsewhere, add --set read.image_folder=FOLDER."
            )
        else:
            remedy = "For images that are elsewhere, give the list as the source, with --set read.image_folder=FOLDER."
            self._unused.add(key, "it names none of the images", "" if is_tentative else remedy)
        return None

    def _cannot_use(self, key: str, cause: str, is_tentative: bool) -> None:
        if self._is_source:
            raise InputError(cause)
        if self._options.labels == "folders":
            self._unused.add(key, "read.labels is folders")
        elif is_tentative:
            self._unused.add(key, "it cannot be read as a list", cause)
        else:
            self.with_labels.append(key)
            self._listing.problems.append(f"{cause} If it holds no labels, add --set read.labels=folders.")

    def _numbers_classes(self, parsed: ParsedList) -> bool:
        """Whether it is `0,cat` and `1,dog`, beside many images of which two are called 0 and 1."""
        labels = {entry.label for entry in parsed.entries if entry.found}
        is_one_each = None not in labels and len(labels) == sum(bool(entry.found) for entry in parsed.entries)
        is_short = 2 * len(parsed.entries) <= len(self._listing.rows)
        return is_one_each and is_short and not parsed.has_parts and counts_up([entry.cell for entry in parsed.entries])

    def _take_parts(self, lists: list[ParsedList]) -> None:
        divisions = [{at: e.part for e in parsed.entries if e.part for at in e.found} for parsed in lists]
        parts = values(self._listing.rows["part"])
        is_folds = splits.are_folds(divisions)
        is_division = splits.is_division(divisions, len(parts))
        for parsed, own in zip(lists, divisions, strict=True):
            if own and is_folds:
                remedy = "Choose one with a pattern, as in --set read.labels='*1.txt'."
                self._unused.add(parsed.name, "lists divide the images in several ways", remedy, "The parts in ")
            if is_folds or (parsed.is_tentative and not is_division):
                parsed.drop("part")
                continue
            for at, part in own.items():
                parts[at] = most_held_out(parts[at], part)
        self._listing.rows = with_columns(self._listing.rows, part=parts)

    def _drop_foreign_labels(self, lists: list[ParsedList], labels: list[str | None]) -> None:
        """What a tentative list has beside its images counts only if it could be the classes that others give."""
        known = set(filter(None, labels))
        known = set().union(known if len(known) > 1 else (), *(s.labels for s in lists if not s.is_tentative))
        for parsed in lists:
            if parsed.is_tentative and parsed.is_guess and known and known.isdisjoint(parsed.labels):
                parsed.drop("label")
                self._unused.add(parsed.name, "the source has other classes", CHOOSE, "The labels in ")

    def _spelled_alike(self, labels: list[str | None], lists: list[ParsedList]) -> list[str | None]:
        """Respells the lists and the folders' labels, so that two forms of an accent are no disagreement."""
        names = {*labels, *(entry.label for parsed in lists for entry in parsed.entries)}
        spelling = spellings(filter(None, names))
        if all(old == new for old, new in spelling.items()):
            return labels
        for parsed in lists:
            parsed.entries = [entry._replace(label=spelling.get(entry.label or "")) for entry in parsed.entries]
        return [spelling.get(label or "") for label in labels]

    def _labels_given(self, lists: list[ParsedList]) -> _Given:
        """Lines that name no image, or several, are reported."""
        given: _Given = defaultdict(set)
        giver: dict[int, str] = {}
        for parsed in lists:
            lost = []
            for line, cell, found, label, _ in parsed.entries:
                if len(found) != 1:
                    cause = f"fits {len(found)} files. Give more of its path" if found else "is not among the images"
                    lost.append(Skipped(self._source, cell, f"it is listed in {parsed.name}, line {line}, and {cause}"))
                elif label is not None:
                    at = found[0]
                    if giver.setdefault(at, parsed.name) != parsed.name and label not in given[at]:
                        parsed.problem = (
                            f"{giver[at]} and {parsed.name} give {cell} different labels. "
                            "Choose a list with --set read.labels=NAME."
                        )
                    else:
                        given[at].add(label)
            self._listing.skipped += lost
            try:
                refuse_mostly_unreadable(len(parsed.entries) - len(lost), lost)
            except InputError as error:
                if self._is_source:
                    raise
                parsed.problem = str(error)
            if parsed.problem:
                self._listing.problems.append(parsed.problem)
        return given

    def _overrules(self, lists: list[ParsedList], given: _Given, labels: list[str | None]) -> bool:
        """Whether lists replace the labels of folders. Where either could be meant, that is a problem.

        Where they only add to them, `given` and `labels` are brought to the same names.
        """
        by_folder = _listed_by_folder(given, labels)
        listed = {label for own in given.values() for label in own}
        if listed & set(by_folder):  # then a folder of several classes, under another name, is no class itself
            mixed = {folder for folder, own in by_folder.items() if len(own) > 1 and folder not in listed}
            labels[:] = [None if label in mixed else label for label in labels]
            by_folder = _listed_by_folder(given, labels)
        differing = [at for at, own in given.items() if labels[at] is not None and labels[at] not in own]
        if not differing:
            return all(label is None or at in given for at, label in enumerate(labels))
        folder_of = {label: folder for folder, own in by_folder.items() for label in own}
        is_renaming = 1 < len(by_folder) == len(folder_of) == sum(map(len, by_folder.values()))
        if is_renaming and all(label.isdecimal() for label in listed) and _keep_their_numbers(folder_of):
            for at, own in given.items():  # the same classes: names are of more use than numbers
                given[at] = {folder_of.get(label, label) for label in own}
            return False
        parsed = next(parsed for parsed in lists if parsed.has_labels)
        if listed & set(by_folder) or (parsed.is_guess and len(by_folder) > 1 and not is_renaming):
            at = differing[0]
            parsed = next(parsed for parsed in lists if any(e.label and e.found == [at] for e in parsed.entries))
            self._listing.problems.append(
                f"In {self._source}, {self._lookup.keys[at]} is {labels[at]} by its folder and {some(given[at])} by a "
                f"list. Choose with --set read.labels=folders or --set read.labels={posixpath.basename(parsed.name)}."
            )
        return True

    def _mention(self, parsed: ParsedList, added: set[int], has_classes: bool, is_used: bool) -> None:
        """Says what became of a list. `added` are the rows that have their labels from lists."""
        if parsed.undivided:
            self._unused.add(parsed.undivided, "it names no parts", "To divide the images, write train, val or test.")
        if self._options.labels == "folders":
            if parsed.has_labels or not parsed.has_parts:
                self._unused.add(parsed.name, "read.labels is folders", what="The labels in " * parsed.has_parts)
        elif parsed.hint:
            if not (is_used or parsed.is_tentative) and (not has_classes or self._options.label_column):
                self._listing.problems.append(parsed.hint)
            else:
                what = "The other columns of " * parsed.has_parts
                self._unused.add(parsed.name, "no column is clearly the label", parsed.hint, what)
        elif any(entry.label and added.intersection(entry.found) for entry in parsed.entries):
            self._listing.notes += filter(None, [parsed.note])
        elif not (parsed.problem or parsed.has_parts or self._is_source or parsed.name in self._unused):
            self._unused.add(parsed.name, "it adds no label to those of the images")


def _listed_by_folder(given: _Given, labels: list[str | None]) -> dict[str, set[str]]:
    found: dict[str, set[str]] = defaultdict(set)
    for at, own in given.items():
        if folder := labels[at]:
            found[folder] |= own
    return found


def _keep_their_numbers(folder_of: dict[str, str]) -> bool:
    """False if a list calls the images of the folder 1/ class 2, and there is also a folder 2/."""
    folders = set(folder_of.values())
    return all(label == folder or label not in folders for label, folder in folder_of.items())
