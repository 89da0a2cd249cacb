"""Requests to a store that may be slow, overloaded or down for a while."""

import contextlib
import errno
import random
import time
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from typing import TypeVar

from sst_ray.errors import NoFirstAnswer, StorageError

PATIENCE_SECONDS = 120.0
_FIRST_CONTACT_SHARE = 0.03  # of that: a store that has never answered is more likely a wrong address
_LONGEST_PAUSE = 5.0
_share = ContextVar("share of the patience", default=1.0)
_T = TypeVar("_T")


def retried(request: Callable[[], _T], url: str) -> _T:
    start, pause = time.monotonic(), 0.1
    while True:
        try:
            return request()
        except Exception as error:
            if not is_transient(error):
                raise
            if time.monotonic() - start + pause > PATIENCE_SECONDS * _share.get():
                cause = str(error) or type(error).__name__
                kind = StorageError if _share.get() == 1 else NoFirstAnswer
                raise kind(f"the store of {url} does not answer ({cause})") from error
        time.sleep(pause * random.uniform(0.5, 1))  # or all workers would come back at once
        pause = min(2 * pause, _LONGEST_PAUSE)


@contextlib.contextmanager
def briefly() -> Iterator[None]:
    """Inside this, a store gets a few seconds to answer."""
    token = _share.set(_FIRST_CONTACT_SHARE)
    try:
        yield
    finally:
        _share.reset(token)


def is_transient(error: BaseException) -> bool:
    """Each store's client has its own classes of errors, which share only the words in their names."""
    words = ("Timeout", "Connection", "Disconnected", "Payload", "IncompleteRead", "HTTPClientError")
    named = any(word in kind.__name__ for kind in type(error).__mro__ for word in words)
    # s3fs gives these numbers to status 500 (EREMOTEIO on Linux), to 503, and to codes that it does not know.
    return named or getattr(error, "errno", None) in (121, errno.EBUSY, errno.EIO)
