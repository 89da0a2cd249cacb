"""Batches for training. Which images a step gets depends on the seed and the step alone."""

import itertools
import math
from collections.abc import Callable, Generator, Iterable
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from sst_ray.data import large
from sst_ray.data.load import Frame, Loaded, shape_in
from sst_ray.data.rows import Skipped, places, skipped_rows, split
from sst_ray.data.slices import file_numbers, storage_order
from sst_ray.errors import InputError

LoadPieces = Callable[[list[pa.Table], Frame], Iterable[Loaded]]  # loads pieces, keeping their order

_PIECE_BYTES = 16 << 20
_RUNS_PER_WINDOW = 256


class Batch(NamedTuple):
    pixels: np.ndarray
    rows: np.ndarray  # each image's number in the feed's table
    readable: np.ndarray


class _Held(NamedTuple):
    rows: np.ndarray  # sorted
    places: np.ndarray  # where each of them is in `pixels`
    pixels: np.ndarray
    readable: np.ndarray

    def batch(self, rows: np.ndarray) -> Batch:
        spots = self.places[np.searchsorted(self.rows, rows)]
        return Batch(self.pixels[spots], rows, self.readable[spots])


class Feed:
    """Endless epochs, laid end to end so that every batch is full.

    What fits in `memory` bytes is decoded once. The rest streams in windows, the next loading while one is used.
    """

    def __init__(self, rows: pa.Table, frame: Frame, batch: int, seed: int, memory: int, load: LoadPieces) -> None:
        self.rows, self.frame, self.batch, self.seed, self.load = rows.select(places(rows)), frame, batch, seed, load
        self.shape = shape_in(frame, rows)
        self.capacity = max(2 * batch, memory // math.prod(self.shape))
        self.window = self.capacity // 2 // batch * batch
        self.skipped: set[Skipped] = set()
        self._epoch: tuple[int, np.ndarray] | None = None

    def batches(self, first_step: int, share: slice) -> Generator[Batch]:
        """This worker's share of each step's batch."""
        if len(self.rows) <= self.capacity:
            held = self._hold(np.arange(len(self.rows)))
            yield from (held.batch(self.step_rows(step)[share]) for step in itertools.count(first_step))
            return

        def window(first: int, steps: int) -> tuple[list[np.ndarray], _Held]:
            wanted = [self.step_rows(step)[share] for step in range(first, first + steps)]
            return wanted, self._hold(np.unique(np.concatenate(wanted)))

        loader = ThreadPoolExecutor(1)
        try:
            step, full = first_step, self.window // self.batch
            steps = min(8, full)  # windows start small, so that training does not wait for a whole one
            coming = loader.submit(window, step, steps)
            while True:
                wanted, held = coming.result()
                step, steps = step + steps, min(2 * steps, full)
                coming = loader.submit(window, step, steps)
                yield from map(held.batch, wanted)
        finally:
            loader.shutdown(wait=False, cancel_futures=True)

    def step_rows(self, step: int) -> np.ndarray:
        epochs, spots = np.divmod(np.arange(step * self.batch, (step + 1) * self.batch), len(self.rows))
        return np.concatenate([self._order(epoch)[spots[epochs == epoch]] for epoch in np.unique(epochs)])

    def _order(self, epoch: int) -> np.ndarray:
        if self._epoch is None or self._epoch[0] != epoch:
            random = np.random.default_rng([self.seed, epoch])
            in_blocks = len(self.rows) > self.capacity and self.rows["block"].to_numpy().max() >= 0
            self._epoch = epoch, self._by_blocks(random) if in_blocks else random.permutation(len(self.rows))
        return self._epoch[1]

    def _by_blocks(self, random: np.random.Generator) -> np.ndarray:
        """Reading one row of a block costs as much as reading many, so short runs of a block share a window."""
        stored = storage_order(self.rows)
        blocks = np.stack([file_numbers(self.rows), self.rows["block"].to_numpy()])[:, stored]
        starts = np.diff(blocks, prepend=-2).any(0) | (blocks[1] < 0)
        length = max(1, self.window // _RUNS_PER_WINDOW)
        starts[random.integers(length) :: length] = True
        runs = np.cumsum(starts) - 1
        order = stored[np.argsort(random.permutation(runs[-1] + 1)[runs], kind="stable")]
        for start in range(0, len(order), self.window):
            random.shuffle(order[start : start + self.window])
        return order

    def _hold(self, numbers: np.ndarray) -> _Held:
        rows = large.take(self.rows, numbers)
        order = storage_order(rows)
        pieces = split(large.take(rows, order), int(np.clip(_PIECE_BYTES // math.prod(self.shape), 16, 2048)))
        pixels = np.empty((len(numbers), *self.shape), np.uint8)
        readable, start = np.ones(len(numbers), bool), 0
        for piece, loaded in zip(pieces, self.load(pieces, self.frame), strict=True):
            pixels[start : start + len(piece)] = loaded.pixels
            readable[[start + at for at in loaded.causes]] = False
            self.skipped.update(skipped_rows(piece, loaded.causes))
            start += len(piece)
        if readable.mean() < 0.5:
            source, key, cause = min(self.skipped)
            raise InputError(f"Most of {source} can no longer be read, for example {key}: {cause}. Restore it.")
        return _Held(numbers, np.argsort(order), pixels, readable)
