"""Copies on this machine's disk of data that cannot be read at random where it is stored.

Any process that needs a copy makes it from the source, so nodes share nothing and a copy may be deleted at any time.
"""

import contextlib
import errno
import fcntl
import os
import shutil
import struct
import tempfile
import time
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any, BinaryIO

from sst_ray import storage
from sst_ray.errors import RunError

_SHARE_OF_DISK = 0.25
_IN_USE_SECONDS = 120
_TRIM_EVERY_BYTES = 256 << 20
_written_since_trim = _TRIM_EVERY_BYTES


def home() -> Path:
    usual = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "sst-ray")
    return Path(os.environ.get("SST_RAY_CACHE") or usual).expanduser()


def existing(name: Any) -> str | None:
    path = _path(name)
    try:
        os.utime(path)  # the copies that were used longest ago are deleted first
    except (FileNotFoundError, NotADirectoryError):
        return None
    return str(path)


def copy(name: Any, chunks: Callable[[], Iterable[bytes]]) -> str:
    """The path of the copy called `name` (anything that JSON can hold), which only one process writes."""
    if found := existing(name):
        return found
    path = _path(name)
    partial = path.with_suffix(".partial")
    with _disk_errors():
        path.parent.mkdir(parents=True, exist_ok=True)
        lock = path.with_suffix(".lock").open("wb")
    with lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not path.exists():
            try:
                with partial.open("wb") as file:
                    for chunk in chunks():
                        with _disk_errors():
                            file.write(chunk)
                    _trim(path.parent, file.tell())
                partial.replace(path)
            finally:
                partial.unlink(missing_ok=True)
    return str(path)


def place_for(name: Any, size: int) -> str | None:
    """The path for a copy that the caller writes, if so many bytes are within the share of the disk that copies get."""
    path = _path(name)
    path.parent.mkdir(parents=True, exist_ok=True)
    _trim(path.parent, size)
    return existing(name) or (str(path) if size < _SHARE_OF_DISK * shutil.disk_usage(path.parent).free else None)


@contextlib.contextmanager
def nameless_file() -> Iterator[BinaryIO]:
    """It is gone once the last process lets go of it, however that process ends."""
    with _disk_errors():
        home().mkdir(parents=True, exist_ok=True)
        file = tempfile.TemporaryFile(dir=home())  # noqa: SIM115
    try:
        with file:
            yield file
    except OSError as error:
        if error.errno != errno.ENOSPC:
            raise
        with _disk_errors():
            raise


def packed(items: Iterable[bytes | None]) -> Iterable[bytes]:
    """The chunks of a file that `read_packed` reads: the items, then where each starts and the last ends."""
    starts = [0]
    for item in items:
        yield item or b""
        starts.append(starts[-1] + len(item or b""))
    yield struct.pack(f"<{len(starts)}q", *starts)


def read_packed(path: str, numbers: Iterable[int]) -> Iterable[bytes]:
    with open(path, "rb", buffering=0) as file:
        last = os.fstat(file.fileno()).st_size - 8
        (table,) = struct.unpack("<q", _read(file, last, 8))
        for number in numbers:
            start, end = struct.unpack("<2q", _read(file, (table if number >= 0 else last) + 8 * number, 16))
            yield _read(file, start, end - start)


def _read(file: BinaryIO, start: int, size: int) -> bytes:
    return os.pread(file.fileno(), size, start)


def _path(name: Any) -> Path:
    return home() / "copies" / storage.digest(name)


@contextlib.contextmanager
def _disk_errors() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise RunError(f"Cannot write to {home()}: {error}. Set SST_RAY_CACHE to a folder that has room.") from error


def _trim(folder: Path, written: int) -> None:
    global _written_since_trim
    _written_since_trim += written
    if _written_since_trim < _TRIM_EVERY_BYTES:
        return
    _written_since_trim = 0
    copies = []
    for path in folder.iterdir():
        with contextlib.suppress(FileNotFoundError):  # other processes trim too
            if path.suffix != ".lock":
                status = path.stat()
                copies.append((status.st_mtime, status.st_size, path))
    held = sum(size for _, size, _ in copies)
    allowed = _SHARE_OF_DISK * (held + shutil.disk_usage(folder).free)
    for used, size, path in sorted(copies):
        if held <= allowed or time.time() - used < _IN_USE_SECONDS:
            break
        path.unlink(missing_ok=True)
        path.with_suffix(".lock").unlink(missing_ok=True)
        held -= size
