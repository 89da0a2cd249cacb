"""Batches for training. Which images a step gets depends on the seed and the step alone."""

import itertools
import math
import sys
from collections.abc import Callable, Generator, Iterable
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from sst_ray.data import large
from sst_ray.data.images.load import Frame, Loaded, shape_in
from sst_ray.data.rows import Skipped, fingerprint, places, skipped_rows, split
from sst_ray.data.streaming.decoded import DecodedCopy
from sst_ray.data.streaming.slices import file_numbers, storage_order
from sst_ray.errors import InputError

LoadPieces = Callable[[list[pa.Table], Frame], Iterable[Loaded]]  # loads pieces, keeping their order

_PIECE_BYTES = 16 << 20
_RUNS_PER_WINDOW = 256
_RUN_BYTES = 64 << 10


class Batch(NamedTuple):
    pixels: np.ndarray
    rows: np.ndarray  # each image's number in `BatchStream.rows`
    readable: np.ndarray


class _Decoded(NamedTuple):
    rows: np.ndarray  # sorted
    pixels: np.ndarray
    readable: np.ndarray

    def batch(self, rows: np.ndarray) -> Batch:
        spots = np.searchsorted(self.rows, rows)
        return Batch(self.pixels[spots], rows, self.readable[spots])


class BatchStream:
    """Endless epochs, laid end to end so that every batch is full.

    What fits in `memory` bytes is decoded once. The rest streams, the next read loading while one is used.
    The order depends on `shuffle_bytes`, the size of the windows in which neighbours are mixed, and not on `memory`.
    If the images are `reused`, they are also kept on disk where there is room.
    """

    def __init__(
        self,
        rows: pa.Table,
        frame: Frame,
        batch: int,
        seed: int,
        memory: int,
        load: LoadPieces,
        reused: bool = False,
        shuffle_bytes: int = 1 << 30,
    ) -> None:
        self.rows, self.frame, self.batch, self.seed, self.load = rows.select(places(rows)), frame, batch, seed, load
        self.shape = shape_in(frame, rows)
        self.capacity = max(2 * batch, memory // math.prod(self.shape))
        self._shuffled_at_once = max(2 * batch, 2 * shuffle_bytes // math.prod(self.shape))
        self.window = self._shuffled_at_once // 2 // batch * batch
        self.skipped: set[Skipped] = set()
        self._epoch: tuple[int, np.ndarray] | None = None
        self._reused = reused
        self._copy: DecodedCopy | None = None

    def batches(self, first_step: int, share: slice, likely_end: int = sys.maxsize) -> Generator[Batch]:
        """This worker's share of each step's batch. From the step `likely_end` on, it reads only one ahead."""
        if len(self.rows) <= self.capacity:
            decoded = self._read(np.arange(len(self.rows)))
            yield from (decoded.batch(self.step_rows(step)[share]) for step in itertools.count(first_step))
            return

        def window(first: int, steps: int) -> tuple[list[np.ndarray], _Decoded]:
            wanted = [self.step_rows(step)[share] for step in range(first, first + steps)]
            return wanted, self._read(np.unique(np.concatenate(wanted)))

        if self._reused:
            name = ["decoded", fingerprint(self.rows), self.rows["source"][0].as_py(), repr(self.frame)]
            self._copy = DecodedCopy.if_it_fits(name, len(self.rows), self.shape)
        loader = ThreadPoolExecutor(1)
        try:
            step = first_step
            steps = min(8, self._steps_left_in_window(step))  # few at first, so that training need not wait
            coming = loader.submit(window, step, steps)
            while True:
                wanted, decoded = coming.result()
                step += steps
                steps = min(8 + step - first_step, self._steps_left_in_window(step), max(1, likely_end - step))
                coming = loader.submit(window, step, steps)
                yield from map(decoded.batch, wanted)
        finally:
            loader.shutdown(wait=False, cancel_futures=True)
            if self._copy:
                self._copy.remove()

    def step_rows(self, step: int) -> np.ndarray:
        epochs, spots = np.divmod(np.arange(step * self.batch, (step + 1) * self.batch), len(self.rows))
        return np.concatenate([self._order(epoch)[spots[epochs == epoch]] for epoch in np.unique(epochs)])

    def _steps_left_in_window(self, step: int) -> int:
        """A read that went across the end of a window would break up the runs of two."""
        spot = step * self.batch % len(self.rows)
        steps = -(-min(self.window - spot % self.window, len(self.rows) - spot) // self.batch)
        return min(steps, self.capacity // 2 // self.batch)

    def _order(self, epoch: int) -> np.ndarray:
        if self._epoch is None or self._epoch[0] != epoch:
            random = np.random.default_rng([self.seed, epoch])
            length = self._run_length()
            self._epoch = epoch, self._in_runs(length, random) if length > 1 else random.permutation(len(self.rows))
        return self._epoch[1]

    def _run_length(self) -> int:
        """One row of a block costs as much to read as many, and so does one small image of a shard."""
        if len(self.rows) <= self._shuffled_at_once:
            return 1
        longest = self.window // _RUNS_PER_WINDOW
        if self.rows["block"].to_numpy().max() >= 0:
            return longest
        return min(longest, int(_RUN_BYTES / (pc.mean(self.rows["size"]).as_py() or 1)))

    def _in_runs(self, length: int, random: np.random.Generator) -> np.ndarray:
        """Short runs of neighbours share a window, and are mixed inside it."""
        stored = storage_order(self.rows)
        blocks = np.stack([file_numbers(self.rows), self.rows["block"].to_numpy()])[:, stored]
        starts = np.asarray(np.diff(blocks, prepend=-2).any(0))
        starts[random.integers(length) :: length] = True
        runs = np.cumsum(starts) - 1
        order = stored[np.argsort(random.permutation(runs[-1] + 1)[runs], kind="stable")]
        for start in range(0, len(order), self.window):
            random.shuffle(order[start : start + self.window])
        return order

    def _read(self, numbers: np.ndarray) -> _Decoded:
        decoded = _Decoded(numbers, np.empty((len(numbers), *self.shape), np.uint8), np.ones(len(numbers), bool))
        found = self._copy.read(numbers, decoded.pixels) if self._copy else ~decoded.readable
        if not found.all():
            self._decode(decoded, np.flatnonzero(~found))
        if decoded.readable.mean() < 0.5:
            source, key, cause = min(self.skipped)
            raise InputError(f"Most of {source} can no longer be read, for example {key}: {cause}. Restore it.")
        return decoded

    def _decode(self, decoded: _Decoded, spots: np.ndarray) -> None:
        rows = large.take(self.rows, decoded.rows[spots])
        order, length = storage_order(rows), int(np.clip(_PIECE_BYTES // math.prod(self.shape), 16, 2048))
        pieces = split(large.take(rows, order), length)
        spots_of_pieces = np.split(spots[order], range(length, len(spots), length))
        for piece, own, loaded in zip(pieces, spots_of_pieces, self.load(pieces, self.frame), strict=True):
            decoded.pixels[own] = loaded.pixels
            decoded.readable[own[list(loaded.causes)]] = False
            self.skipped.update(skipped_rows(piece, loaded.causes))
            if self._copy:
                self._copy.write(decoded.rows[own[decoded.readable[own]]], loaded.pixels[decoded.readable[own]])
