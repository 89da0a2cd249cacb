"""Decoded images on this node's disk, so that later epochs fetch and decode nothing. Its workers share one file."""

import contextlib
import math
import os

import numpy as np
import xxhash

from sst_ray.data.fetching import scratch

_CHECK_BYTES = 8


class DecodedCopy:
    """A record for each row, at a fixed place. One whose checksum is wrong has not been written, or not in full."""

    def __init__(self, path: str, shape: tuple[int, ...]) -> None:
        self._path, self._record_bytes = path, _CHECK_BYTES + math.prod(shape)
        self._file = open(path, "r+b", buffering=0, opener=lambda name, flags: os.open(name, flags | os.O_CREAT, 0o600))  # noqa: SIM115

    @classmethod
    def if_it_fits(cls, name: object, rows: int, shape: tuple[int, ...]) -> "DecodedCopy | None":
        with contextlib.suppress(OSError):
            if path := scratch.place_for(name, rows * math.prod(shape)):
                return cls(path, shape)
        return None

    def read(self, numbers: np.ndarray, pixels: np.ndarray) -> np.ndarray:
        """Fills in the images that it has, and marks them."""
        found, check = np.zeros(len(numbers), bool), bytearray(_CHECK_BYTES)
        for at, number in enumerate(numbers.tolist()):
            image = pixels[at].data
            count = os.preadv(self._file.fileno(), [check, image], number * self._record_bytes)
            found[at] = count == self._record_bytes and check == xxhash.xxh3_64_digest(image)
        return found

    def write(self, numbers: np.ndarray, pixels: np.ndarray) -> None:
        with contextlib.suppress(OSError):  # on a full disk, they are decoded again
            for number, image in zip(numbers.tolist(), pixels, strict=True):
                os.pwritev(self._file.fileno(), [xxhash.xxh3_64_digest(image), image.data], number * self._record_bytes)

    def remove(self) -> None:
        """Those that have it open can still use it."""
        with contextlib.suppress(FileNotFoundError):
            os.unlink(self._path)
