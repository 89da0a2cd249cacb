"""Copies on this machine's disk of data that cannot be read at random where it is stored.

Any process that needs a copy makes it from the source, so nodes share nothing and a copy may be deleted at any time.
"""

import contextlib
import errno
import fcntl
import os
import shutil
import socket
import struct
import tempfile
import time
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

from sst_ray import storage
from sst_ray.errors import NoRoom, RunError

_SHARE_OF_DISK = 0.25
_KEPT_FREE_BYTES, _KEPT_FREE_SHARE = 1 << 30, 0.05  # whichever is less
_CHECK_EVERY_BYTES = 1 << 20
_IN_USE_SECONDS = 120
_COPY_BYTES_A_SECOND = 20 << 20  # of a slow unpacking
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


def copy(name: Any, chunks: Callable[[], Iterable[bytes]], least_bytes: int = 0) -> str:
    """The path of the copy called `name` (anything that JSON can hold), which only one process writes.

    It is not begun if `least_bytes` cannot fit, and is given up before the disk is full.
    """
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
                _make_room(path.parent, least_bytes, 0)
                _trim(path.parent, _write(partial, chunks()), spared=partial)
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
        (table,) = struct.unpack("<q", os.pread(file.fileno(), 8, last))
        for number in numbers:
            entry = (table if number >= 0 else last) + 8 * number
            start, end = struct.unpack("<2q", os.pread(file.fileno(), 16, entry))
            yield os.pread(file.fileno(), end - start, start)


def _path(name: Any) -> Path:
    return home() / "copies" / storage.digest(name)


@contextlib.contextmanager
def _disk_errors() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise RunError(f"Cannot write to {home()}: {error}. Set SST_RAY_CACHE to a folder that has room.") from error


def _write(path: Path, chunks: Iterable[bytes]) -> int:
    checked = 0
    with path.open("wb") as file:
        for chunk in chunks:
            if file.tell() + len(chunk) > checked + _CHECK_EVERY_BYTES:  # others write to the disk too
                checked = file.tell()
                _make_room(path.parent, len(chunk), checked)
            with _disk_errors():
                file.write(chunk)
        with _disk_errors():
            file.flush()
        return file.tell()


def _make_room(folder: Path, size: int, written: int) -> None:
    """For `size` more bytes of a copy. Old copies are deleted only if that is enough."""
    disk = shutil.disk_usage(folder)
    room = disk.free - int(min(_KEPT_FREE_BYTES, _KEPT_FREE_SHARE * (disk.used + disk.free)))
    if size <= room:
        return
    unused = [found for found in _copies(folder) if not found.is_in_use]
    if size > (most := room + sum(found.size for found in unused)):
        raise NoRoom(
            f"A local copy needs at least {_in_units(written + size)}, and {home()} on {socket.gethostname()} has room "
            f"for {_in_units(max(0, written + most))}. Set SST_RAY_CACHE to a folder that has room."
        )
    _delete(unused, size - room)


def _in_units(size: int) -> str:
    return f"{size / 1e9:,.1f} GB" if size >= 1e9 else f"{size / 1e6:.1f} MB"


def _trim(folder: Path, written: int, spared: Path | None = None) -> None:
    global _written_since_trim
    _written_since_trim += written
    if _written_since_trim < _TRIM_EVERY_BYTES:
        return
    _written_since_trim = 0
    copies = _copies(folder)
    held = sum(found.size for found in copies)
    allowed = _SHARE_OF_DISK * (held + shutil.disk_usage(folder).free)
    _delete([found for found in copies if not found.is_worth_keeping and found.path != spared], held - allowed)


class _Copy(NamedTuple):
    used: float
    size: int
    path: Path

    @property
    def is_in_use(self) -> bool:
        return time.time() - self.used < _IN_USE_SECONDS

    @property
    def is_worth_keeping(self) -> bool:
        """Or an archive that took hours to unpack would be deleted between two slices."""
        return time.time() - self.used < _IN_USE_SECONDS + self.size / _COPY_BYTES_A_SECOND


def _copies(folder: Path) -> list[_Copy]:
    """Those that were used longest ago come first."""
    copies = []
    for path in folder.iterdir():
        with contextlib.suppress(FileNotFoundError):  # other processes trim too
            if path.suffix != ".lock":
                status = path.stat()
                copies.append(_Copy(status.st_mtime, status.st_size, path))
    return sorted(copies)


def _delete(copies: list[_Copy], excess: float) -> None:
    for _, size, path in copies:
        if excess <= 0:
            break
        path.unlink(missing_ok=True)
        path.with_suffix(".lock").unlink(missing_ok=True)
        excess -= size
