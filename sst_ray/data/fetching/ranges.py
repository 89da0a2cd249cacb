"""Reads byte ranges of local and remote files."""

import io
import os
from collections.abc import Callable
from typing import Any, BinaryIO, cast

from sst_ray import storage
from sst_ray.errors import StorageError
from sst_ray.retries import retried

GONE = (FileNotFoundError, PermissionError, IsADirectoryError, NotADirectoryError)
LARGE_BLOCK_BYTES, SMALL_BLOCK_BYTES = 16 << 20, 64 << 10
ReadAhead = Callable[[int], int]  # how many bytes a request to a store should bring, from a given position


def read_range(url: str, start: int, end: int) -> bytes:
    if storage.is_local(url):
        with open(url, "rb", buffering=0) as file:
            return os.pread(file.fileno(), end - start, start)
    fs, path = storage.filesystem(url)
    try:
        return bytes(retried(lambda: fs.cat_file(path, start=start, end=end), url))
    except PermissionError as error:  # credentials that have expired do not make every image a bad one
        raise StorageError(f"the store refuses to give {url} ({error})") from error


def open_range(url: str, start: int, size: int, ahead: ReadAhead = lambda _: SMALL_BLOCK_BYTES) -> BinaryIO:
    """A byte range as a file of its own."""
    if storage.is_local(url):
        return io.BufferedReader(_Range(url, start, size), SMALL_BLOCK_BYTES)
    return cast(BinaryIO, _RemoteRange(url, start, size, ahead))


class _Range(io.RawIOBase):
    def __init__(self, url: str, start: int, size: int) -> None:
        self._url, self._start, self._size, self._position = url, start, size, 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        self._position = max(0, offset + (0, self._position, self._size)[whence])
        return self._position

    def readinto(self, buffer: Any) -> int:
        end = min(self._position + len(buffer), self._size)
        if end <= self._position:
            return 0
        data = read_range(self._url, self._start + self._position, self._start + end)
        buffer[: len(data)] = data
        self._position += len(data)
        return len(data)


class _RemoteRange(_Range):
    """`BufferedReader` has one size of block. This fetches no byte twice while reads go forward."""

    def __init__(self, url: str, start: int, size: int, ahead: ReadAhead) -> None:
        super().__init__(url, start, size)
        self._ahead, self._held, self._held_from = ahead, b"", 0

    def read(self, size: int | None = -1) -> bytes:
        first = self._position
        end = self._size if size is None or size < 0 else min(first + size, self._size)
        if end <= first:
            return b""
        if not self._held_from <= first <= end <= self._held_from + len(self._held):
            kept = self._held[first - self._held_from :] if first >= self._held_from else b""
            until = min(max(end, first + self._ahead(first)), self._size)
            self._held = kept + read_range(self._url, self._start + first + len(kept), self._start + until)
            self._held_from = first
        data = self._held[first - self._held_from : end - self._held_from]
        self._position += len(data)
        return data

    read1 = read
