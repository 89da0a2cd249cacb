"""The planner: a pure function that gives a run's next round.

A run calls it before each round, with the time that is really left and what the rounds so far have shown. A dry run
calls it in the same way, with the time that `estimates.py` expects.
"""

from sst_ray.config.run import RunSettings
from sst_ray.config.train import TrainSettings
from sst_ray.planning import continual, dense, distill, fixed, pretrained, scratch
from sst_ray.planning.job import Situation
from sst_ray.planning.plan import RoundPlan

_LEAST_MINUTES, _IMAGES_A_MINUTE, _MOST_COUNTED_STREAM = 5, 2000, 120_000
_PLANNERS = {
    "fixed": fixed.next_round,
    "pretrained": pretrained.next_round,
    "scratch": scratch.next_round,
    "distill": distill.next_round,
    "dense": dense.next_round,
    "continual": continual.next_round,
}


def next_round(now: Situation) -> RoundPlan | None:
    """None once the present phase has no more. Without a budget, it uses neither the hardware nor its speeds."""
    return _PLANNERS[recipe_name(now.job.settings)](now)


def recipe_name(settings: RunSettings) -> str:
    if not isinstance(settings, TrainSettings):
        return "continual"
    if settings.command == "distill":
        return "distill"
    if settings.preset != "auto":
        return "fixed"
    return "dense" if settings.is_dense else "scratch" if settings.init == "scratch" else "pretrained"


def budget_of(settings: RunSettings, labelled: int, unlabelled: int) -> float | None:
    """The one that was given, or else one that grows with the images, if the run's length comes from its budget."""
    if settings.budget or not settings.plans_itself:
        return settings.budget
    return 60.0 * round(_LEAST_MINUTES + (labelled + min(_MOST_COUNTED_STREAM, unlabelled)) / _IMAGES_A_MINUTE)
