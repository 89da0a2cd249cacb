"""A prediction of embeddings that takes what it can from an index, and adds the rest to it."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa
import torch

from sst_ray import storage
from sst_ray.data import large
from sst_ray.data.embedding_index import COLUMNS, EmbeddingIndex, Found, image_ids
from sst_ray.data.rows import SCHEMA, Skipped, fingerprint
from sst_ray.engine.predict import Predict, readable
from sst_ray.engine.predictor import Outputs
from sst_ray.tasks.targets import matrix
from sst_ray.threads import map_ahead

_PLACE = "row in the index"
_WRITTEN_AT_ONCE = 16


@dataclass(frozen=True)
class EmbeddedPiece:
    """Some images of a finished stage, which any process can read."""

    url: str
    index_url: str | None  # format 1 kept the embeddings in the piece itself
    images: int
    left_out: tuple[int, ...] = ()

    def __len__(self) -> int:
        return self.images - len(self.left_out)

    def read(self, columns: list[str]) -> pa.Table:
        if self.index_url is None:
            table = readable(storage.read_table(self.url, list({*columns, "source", "key", "cause"})))[0]
        else:
            table = storage.read_table(self.url, [_PLACE, *(name for name in columns if name not in COLUMNS)])
            for name in set(columns) & set(COLUMNS):
                table = table.append_column(name, storage.read_table(self.index_url, [name])[0].take(table[_PLACE]))
        return table.select(columns).take(np.delete(np.arange(len(table)), self.left_out))

    def embeddings(self) -> torch.Tensor:
        return torch.from_numpy(matrix(self.read(["embedding"]), "embedding"))


@dataclass(kw_only=True)
class Embed(Predict):
    """Workers write to the index alone. The stage's own pieces say where in it each of its images is."""

    index: EmbeddingIndex

    def identity(self) -> Any:
        assert self.rows is not None
        outputs = Outputs(signature=self.may_stop, embedding=True, view=self.outputs.view)  # as format 1 asked for
        return [self.model, fingerprint(self.rows), outputs.identity, self.precision, self.int8, self.may_stop]

    def recover(self) -> bool:
        if record := self.record():
            if set(record.get("index_files", [])) <= set(self.index.files()):
                return True
            storage.remove(self.folder)  # the index has been deleted, or is another one
        assert self.rows is not None
        if is_complete := bool(((found := self.index.find(self.rows)).file >= 0).all()):
            self._conclude(found, [], 0, 1)
        return is_complete

    def missing_pieces(self) -> list[tuple[int, pa.Table]]:
        assert self.rows is not None
        missing = large.keep(self.rows, self.index.find(self.rows).file < 0)
        return list(enumerate(self._pieces_of(missing)))

    def writer(self, number: int) -> Callable[[pa.Table], None]:
        return partial(_store, self.index, f"{self.folder}/unreadable")

    def conclude(self, seconds: float, workers: int) -> None:
        assert self.rows is not None
        lists = (f"{self.folder}/unreadable/{name}" for name in storage.names_in(f"{self.folder}/unreadable"))
        skipped = {Skipped(*entry) for url in lists if url.endswith(".json") for entry in storage.read_json(url)}
        self._conclude(self.index.find(self.rows), sorted(skipped), seconds, workers)

    @property
    def holds_embeddings(self) -> bool:
        """As a stage does that format 1 finished."""
        return "index_files" not in (self.record() or {})

    def pieces(self) -> list[EmbeddedPiece]:
        record = self.record() or {}
        urls = [f"{self.folder}/labels/{name}" for name in record["pieces"]]
        if not self.holds_embeddings:
            return list(map(EmbeddedPiece, urls, map(self.index.url, record["index_files"]), record["sizes"]))
        return [EmbeddedPiece(url, None, len(part)) for url, part in zip(urls, super().parts(["key"]), strict=True)]

    def parts(self, columns: list[str] | None = None) -> Iterator[pa.Table]:
        if self.holds_embeddings:
            return super().parts(columns)
        return (piece.read(columns or [*SCHEMA.names, *COLUMNS]) for piece in self.pieces())

    def _conclude(self, found: Found, skipped: list[Skipped], seconds: float, workers: int) -> None:
        assert self.rows is not None
        order = np.argsort(found.file, kind="stable")[np.count_nonzero(found.file < 0) :]
        self._refuse_mostly_unreadable(len(order), skipped)
        rows = large.take(self.rows.select(SCHEMA.names), order)
        files, starts, sizes = np.unique(found.file[order], return_index=True, return_counts=True)

        def write(number: int) -> str:
            start, size = starts[number], sizes[number]
            places = pa.array(found.row[order[start : start + size]])
            storage.write_table(
                self.piece_url(number), large.compact(rows.slice(start, size)).append_column(_PLACE, places)
            )
            large.release()
            return self.piece_url(number).rpartition("/")[2]

        details = {"index_files": [found.files[at] for at in files], "sizes": sizes.tolist(), "skipped": skipped}
        self.finish(
            len(order), seconds, workers, pieces=list(map_ahead(write, range(len(files)), _WRITTEN_AT_ONCE)), **details
        )


def _store(index: EmbeddingIndex, unreadable_folder: str, table: pa.Table) -> None:
    rows, skipped = readable(table)
    index.add(rows)
    if skipped:
        storage.write_json(f"{unreadable_folder}/{storage.digest_bytes(image_ids(table).tobytes())}.json", skipped)
