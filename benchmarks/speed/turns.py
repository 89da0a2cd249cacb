"""Keeps a TorchTrainer's worker waiting between passes, so that trainers take turns without being started again."""

import contextlib
import threading
from collections.abc import Callable, Iterator
from typing import Any

from ray.util.queue import Empty, Queue


class Turns:
    """The worker's end."""

    def __init__(self) -> None:
        self.requests, self.replies = (Queue(actor_options={"num_cpus": 0}) for _ in range(2))

    def serve(self, measure: Callable[[Any], float]) -> None:
        self.replies.put("ready")
        while (request := self.requests.get()) is not None:
            try:
                self.replies.put(measure(request))
            except Exception as error:  # raised here, it would only make Train restart the worker
                self.replies.put(error)


@contextlib.contextmanager
def waiting_trainer(fit: Callable[[Turns], object]) -> Iterator[Callable[[Any], float]]:
    """Runs `fit`, whose worker must call `serve`. Gives a function that has it measure one request."""
    turns = Turns()
    thread = threading.Thread(target=fit, args=[turns], daemon=True)
    thread.start()

    def reply() -> Any:
        while thread.is_alive():
            try:
                answer = turns.replies.get(timeout=5)
            except Empty:
                continue
            if isinstance(answer, Exception):
                raise answer
            return answer
        raise RuntimeError("The trainer ended before it had answered.")

    def ask(request: Any) -> float:
        turns.requests.put(request)
        answer = reply()
        if answer == "ready":
            raise RuntimeError("The trainer's worker died in the middle of a pass.")
        return answer

    reply()
    try:
        yield ask
    finally:
        turns.requests.put(None)
        thread.join()
