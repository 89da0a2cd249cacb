"""Plans `soft`, `paper` and `fixmatch`, whose rounds the settings give. A budget only shortens them."""

from typing import Any, NamedTuple

from sst_ray.config.schedule import Schedule
from sst_ray.config.train import Round
from sst_ray.methods import fixmatch
from sst_ray.models.spec import ModelSpec
from sst_ray.planning.job import Job, Situation
from sst_ray.planning.plan import FitPlan, ImageSet, Network, RoundPlan, Slice
from sst_ray.planning.slices import slices

# The most of its time that each may take. What one leaves goes to those that follow.
_BASELINE_SHARE, _LABEL_SHARE, _SCREEN_SHARE, _FINETUNE_SHARE = 0.25, 0.3, 0.1, 0.2
_LEAST_FINETUNE_SHARE = 0.05
_SECONDS_BETWEEN_ROUNDS = 2
_LEAST_ROUND_SECONDS = 5


class _Allowance(NamedTuple):
    """Keys hold the `nominal` share of the budget and not the clock's `seconds`, so a sweep's trials agree on them."""

    nominal: float | None = None
    seconds: float = 0

    def part(self, share: float) -> "_Allowance":
        return _Allowance(self.nominal and self.nominal * share, self.seconds * share)


def next_round(now: Situation) -> RoundPlan | None:
    phase = len(now.phases) - 1
    in_phase = [(entry, part) for at, entry, part in slices(now.job.train, now.phases) if at == phase]
    if not now.rounds:
        return _baseline(now, len(in_phase))
    done = sum(bool(plan.slices) for plan in now.current)
    if done == len(in_phase):
        return None
    work = [_work(entry.pretrain, part.images) for entry, part in in_phase]
    return _round(now, *in_phase[done], work[done:], work[done] / sum(work))


def network_of(job: Job, name: str | None, size: int | None, number: int) -> Network:
    settings = job.train
    return job.network(
        ModelSpec.of(name or settings.model, settings.init), size or settings.size, settings.seed + number
    )


def _baseline(now: Situation, rounds: int) -> RoundPlan:
    settings, hardware = now.job.train, now.hardware
    plan = RoundPlan(name="baseline", network=network_of(now.job, settings.baseline_model, None, 0))
    allowed = _Allowance()
    if now.budget:
        share = _BASELINE_SHARE if rounds else 1
        fixed = (
            hardware.trainer_start + _scoring_seconds(now, plan.network) + rounds * _fixed_seconds(now, plan.network)
        )
        allowed = _Allowance(share * now.budget, max(1.0, (now.seconds - fixed) * share))
        plan = plan.but(
            reserve=now.seconds - hardware.trainer_start - allowed.seconds,
            least_seconds=fixed + _LEAST_ROUND_SECONDS * (rounds + 1),
        )
    return plan.but(fits=[_fit(now.job, "baseline/fit", ["labeled"], settings.supervised, allowed)])


def _round(now: Situation, entry: Round, part: Slice, coming_work: list[float], share_of_phase: float) -> RoundPlan:
    job, hardware, number = now.job, now.hardware, now.next_number
    name, is_fixmatch = f"round-{number}", job.train.preset == "fixmatch"
    student = network_of(job, entry.model, entry.size, number)
    # FixMatch labels as it trains, and so does the teacher of a pixel task.
    teacher = None if is_fixmatch or job.train.is_dense else now.rounds[-1].network
    plan, allowed = RoundPlan(name=name, number=number, network=student, slices=[part], teacher=teacher), _Allowance()
    if now.budget:
        free = now.seconds - len(coming_work) * _fixed_seconds(now, student)
        seconds = max(1.0, free * coming_work[0] / sum(coming_work))
        labelling = seconds * (_SCREEN_SHARE if is_fixmatch else _LABEL_SHARE)
        allowed = _Allowance(share_of_phase * now.budget, seconds - labelling)
        plan = plan.but(
            label_reserve=now.seconds - hardware.pool_start - labelling if teacher or is_fixmatch else None,
            reserve=now.seconds - hardware.pool_start - hardware.trainer_start_after_pool - seconds,
        )
    if is_fixmatch:
        fit = _fit(job, f"{name}/fixmatch", ["stream", "labeled"], entry.pretrain, allowed)
        return plan.but(fits=[fit.but(objective="fixmatch_ra", shares=fixmatch.SHARES)])
    if entry.finetune is None:
        return plan.but(fits=[_fit(job, f"{name}/pretrain", ["stream"], entry.pretrain, allowed)])
    tuning = _work(entry.finetune, job.labelled)
    share = min(_FINETUNE_SHARE, max(_LEAST_FINETUNE_SHARE, tuning / (tuning + coming_work[0])))
    pretrain = _fit(job, f"{name}/pretrain", ["stream"], entry.pretrain, allowed.part(1 - share))
    return plan.but(fits=[pretrain, _fit(job, f"{name}/finetune", ["labeled"], entry.finetune, allowed.part(share))])


def _fit(job: Job, name: str, sets: list[ImageSet], schedule: Schedule, allowed: _Allowance) -> FitPlan:
    if allowed.nominal:
        schedule = schedule.but(seconds=min(round(allowed.nominal, 3), schedule.seconds or allowed.nominal))
    dense: dict[str, Any] = {"objective": "pixelwise", "options": {"as_in_paper": job.train.preset == "paper"}}
    objective = dense if job.train.is_dense else {}
    return FitPlan(name=name, sets=sets, schedule=schedule, seconds=allowed.seconds, **objective)


def _work(schedule: Schedule, images: int) -> float:
    return schedule.step_count(images) * schedule.batch


def _scoring_seconds(now: Situation, network: Network) -> float:
    images = now.job.val + now.job.test
    return _SECONDS_BETWEEN_ROUNDS + (images / now.rate(network) if images else 0)


def _fixed_seconds(now: Situation, network: Network) -> float:
    """What a round takes beside labelling and training."""
    return now.hardware.pool_start + now.hardware.trainer_start_after_pool + _scoring_seconds(now, network)
