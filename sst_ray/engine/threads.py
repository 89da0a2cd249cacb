"""Chooses how many CPU threads training uses, by trying.

The threads wait for each other by spinning, so when another program takes one core, all of them are many times slower.
"""

import math
import time

import torch

_TRIAL_STEPS = 3  # the first with a new number of threads is slow, as kernels are built for it
_STEPS_BETWEEN_TRIALS = 150


class ThreadChooser:
    """Uses all threads or a quarter fewer, whichever gave the faster steps when both were last tried."""

    def __init__(self) -> None:
        self._all = self._using = torch.get_num_threads()
        self._other = self._all - max(1, self._all // 4)
        self._other_seconds = math.inf
        self._recent: list[float] = []
        self._on_trial = False
        self._next_trial = self._last = time.perf_counter()

    def step_ended(self) -> None:
        now = time.perf_counter()
        self._recent, self._last = [*self._recent[1 - _TRIAL_STEPS :], now - self._last], now
        if not self._other or len(self._recent) < _TRIAL_STEPS:
            return
        seconds = min(self._recent)
        if self._on_trial:
            self._on_trial = False
            self._next_trial = now + _STEPS_BETWEEN_TRIALS * min(seconds, self._other_seconds)
            if seconds > self._other_seconds:
                self._swap(seconds)
        elif now > self._next_trial or seconds > 1.5 * self._other_seconds:
            self._on_trial = True
            self._swap(seconds)

    def close(self) -> None:
        torch.set_num_threads(self._all)

    def _swap(self, seconds: float) -> None:
        self._using, self._other, self._other_seconds, self._recent = self._other, self._using, seconds, []
        torch.set_num_threads(self._using)
