"""A run's data, listed and checked before anything is started."""

from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from sst_ray.config.train import TrainSettings
from sst_ray.data import shots
from sst_ray.data.load import load, typical_side
from sst_ray.data.lookalikes import Lookalikes, signatures
from sst_ray.data.options import Role
from sst_ray.data.rows import Skipped, refuse_mostly_unreadable, skipped_rows, split
from sst_ray.data.source import list_source, own_split
from sst_ray.data.stream import Segment, open_stream
from sst_ray.errors import InputError
from sst_ray.tasks.targets import matrix, with_hard_targets

_SIGNATURE_SIDE = 64


@dataclass
class Inputs:
    classes: list[str]
    side: int  # the labelled images' usual short side
    labeled: pa.Table
    val: pa.Table | None
    test: pa.Table | None
    stream: list[Segment]
    skipped: list[Skipped]
    notes: list[str]  # on how the sources were read
    reserved: dict[str, Lookalikes]  # by flag: images that judge the models and must stay out of training

    def unreserved(self, table: pa.Table) -> tuple[pa.Table, list[Skipped]]:
        """The rows, which have signatures, that may be trained on; and the others."""
        causes = _copies(matrix(table, "signature"), self.reserved)
        return _without(table, causes), skipped_rows(table, causes)


def read_inputs(settings: TrainSettings) -> Inputs:
    skipped: list[Skipped] = []
    notes: list[str] = []
    index = f"{settings.out}/index"

    def labelled(source: str, role: Role) -> pa.Table:
        listing = list_source(source, index, settings.data, role)
        skipped.extend(listing.skipped)
        notes.extend(listing.notes)
        return with_labels(listing.rows, source, f"--{role}", skipped)

    def judging(source: str | None, role: Role) -> pa.Table | None:
        source = source or (settings.labeled if own_split(settings.labeled, role, settings.data, index) else None)
        return labelled(source, role) if source else None

    labeled, val, test = (
        labelled(settings.labeled, "labeled"),
        judging(settings.val, "val"),
        judging(settings.test, "test"),
    )
    if settings.shots:
        labeled = shots.draw(labeled, settings.shots, settings.seed)[0]
    _classes(labeled, settings.labeled)
    stream = []
    for source in settings.unlabeled:
        segments, listing = open_stream(source, settings.out, settings.data, settings.seed)
        stream += segments
        skipped += listing.skipped
        notes += listing.notes

    labeled, marks = _readable(labeled, skipped)
    reserved, judges = {}, {}
    for flag, rows in (("--val", val), ("--test", test)):
        if rows is not None:
            judges[flag], theirs = _readable(rows, skipped)
            reserved[flag] = Lookalikes(theirs)
    copies = _copies(marks, reserved)
    if len(copies) > len(labeled) / 2:
        raise InputError(
            f"{len(copies)} of the {len(labeled)} images of --labeled are each {next(iter(copies.values()))}. "
            "A model cannot be judged on what it was trained on: give separate images."
        )
    skipped += skipped_rows(labeled, copies)
    labeled = _without(labeled, copies)

    classes = _classes(labeled, settings.labeled)
    for flag, rows in judges.items():
        refuse_unknown_classes(rows, classes, flag)
    labeled = with_hard_targets(labeled, classes)
    return Inputs(
        classes,
        typical_side(labeled),
        labeled,
        judges.get("--val"),
        judges.get("--test"),
        stream,
        skipped,
        notes,
        reserved,
    )


def with_labels(rows: pa.Table, source: str, flag: str, skipped: list[Skipped]) -> pa.Table:
    missing = dict.fromkeys(np.flatnonzero(rows["label"].is_null()).tolist(), "it has no label")
    if len(missing) == len(rows):
        raise InputError(f"{flag} {source} has no labels. Put each class in a folder of its own, or add a label list.")
    skipped += skipped_rows(rows, missing)
    return _without(rows, missing)


def refuse_unknown_classes(rows: pa.Table, classes: list[str], flag: str) -> None:
    if unknown := sorted(set(pc.unique(rows["label"]).to_pylist()) - set(classes)):
        raise InputError(
            f"{flag} {rows['source'][0]} has {len(unknown)} classes that the model does not learn, such as "
            f"{unknown[0]!r}; its classes are {', '.join(map(repr, classes[:5]))}{', ...' * (len(classes) > 5)}. "
            "Classes are matched by name: rename or remove those."
        )


def _classes(labeled: pa.Table, source: str) -> list[str]:
    classes = sorted(pc.unique(labeled["label"]).to_pylist())
    if len(classes) < 2:
        raise InputError(f"--labeled {source} has one class, {classes[0]!r}. Give at least two, a folder for each.")
    return classes


def _readable(rows: pa.Table, skipped: list[Skipped]) -> tuple[pa.Table, np.ndarray]:
    """The rows that can be decoded, and their signatures."""
    causes: dict[int, str] = {}
    marks = []
    for number, piece in enumerate(split(rows, 2048)):
        loaded = load(piece, _SIGNATURE_SIDE)
        causes |= {2048 * number + at: cause for at, cause in loaded.causes.items()}
        marks.append(signatures(loaded.pixels))
    unreadable = skipped_rows(rows, causes)
    refuse_mostly_unreadable(len(rows) - len(causes), unreadable)
    skipped += unreadable
    return _without(rows, causes), np.delete(np.concatenate(marks), list(causes), 0)


def _copies(marks: np.ndarray, reserved: dict[str, Lookalikes]) -> dict[int, str]:
    return {
        int(at): f"a copy of an image in {flag}"
        for flag, lookalikes in reserved.items()
        for at in np.flatnonzero(lookalikes.among(marks))
    }


def _without(rows: pa.Table, causes: dict[int, str]) -> pa.Table:
    return rows.take(np.delete(np.arange(len(rows)), list(causes))) if causes else rows
