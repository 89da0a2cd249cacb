"""Requests to a store that may be slow, overloaded or down for a while."""

import contextlib
import errno
import random
import time
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from typing import TypeVar

from sst_ray.errors import NoFirstAnswer, StorageError

REQUESTS_AT_ONCE = 64  # of one process to one store
PATIENCE_SECONDS = 120.0
_FIRST_CONTACT_SHARE = 0.03  # of that: a store that has never answered is more likely a wrong address
_FIRST_ANSWER_SECONDS = 10.0
_FIRST_PAUSE, _LONGEST_PAUSE = 0.1, 5.0
_share = ContextVar("share of the patience", default=1.0)
_T = TypeVar("_T")


def retried(request: Callable[[], _T], url: str) -> _T:
    for pause in pauses(patience()):
        if pause:
            time.sleep(pause)
        try:
            return request()
        except Exception as error:
            if not is_transient(error):
                raise
            failure = error
    kind = StorageError if _share.get() == 1 else NoFirstAnswer
    cause = str(failure) or ("the request timed out" if isinstance(failure, TimeoutError) else type(failure).__name__)
    raise kind(f"the store of {url} does not answer ({cause})") from failure


def pauses(seconds: float) -> Iterator[float]:
    """How long to wait before each attempt, for as long as the next would begin within `seconds`."""
    start, pause = time.monotonic(), _FIRST_PAUSE
    yield 0
    while time.monotonic() - start + pause <= seconds:
        yield pause * random.uniform(0.5, 1)  # or all workers would come back at once
        pause = min(2 * pause, _LONGEST_PAUSE)


def patience() -> float:
    """The seconds for which a request is made again."""
    return PATIENCE_SECONDS * _share.get()


def answer_seconds() -> float | None:
    """Inside `briefly`, the limit on a small request. The clients' own time-outs and retries add up to minutes."""
    return None if _share.get() == 1 else _FIRST_ANSWER_SECONDS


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
    words = ["Timeout", "Connection", "Disconnected", "Payload", "IncompleteRead", "HTTPClientError"]
    words += ["CredentialRetrieval"]  # credentials that are about to expire could not be renewed
    named = any(word in kind.__name__ for kind in type(error).__mro__ for word in words)
    # s3fs gives these numbers to status 500 (EREMOTEIO on Linux), to 503, and to codes that it does not know,
    # among them the 409 ConditionalRequestConflict of two writes at once.
    return named or getattr(error, "errno", None) in (121, errno.EBUSY, errno.EIO)
