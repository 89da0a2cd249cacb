"""Plans `auto` without outside weights: a baseline, then one round for each command that brings new images."""

from sst_ray.planning.job import Situation
from sst_ray.planning.plan import RoundPlan
from sst_ray.planning.students import Schedules, affordable_from_scratch, closing_seconds, scoring_seconds, sized

_BASELINE_SHARE, _LABEL_SHARE = 0.2, 0.08
_LEAST_TRAINING_SECONDS = 10


def next_round(now: Situation) -> RoundPlan | None:
    if not now.rounds:
        return _baseline(now)
    if not now.has_unsliced_segments:
        return None
    hardware, network = now.hardware, now.rounds[0].network
    rate = now.streaming_rate(network)
    plan = now.round_on_new_segments(int(_LABEL_SHARE * now.seconds * rate)).but(teacher=network)
    reserve = closing_seconds(now, network)
    seconds = now.seconds - hardware.pool_start - plan.images / rate - hardware.trainer_start_after_pool - reserve
    schedules = Schedules.of(now, network.spec, plan.images + sum(earlier.images for earlier in now.rounds))
    return plan.but(fits=schedules.with_consistency(plan.name, seconds), reserve=reserve)


def _baseline(now: Situation) -> RoundPlan:
    hardware, network = now.hardware, sized(now, affordable_from_scratch(now), now.seconds)
    scoring = scoring_seconds(now.job, now.rate(network))
    reserve = closing_seconds(now, network)
    fixed = hardware.trainer_start + reserve
    if now.segments:
        fixed += hardware.pool_start + hardware.trainer_start_after_pool + scoring
    seconds = (_BASELINE_SHARE if now.segments else 1) * (now.seconds - fixed)
    return RoundPlan(
        name="baseline",
        network=network,
        fits=Schedules.of(now, network.spec, now.job.labelled).on_labels("baseline", seconds),
        reserve=reserve,
        least_seconds=fixed + _LEAST_TRAINING_SECONDS,
    )
