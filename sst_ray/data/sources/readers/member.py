"""What the readers of files and archives have in common."""

from collections import Counter
from dataclasses import dataclass, field
from typing import NamedTuple

import pyarrow as pa

from sst_ray.data.limits import too_many_bytes
from sst_ray.data.options import ReadOptions
from sst_ray.data.rows import Skipped
from sst_ray.data.sources.names import is_document, is_image, is_unsupported, may_hold_labels, suggests_list

DOCUMENT = "document"  # in the column `member`, marks a row that is a list or a description and not an image
# How many numbered files of one ending become rows, by whether their names suggest lists. Each image may have one.
_MOST_NUMBERED = {False: 20, True: 100}


class Member(NamedTuple):
    name: str
    offset: int
    size: int
    inflated_size: int | None = None  # for a member that is compressed
    flaw: str | None = None  # why it cannot be read


class Damaged(Exception):
    """An archive that cannot be read on from here."""


@dataclass
class Contents:
    """What was found in some files, before labels and parts are taken from folders and lists."""

    source: str
    tables: list[pa.Table] = field(default_factory=list)
    kinds: set[str] = field(default_factory=set)  # of the shards that hold images
    skipped: list[Skipped] = field(default_factory=list)
    problems: list[str] = field(default_factory=list)
    other_endings: Counter[str] = field(default_factory=Counter)
    _numbered: Counter[tuple[str, bool]] = field(default_factory=Counter, init=False)

    def skip(self, key: str, cause: str) -> None:
        self.skipped.append(Skipped(self.source, key, cause))

    def admits(self, key: str, size: int, options: ReadOptions, flaw: str | None = None) -> bool:
        """Whether a file becomes a row. If not, it is counted or reported."""
        if is_image(key) or is_document(key):
            if cause := flaw or too_many_bytes(size, options):
                self.skip(key, cause)
            return not cause
        if is_unsupported(key):
            self.skip(key, "files of this kind are not read. Unpack it, or convert it to PNG, TIFF or JPEG")
            return False
        name = key.rpartition("/")[2].lower()
        ending = f".{name.rpartition('.')[2]}" if "." in name else "no ending"
        self.other_endings[ending] += 1
        if any(map(str.isdigit, name)):
            kind = ending, suggests_list(name)
            self._numbered[kind] += 1
            if self._numbered[kind] > _MOST_NUMBERED[kind[1]]:
                return False
        return may_hold_labels(key) and not flaw and not too_many_bytes(size, options)

    def extend(self, other: "Contents") -> None:
        self.tables += other.tables
        self.kinds |= other.kinds
        self.skipped += other.skipped
        self.problems += other.problems
        self.other_endings += other.other_endings
