"""The stored embeddings of a stream of any length, and work on them that is spread over a cluster."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any, NamedTuple, Protocol, TypeVar

import numpy as np
import torch

from sst_ray import storage
from sst_ray.data.fetching.ranges import read_range
from sst_ray.threads import map_ahead

T = TypeVar("T")
PART_IMAGES = 16_000  # that one task holds
_READ_AT_ONCE = 8


class Piece(Protocol):
    def __len__(self) -> int: ...

    def embeddings(self) -> torch.Tensor: ...


class Images(NamedTuple):
    places: np.ndarray  # in the stream
    embeddings: torch.Tensor

    def where(self, marks: np.ndarray) -> "Images":
        return Images(self.places[marks], self.embeddings[torch.from_numpy(marks)])


class Part(NamedTuple):
    """The wanted images of consecutive pieces, for one task to read."""

    pieces: list[Any]
    starts: list[int]  # each piece's first place in the stream
    marks: list[np.ndarray]  # of each piece's wanted images

    @property
    def places(self) -> np.ndarray:
        return np.concatenate(
            [start + np.flatnonzero(marks) for start, marks in zip(self.starts, self.marks, strict=True)]
        )

    def read(self) -> Images:
        found = (
            piece.embeddings()[torch.from_numpy(marks)] for piece, marks in zip(self.pieces, self.marks, strict=True)
        )
        return Images(self.places, torch.cat(list(found)))


class Block(NamedTuple):
    """A random draw of stored points, as a range of each file."""

    ranges: list[tuple[str, int, int]]
    record: np.dtype

    def read(self) -> Images:
        content = map_ahead(lambda entry: read_range(*entry), self.ranges, _READ_AT_ONCE)
        records = np.frombuffer(b"".join(content), self.record)
        return Images(records["place"].copy(), torch.from_numpy(records["point"].astype(np.float32)))


@dataclass
class EmbeddedStream:
    """`map` runs functions and gives their results in order. The caller holds only marks, a byte for each image."""

    pieces: Sequence[Piece]
    map: Callable[[Sequence[Callable[[], Any]]], Iterator[Any]]
    scratch: str  # a folder that all tasks reach

    def __len__(self) -> int:
        return self._starts[-1]

    @cached_property
    def _starts(self) -> list[int]:
        return [0, *itertools.accumulate(map(len, self.pieces))]

    @property
    def everything(self) -> np.ndarray:
        return np.ones(len(self), bool)

    def parts(self, marks: np.ndarray) -> list[Part]:
        parts: dict[int, Part] = {}
        for piece, (start, end) in zip(self.pieces, itertools.pairwise(self._starts), strict=True):
            if marks[start:end].any():
                part = parts.setdefault(start // PART_IMAGES, Part([], [], []))
                for column, value in zip(part, (piece, start, marks[start:end]), strict=True):
                    column.append(value)  # type: ignore[attr-defined]
        return list(parts.values())

    def apply(self, work: Callable[[Images], T], marks: np.ndarray) -> Iterator[T]:
        return self.map([partial(_on_part, work, part) for part in self.parts(marks)])

    def marked(self, test: Callable[[torch.Tensor], torch.Tensor]) -> np.ndarray:
        marks = ~self.everything
        for places in self.apply(partial(_passing, test), self.everything):
            marks[places] = True
        return marks

    def sample(self, marks: np.ndarray, count: int) -> Images:
        """A random draw of the marked images, of which there must be one."""
        places, chosen = np.flatnonzero(marks), ~self.everything
        chosen[np.random.default_rng(0).choice(places, min(count, len(places)), replace=False)] = True
        found = list(self.map([part.read for part in self.parts(chosen)]))
        return Images(np.flatnonzero(chosen), torch.cat([each.embeddings for each in found]))

    def blocks(self, marks: np.ndarray, project: Callable[[torch.Tensor], torch.Tensor], most: int) -> list[Block]:
        """Deals the marked images' points out at random, since a stream may be stored class by class."""
        files = list(self.apply(partial(_store_shuffled, project, self.scratch), marks))
        count, blocks = -(-int(marks.sum()) // most), []
        for number in range(count):
            ranges = [
                (url, size * number // count * record.itemsize, size * (number + 1) // count * record.itemsize)
                for url, size, record in files
            ]
            blocks.append(Block([entry for entry in ranges if entry[1] < entry[2]], files[0][2]))
        return blocks


def _on_part(work: Callable[[Images], T], part: Part) -> T:
    return work(part.read())


def _passing(test: Callable[[torch.Tensor], torch.Tensor], images: Images) -> np.ndarray:
    return images.places[test(images.embeddings).numpy()]


def _store_shuffled(
    project: Callable[[torch.Tensor], torch.Tensor], folder: str, images: Images
) -> tuple[str, int, np.dtype]:
    points = project(images.embeddings).numpy()
    records = np.empty(len(points), [("place", np.int64), ("point", np.float16, points.shape[1:])])
    records["place"], records["point"] = images.places, points
    content = np.random.default_rng(images.places[0]).permutation(records).tobytes()
    storage.write_bytes(url := f"{folder}/{storage.digest_bytes(content)}", content)
    return url, len(records), records.dtype
