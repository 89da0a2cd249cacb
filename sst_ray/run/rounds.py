"""Gives a recipe its rounds: those that are stored, and then the planner's."""

import itertools
import math
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import cache
from typing import Any

from sst_ray.engine.fit import Fit
from sst_ray.errors import InputError
from sst_ray.planning.job import Findings, Hardware, Job, Situation
from sst_ray.planning.plan import FitPlan, RoundPlan
from sst_ray.planning.planner import next_round
from sst_ray.reporting.words import duration
from sst_ray.run.format_1_plans import Undecided, replay
from sst_ray.run.run import Run
from sst_ray.run.throughput import WorkerThroughput, hardware_of

_BUDGET_SLACK = 1.2


def planned_rounds(
    run: Run[Any, Any],
    job: Callable[[], Job],
    findings: Findings,
    inspect: Callable[[RoundPlan], None] = lambda draft: None,
) -> Iterator[RoundPlan]:
    """The recipe updates `findings` as it goes. `inspect` may add to them what the draft of a round calls for."""
    job, throughput, earlier = cache(job), WorkerThroughput(run), list[RoundPlan]()
    for at, phase in enumerate(run.plan.phases):
        run.plan.current = phase
        run.clock.begin(phase.budget)
        for index in itertools.count():
            if index == len(phase.rounds) and not phase.is_complete:
                sizes = run.plan.segment_sizes[: at + 1]
                now = Situation(
                    job(),
                    Hardware(),
                    throughput,
                    sizes,
                    phase.budget,
                    run.clock.left(),
                    earlier,
                    phase.rounds,
                    findings,
                )
                try:
                    plan = replay(run, now)
                except Undecided:
                    plan = _plan(run, now, inspect)
                phase.rounds, phase.is_complete = phase.rounds + ([plan] if plan else []), plan is None
                run.plan.save()
            if index == len(phase.rounds):
                break
            yield phase.rounds[index]
        earlier = earlier + phase.rounds


def set_deadlines(run: Run[Any, Any], fits: list[Fit], plans: list[FitPlan], reserve: float) -> None:
    """Each fit leaves the later ones their time, so it makes up for a slow start, and gains from a quick one."""
    for at, fit in enumerate(fits):
        fit.deadline = run.clock.deadline(reserve + sum(later.seconds for later in plans[at + 1 :]))


def _plan(run: Run[Any, Any], now: Situation, inspect: Callable[[RoundPlan], None]) -> RoundPlan | None:
    if not now.budget:
        return next_round(now)

    def as_it_is() -> Situation:
        return replace(now, hardware=hardware_of(run.stages.runtime), seconds=run.clock.left())

    # The draft has the speeds measured, which takes time that the plan must not count on.
    if not (draft := next_round(as_it_is())):
        return None
    _require(run, draft.least_seconds)
    inspect(draft)
    return next_round(as_it_is())


def _require(run: Run[Any, Any], seconds: float) -> None:
    budget, left = run.clock.budget, run.clock.left()
    if budget and seconds and seconds > left:
        least = 10 * math.ceil((budget - left + seconds) * _BUDGET_SLACK / 10)
        cost = run.summary.cost(least)
        raise InputError(
            f"A budget of {duration(budget)} is too small for this job on this hardware. The least that "
            f"will do is --time {least}s" + ("." if cost is None else f", which costs ${cost:.2f}.")
        )
