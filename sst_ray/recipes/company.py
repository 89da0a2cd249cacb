"""Who a run shares its stages with. By itself it has no one; the trials of a sweep have each other."""

import contextlib
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from sst_ray.stages.stage import Stage


class Outdone(Exception):
    """Ends a trial that is not worth finishing."""


@dataclass
class Company:
    home: str  # the folder that holds the stages and the shard indexes
    ends: float = math.inf  # as `time.time()`
    quiet: bool = False

    def claim(self, stage: Stage, claims: contextlib.ExitStack) -> float:
        """Returns once the stage is finished, or is this run's to compute until `claims` closes. Gives the wait."""
        return 0.0

    def agreed(self, about: Any, measure: Callable[[], float]) -> float:
        return measure()

    def on_driver_node(self, work: Callable[[], None]) -> None:
        """Does work where the command was given. Only that node need have a way to the model hub."""
        work()

    def milestone(self, progress: float, value: float, error: float) -> None:
        """May raise `Outdone`."""
