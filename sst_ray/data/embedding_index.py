"""Embeddings by image and teacher, in a folder that runs and people can share. It holds no path and no label."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from sst_ray import storage
from sst_ray.data import large
from sst_ray.data.streaming.slices import key_hashes
from sst_ray.threads import map_ahead

COLUMNS = ["signature", "embedding"]
_IDENTITY = ["file", "stamp", "unpack", "member", "block", "offset", "size"]
_IDS = ".ids"  # beside each Parquet file, and written after it
_READ_AT_ONCE = 32


def image_ids(rows: pa.Table) -> np.ndarray:
    """A hash of each image's file, that file's version and the image's place in it, whichever source lists it."""

    def of_part(part: pa.Table) -> np.ndarray:
        texts = (part[name].cast(pa.string()).fill_null("") for name in _IDENTITY)
        return key_hashes(pa.table({"key": pc.binary_join_element_wise(*texts, "\0")}), 0)

    return np.concatenate([of_part(part) for part in large.parts(rows)])


class Found(NamedTuple):
    files: list[str]
    file: np.ndarray  # for each image, a place in `files`, or -1 if it is in none
    row: np.ndarray


@dataclass(frozen=True)
class EmbeddingIndex:
    """One teacher's folder. Files are only ever added, each under a name made from its images."""

    folder: str

    def url(self, file: str) -> str:
        return f"{self.folder}/{file}.parquet"

    def files(self) -> list[str]:
        names = set(storage.names_in(self.folder))
        return sorted(file for name in names if f"{(file := name.removesuffix(_IDS))}.parquet" in names)

    def add(self, rows: pa.Table) -> None:
        """The rows say where their images are, and have the `COLUMNS`."""
        if len(rows):
            ids = image_ids(rows).tobytes()
            file = storage.digest_bytes(ids)
            storage.write_table(self.url(file), rows.select(COLUMNS))
            storage.write_bytes(f"{self.folder}/{file}{_IDS}", ids)

    def find(self, rows: pa.Table) -> Found:
        """Memory grows with the rows, and not with the index."""
        files, (ids, inverse) = self.files(), np.unique(image_ids(rows), return_inverse=True)
        file, row = np.full((2, len(ids)), -1, np.int32)
        for number, held in enumerate(map_ahead(self._ids_in, files if len(ids) else [], _READ_AT_ONCE)):
            places = np.searchsorted(ids, held).clip(max=len(ids) - 1)
            wanted = np.flatnonzero(ids[places] == held)
            file[places[wanted]], row[places[wanted]] = number, wanted
        return Found(files, file[inverse], row[inverse])

    def count(self, rows: pa.Table) -> int:
        return int(np.count_nonzero(self.find(rows).file >= 0))

    def _ids_in(self, file: str) -> np.ndarray:
        return np.frombuffer(storage.read_bytes(f"{self.folder}/{file}{_IDS}"), np.uint64)
