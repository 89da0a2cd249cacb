"""What every run knows of its data before anything is started."""

from dataclasses import dataclass, field
from functools import partial

import numpy as np
import pyarrow as pa

from sst_ray.config.run import RunSettings
from sst_ray.data import large
from sst_ray.data.images.load import read_signatures
from sst_ray.data.options import Role
from sst_ray.data.rows import (
    Listing,
    Skipped,
    counts,
    fingerprint,
    refuse_mostly_unreadable,
    skipped_rows,
    some_files,
    values,
    with_columns,
    without,
)
from sst_ray.data.sources.class_names import unify_classes
from sst_ray.data.sources.names import distinct
from sst_ray.data.sources.source import list_source, own_split
from sst_ray.data.streaming.stream import Segment, open_stream
from sst_ray.errors import InputError
from sst_ray.run.reserved import Reserved, SignedRows, copies
from sst_ray.tasks.image_task import ImageTask
from sst_ray.tasks.targets import matrix


@dataclass
class Sources:
    """Lists a run's sources, and collects what the user should hear about them."""

    settings: RunSettings
    index: str | None  # the folder for shard indexes
    skipped: list[Skipped] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    classes: list[str] = field(default_factory=list)  # as the labelled sources so far spell them

    def find(self, source: str, role: Role) -> Listing:
        return list_source(source, self.index, self.settings.read, role)

    def rows(self, source: str, role: Role) -> pa.Table:
        return self._noted(self.find(source, role)).rows

    def labelled(self, source: str, role: Role, flag: str) -> pa.Table:
        rows = with_labels(self.rows(source, role), source, flag, self.skipped)
        rows = unify_classes(rows, self.settings.read, f"{flag} {source}", self.classes)
        self.classes = sorted({*self.classes, *counts(rows["label"])})
        return rows

    def given_or_part(self, given: str | None, whole: str, role: Role) -> str | None:
        return given or (whole if own_split(whole, role, self.settings.read, self.index) else None)

    def stream(self, source: str, role: Role = "unlabeled") -> list[Segment]:
        settings = self.settings
        segments, listing = open_stream(
            source, settings.out, settings.read, settings.seed, partial(self.find, role=role)
        )
        self._noted(listing)
        return segments

    def readable(self, rows: pa.Table) -> SignedRows:
        """The rows that can be decoded."""
        marks, causes = read_signatures(rows)
        unreadable = skipped_rows(rows, causes)
        refuse_mostly_unreadable(len(rows) - len(causes), unreadable)
        self.skipped += unreadable
        return SignedRows(rows, marks).without(causes)

    def _noted(self, listing: Listing) -> Listing:
        self.skipped += listing.skipped
        self.notes += listing.notes
        return listing


@dataclass(kw_only=True)
class Inputs:
    stream: list[Segment]
    labeled: pa.Table | None
    val: pa.Table | None
    test: pa.Table | None
    classes: list[str]
    reserved: dict[str, Reserved] = field(default_factory=dict)  # by flag

    @property
    def headline(self) -> str:
        classes = f" in {len(self.classes):,} classes" if self.classes else ""
        unlabelled = sum(len(segment.rows) for segment in self.stream)
        return f"{len(self.labeled or []):,} labelled images{classes}, {unlabelled:,} unlabelled"

    @property
    def sets(self) -> list[pa.Table]:
        sets = self.labeled, self.val, self.test, *(segment.rows for segment in self.stream)
        return [rows for rows in sets if rows is not None]

    @property
    def some_files(self) -> list[str]:
        """A few of each set."""
        return [file for rows in self.sets for file in some_files(rows)]

    @property
    def labelled_count(self) -> int:
        return sum(len(rows) for rows in (self.labeled, self.val, self.test) if rows is not None)

    @property
    def identity(self) -> list[str]:
        """What a plan depends on beside the stream and the settings."""
        return [fingerprint(rows) for rows in (self.labeled, self.val) if rows is not None]

    def unreserved(self, table: pa.Table) -> tuple[pa.Table, list[Skipped]]:
        """The rows, which have signatures, that may be trained on; and the others."""
        causes = copies(matrix(table, "signature"), self.reserved)
        return without(table, causes), skipped_rows(table, causes)


def with_labels(rows: pa.Table, source: str, flag: str, skipped: list[Skipped]) -> pa.Table:
    missing = dict.fromkeys(np.flatnonzero(rows["label"].is_null()).tolist(), "it has no label")
    if len(missing) == len(rows):
        raise InputError(f"{flag} {source} has no labels. Put each class in a folder of its own, or add a label list.")
    skipped += skipped_rows(rows, missing)
    return without(rows, missing)


def joined(tables: list[pa.Table], skipped: list[Skipped]) -> pa.Table:
    """Labelled sources as one table with distinct keys. A file that several name gets its label from the last."""
    if len(tables) == 1:
        return tables[0]
    rows = large.compact(pa.concat_tables(tables))
    files = list(zip(*(values(rows[name]) for name in ("file", "member", "block", "offset", "unpack")), strict=True))
    last = {file: at for at, file in enumerate(files)}
    repeated = {
        at: f"it is also in {rows['source'][last[file]]}, whose label is used"
        for at, file in enumerate(files)
        if last[file] != at
    }
    skipped += skipped_rows(rows, repeated)
    rows = without(rows, repeated)
    return with_columns(rows, key=distinct(values(rows["key"])))


def _named_classes(rows: pa.Table, task: str) -> set[str]:
    classes_in = ImageTask.named(task, []).classes_in
    return {name for label in counts(rows["label"]) for name in classes_in(label)}


def classes_of(rows: pa.Table, flag: str, task: str = "classify") -> list[str]:
    classes = sorted(_named_classes(rows, task))
    if len(classes) < 2:
        source = rows["source"][0]
        raise InputError(f"{flag} {source} has one class, {classes[0]!r}. Give at least two, a folder for each.")
    return classes


def refuse_unknown_classes(rows: pa.Table, classes: list[str], flag: str, task: str = "classify") -> None:
    if unknown := sorted(_named_classes(rows, task) - set(classes)):
        raise InputError(
            f"{flag} {rows['source'][0]} has {len(unknown)} classes that the model does not learn, such as "
            f"{unknown[0]!r}; its classes are {', '.join(map(repr, classes[:5]))}{', ...' * (len(classes) > 5)}. "
            "Classes are matched by name: rename or remove those."
        )
