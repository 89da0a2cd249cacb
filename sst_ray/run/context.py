"""What differs between a run by itself and a trial of a sweep. The defaults here are those of a run by itself."""

import contextlib
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from sst_ray.config.run import RunSettings
from sst_ray.engine.stage import Stage


class TrialStopped(Exception):
    """Ends a trial early, for the scheduler or for the sweep's budget."""


@dataclass
class RunContext:
    home: str  # the folder that holds the stages
    ends: float = math.inf  # as `time.time()`
    quiet: bool = False

    def index(self, settings: RunSettings) -> str:
        """The folder for shard indexes and embeddings."""
        return settings.index or f"{self.home}/index"

    def claim(self, stage: Stage, claims: contextlib.ExitStack) -> float:
        """Returns once the stage is finished, or is this run's to compute until `claims` closes. Gives the wait."""
        return 0.0

    def agreed(self, about: Any, measure: Callable[[], float]) -> float:
        """A measurement that is taken once for all trials, so that they plan alike."""
        return measure()

    def on_driver_node(self, work: Callable[[], None]) -> None:
        """Does work where the command was given. Only that node need have a way to the model hub."""
        work()

    def milestone(self, progress: float, value: float, error: float) -> None:
        """Reports the validation score and its standard error after a share of the stream. May raise `TrialStopped`."""
