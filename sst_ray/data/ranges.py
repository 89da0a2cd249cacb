"""Reads byte ranges of local and remote files."""

import io
import os
from typing import Any, BinaryIO

from sst_ray import storage
from sst_ray.errors import StorageError
from sst_ray.retries import retried

GONE = (FileNotFoundError, PermissionError, IsADirectoryError, NotADirectoryError)


def read_range(url: str, start: int, end: int) -> bytes:
    if storage.is_local(url):
        with open(url, "rb", buffering=0) as file:
            return os.pread(file.fileno(), end - start, start)
    fs, path = storage.filesystem(url)
    try:
        return within(retried(lambda: fs.cat_file(path, start=start, end=end), url), start, end)
    except PermissionError as error:  # credentials that have expired do not make every image a bad one
        raise StorageError(f"the store refuses to give {url} ({error})") from error


def within(answer: bytes, start: int, end: int) -> bytes:
    """A plain web server answers a request for a range with the whole file."""
    return answer[start:end] if len(answer) > end - start else answer


def open_range(url: str, start: int, size: int, sequential: bool = True) -> BinaryIO:
    """A range as a file of its own. A remote one that is read from end to end is fetched in large blocks."""
    return io.BufferedReader(
        _Range(url, start, size), 16 << 20 if sequential and not storage.is_local(url) else 1 << 16
    )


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
