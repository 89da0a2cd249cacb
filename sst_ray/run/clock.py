"""How much of the budget is left."""

import math
import time
from dataclasses import dataclass


@dataclass
class Clock:
    started: float  # like `ends`, as `time.time()`
    ends: float = math.inf  # whatever the budget, as for a trial of a sweep
    budget: float | None = None
    reused_seconds: float = 0  # of the stages that an earlier command finished within this budget

    def begin(self, budget: float | None) -> None:
        self.budget, self.reused_seconds = budget, 0

    def left(self) -> float:
        return (self.budget or math.inf) - self.reused_seconds - (time.time() - self.started)

    def deadline(self, reserve: float) -> float:
        """The time at which `reserve` seconds of the budget are left."""
        return min(self.ends, time.time() + self.left() - reserve)
