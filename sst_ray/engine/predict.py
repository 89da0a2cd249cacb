"""Runs a model over images, each exactly once. Pseudo-labelling, evaluation and `predict` are all this."""

import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

import numpy as np
import pyarrow as pa

from sst_ray import distributed, storage
from sst_ray.data import large
from sst_ray.data.images.load import Frame
from sst_ray.data.rows import Skipped, fingerprint, refuse_mostly_unreadable, skipped_rows
from sst_ray.data.streaming.batches import LoadPieces
from sst_ray.data.streaming.slices import storage_order
from sst_ray.devices import Precision
from sst_ray.engine.predictor import Job, Outputs, Predictor
from sst_ray.engine.stage import WorkerStage
from sst_ray.errors import InputError
from sst_ray.models.store import load_description, model_folder
from sst_ray.threads import map_ahead

_PIECE_PIXELS = 1 << 22
_STRATA = 8
_READ_AT_ONCE = 8


def pieces_of(rows: pa.Table, size: int, strata: int = 1) -> list[pa.Table]:
    """Pieces that are quick to read, for a model of input `size`. Each stratum of the rows comes before the next.

    They are slices, to be made compact before they are stored or sent.
    """
    count = int(np.clip(_PIECE_PIXELS // size**2, 128, 1024))
    if len(rows) > 10_000 * count:
        count *= 8
    step = max(count, -(-len(rows) // strata))
    ordered = (large.take(part, storage_order(part)) for part in large.parts(rows, step))
    return [part.slice(start, count) for part in ordered for start in range(0, len(part), count)]


def readable(table: pa.Table) -> tuple[pa.Table, list[Skipped]]:
    """The rows that were read, and the others."""
    bad = table.filter(table["cause"].is_valid())
    skipped = skipped_rows(bad, dict(enumerate(bad["cause"].to_pylist())))
    return table.filter(table["cause"].is_null()), skipped


def _tables(urls: list[str], columns: list[str] | None) -> Iterator[pa.Table]:
    return map_ahead(partial(storage.read_table, columns=columns), urls, _READ_AT_ONCE)


@dataclass(kw_only=True)
class Predict(WorkerStage):
    """Writes one Parquet file per piece, so a resumed stage does only the pieces that are missing."""

    kind = "Predict"

    model: str
    rows: pa.Table | None
    outputs: Outputs
    precision: Precision = "auto"
    int8: bool = False  # if a trial shows that to be faithful and faster
    may_stop: bool = False  # at the deadline, leaving the last rows out

    def identity(self) -> Any:
        assert self.rows is not None
        return [self.model, fingerprint(self.rows), self.outputs.identity, self.precision, self.int8, self.may_stop]

    @cached_property
    def frame(self) -> Frame:
        return self.outputs.frame(load_description(model_folder(self.store, self.model)))

    def predictor(self, count: int) -> Callable[[], Predictor]:
        """What each of so many actors calls to load the model."""
        assert self.rows is not None
        job = Job.of(self.rows, count) if self.int8 else None
        return partial(Predictor, model_folder(self.store, self.model), self.precision, job)

    def piece_url(self, number: int) -> str:
        return f"{self.folder}/labels/{number:06}.parquet"

    def writer(self, number: int) -> Callable[[pa.Table], None]:
        """Stores a piece's table, from any process."""
        return partial(storage.write_table, self.piece_url(number))

    def missing_pieces(self) -> list[tuple[int, pa.Table]]:
        assert self.rows is not None
        pieces, written = self._pieces_of(self.rows), set(self._written())
        return [(number, piece) for number, piece in enumerate(pieces) if self.piece_url(number) not in written]

    def conclude(self, seconds: float, workers: int) -> None:
        urls, tried, skipped = self._written(), 0, []
        for table in _tables(urls, ["source", "key", "cause"]):
            tried += len(table)
            skipped += readable(table)[1]
        self._refuse_mostly_unreadable(tried - len(skipped), skipped)
        # An actor may finish one more piece after a stage has stopped at its deadline, so the record names them.
        self.finish(
            tried - len(skipped), seconds, workers, skipped=skipped, pieces=[url.rpartition("/")[2] for url in urls]
        )

    def store_inputs(self) -> None:
        assert self.rows is not None
        large.write(f"{self.folder}/input.parquet", self.rows)
        self.rows = None

    def work(self, load: LoadPieces) -> None:
        """Runs on every worker that is already there, which spares a short stage the start of an actor pool."""
        start = time.time()
        self.rows = large.read(f"{self.folder}/input.parquet")
        missing = self.missing_pieces()
        mine = [(number, large.compact(piece)) for number, piece in missing[distributed.share(len(missing))]]
        distributed.gather(None)  # nobody writes a piece before all have seen which are missing
        if mine:
            predictor, images = self.predictor(distributed.world())(), 0
            loading = load([piece for _, piece in mine], self.frame)
            for done, ((number, piece), loaded) in enumerate(zip(mine, loading, strict=True), 1):
                self.writer(number)(predictor(piece, loaded, self.outputs))
                images += len(piece) * distributed.world()
                if distributed.rank() == 0:
                    self.report(done / len(mine), images)
        distributed.gather(None)
        if distributed.rank() == 0:
            self.conclude(time.time() - start, distributed.world())
            storage.remove(f"{self.folder}/input.parquet")
        distributed.gather(None)

    def parts(self, columns: list[str] | None = None) -> Iterator[pa.Table]:
        urls = [f"{self.folder}/labels/{name}" for name in (self.record() or {})["pieces"]]
        for table in _tables(urls, columns and [*columns, "cause"]):
            yield table.filter(table["cause"].is_null())

    def result(self, columns: list[str] | None = None) -> pa.Table:
        """A row for each image that was read."""
        return pa.concat_tables(self.parts(columns)).combine_chunks()

    def _pieces_of(self, rows: pa.Table) -> list[pa.Table]:
        size = load_description(model_folder(self.store, self.model)).size
        return pieces_of(rows, size, _STRATA if self.may_stop else 1) if len(rows) else []

    def _refuse_mostly_unreadable(self, usable: int, skipped: list[Skipped]) -> None:
        try:
            refuse_mostly_unreadable(usable, skipped)
        except InputError:
            storage.remove(self.folder)  # so that the images are tried again once they are mended
            raise

    def _written(self) -> list[str]:
        names = storage.names_in(f"{self.folder}/labels")
        return [f"{self.folder}/labels/{name}" for name in names if name.endswith(".parquet")]
