"""Locks on any filesystem, which end with the process that holds them."""

import contextlib
import os
import threading
import time
import uuid
from typing import Protocol

import filelock

from sst_ray import storage

_BEAT_SECONDS = 3
_EXPIRY_SECONDS = 15
_FREE = b"free"


class Lock(Protocol):
    def take(self) -> bool | None:
        """Does not wait. False if a living process holds the lock, and None if that cannot be told yet."""

    def release(self) -> None: ...


def lock_at(url: str) -> Lock:
    return _FileLock(url) if storage.is_local(url) else _Lease(url)


class _FileLock:
    def __init__(self, path: str) -> None:
        os.makedirs(os.path.dirname(path), exist_ok=True)
        self._lock = filelock.FileLock(path, thread_local=False)

    def take(self) -> bool:
        try:
            self._lock.acquire(blocking=False)
        except filelock.Timeout:
            return False
        return True

    def release(self) -> None:
        self._lock.release()


class _Lease:
    """Numbered objects in a folder. The holder keeps rewriting the last, and only one process can create the next.

    A holder counts as dead once its object has stood still by the watcher's own clock, so clocks need not agree.
    """

    def __init__(self, url: str) -> None:
        self._url = url
        self._seen: tuple[tuple[int, bytes], float] | None = None
        self._alive = False
        self._released = threading.Event()
        self._beating: threading.Thread | None = None

    def take(self) -> bool | None:
        number = self._last_number()
        state = number, storage.read_bytes(f"{self._url}/{number}") if number else _FREE
        if self._seen is None or self._seen[0] != state:
            self._alive, self._seen = self._seen is not None, (state, time.monotonic())
        if state[1] != _FREE and self._writes_are_slow():  # then the holder's silence says nothing
            self._seen = state, time.monotonic()
        if state[1] != _FREE and time.monotonic() - self._seen[1] < _EXPIRY_SECONDS:
            return False if self._alive else None
        own = f"{self._url}/{number + 1}"
        if not storage.create(own, uuid.uuid4().bytes):
            return False
        # If that took many attempts, the object may have stood still until another process took over.
        storage.write_bytes(own, uuid.uuid4().bytes)
        if self._last_number() > number + 1:
            return False
        self._beating = threading.Thread(target=self._beat, args=[own], daemon=True)
        self._beating.start()
        return True

    def release(self) -> None:
        self._released.set()
        if self._beating:
            self._beating.join(_BEAT_SECONDS)

    def _last_number(self) -> int:
        return max((int(name) for name in storage.names_in(self._url) if name.isdecimal()), default=0)

    def _writes_are_slow(self) -> bool:
        start = time.monotonic()
        storage.write_bytes(f"{self._url}/0", uuid.uuid4().bytes)  # no lease has this number
        return time.monotonic() - start > _BEAT_SECONDS

    def _beat(self, url: str) -> None:
        ended = False
        while not ended:
            ended = self._released.wait(_BEAT_SECONDS)
            with contextlib.suppress(Exception):  # a store that is down is reported by the work itself
                storage.write_bytes(url, _FREE if ended else uuid.uuid4().bytes)
