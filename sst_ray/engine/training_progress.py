"""How far training has come, by steps and by the clock."""

import math
from dataclasses import dataclass


@dataclass
class TrainingProgress:
    """The place in the learning rate's schedule, which is shortened if its steps would not end in time."""

    steps: int  # the most that will be taken
    step: int = 0
    done: float = 0.0  # the share of the schedule that is done
    steps_in_time: float = math.inf  # how many more the clock allows

    @property
    def finished(self) -> bool:
        return self.done >= 1

    def advance(self) -> tuple[float, float]:
        """Takes a step, and gives the share of the schedule before and after it."""
        left = max(1.0, min(self.steps - self.step, self.steps_in_time))
        before = self.done
        self.done = 1.0 if left <= 1 else before + (1 - before) / left
        self.step += 1
        self.steps_in_time -= 1
        return before, self.done
