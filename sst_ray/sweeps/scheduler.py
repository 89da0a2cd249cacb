"""Early stopping of trials."""

import math
from collections import defaultdict
from functools import partial
from typing import Any

from ray.tune.experiment import Trial
from ray.tune.schedulers import FIFOScheduler, MedianStoppingRule


class MedianByMilestone(FIFOScheduler):
    """Tune's median stopping rule, applied among the trials of one seed at one share of the stream.

    It spares a trial that is within a standard error of the best, and one that an earlier command has finished.
    """

    def __init__(self, sign: int) -> None:
        super().__init__()
        # With these, it answers PAUSE only for a trial that is behind the median.
        never_pause: dict[str, Any] = {"min_time_slice": math.inf, "hard_stop": False}
        rule = partial(MedianStoppingRule, "progress", "check", "max", 0.2, min_samples_required=2, **never_pause)
        self._sign = sign
        self._rules: dict[tuple[int, float], MedianStoppingRule] = defaultdict(rule)
        self._best: dict[tuple[int, float], float] = {}

    def on_trial_result(self, tune_controller: Any, trial: Trial, result: dict[str, Any]) -> str:
        if "check_error" not in result:  # the trial has ended
            return self.CONTINUE
        group, score = (trial.config["seed"], result["progress"]), self._sign * result["check"]
        self._best[group] = max(score, self._best.get(group, score))
        decision = self._rules[group].on_trial_result(tune_controller, trial, result | {"check": score})
        is_spared = result["reused"] or self._best[group] - score <= result["check_error"]
        return self.CONTINUE if is_spared or decision == self.CONTINUE else self.STOP
