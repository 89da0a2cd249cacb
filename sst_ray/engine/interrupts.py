"""Lets training save before it stops: a signal to this process, or a request that the driver leaves in a file."""

import contextlib
import signal
import threading
import time
from collections.abc import Callable, Iterator

from sst_ray import storage


def pause_request_url(checkpoint_url: str) -> str:
    return f"{checkpoint_url}.wanted"


@contextlib.contextmanager
def deferred_interrupts(checkpoint_url: str) -> Iterator[Callable[[], bool]]:
    """Gives a function that says whether to save and stop. A second signal does not wait."""
    signalled, looked = list[int](), time.time()

    def on_signal(number: int, frame: object) -> None:
        if signalled:
            raise KeyboardInterrupt
        signalled.append(number)

    def should_pause() -> bool:
        nonlocal looked
        if time.time() - looked < 1:
            return bool(signalled)
        looked = time.time()
        return bool(signalled) or storage.exists(pause_request_url(checkpoint_url))

    in_main = threading.current_thread() is threading.main_thread()
    ours = [n for n in (signal.SIGINT, signal.SIGTERM) if in_main and signal.getsignal(n) is signal.default_int_handler]
    for number in ours:
        signal.signal(number, on_signal)
    try:
        yield should_pause
    finally:
        for number in ours:
            signal.signal(number, signal.default_int_handler)
    if signalled:
        raise KeyboardInterrupt
