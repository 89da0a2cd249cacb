"""Plans `continual`: tasks get equal time, and what one leaves goes to the others."""

import math
from typing import Any

from sst_ray.config.continual import ContinualSettings
from sst_ray.config.schedule import Schedule
from sst_ray.models.spec import ModelSpec
from sst_ray.planning.batch import BatchSize
from sst_ray.planning.job import CLOSING_SECONDS, STEP_COST, Job, Situation
from sst_ray.planning.plan import FitPlan, RoundPlan, Slice, StartPlan, TaskPlan
from sst_ray.planning.students import affordable_from_scratch

COLLAPSE_SAMPLE = 256  # the images whose features are checked after each task
# Barlow Twins' loss has larger gradients than the others, and a regularizer must be strong in proportion.
_STRENGTHS = {"pfr": 10.0, "fd": 0.5, "ewc": 100.0}
_GRADIENT_SCALES = {"barlow": 1.0, "simclr": 0.1, "simsiam": 0.015}
_BACKBONE_RATE, _FROZEN_NORMS_RATE = 0.4, 0.15  # fixed statistics do not absorb large steps
_PROBE_SHARE = 0.3  # the most of a budget that probing takes
_WARM_UP_SHARE = 0.12  # of the first task, in which the new layers learn from a pretrained backbone that stands still
_GPU_BATCH, _LARGEST_BATCH = 256, 1024
_LEAST_SLICE, _SLICE_SLACK = 1024, 1.5
_LEAST_TASK_SECONDS, _SECONDS_BETWEEN_FITS = 3, 3
_HEAD_START_SECONDS, _HEAD_SECONDS_AN_IMAGE_AND_CLASS = 1, 2.5e-6


def next_round(now: Situation) -> RoundPlan | None:
    settings = now.job.continual
    if not now.rounds:
        chooses = settings.init == "scratch" and settings.plans_itself
        return start(now, affordable_from_scratch(now) if chooses else ModelSpec.of(settings.model, settings.init))
    batch = BatchSize(settings.schedule.batch)
    if settings.plans_itself and now.hardware.gpus:
        batch = BatchSize.of(now.hardware, settings.schedule.batch, _GPU_BATCH, _LARGEST_BATCH)
    return next_task(now, batch)


def start(now: Situation, spec: ModelSpec) -> StartPlan:
    settings, network = now.job.continual, now.job.network(spec, now.job.settings.size)
    probings = 1 + len(now.segments) * (1 + settings.intransigence)
    images = int(_PROBE_SHARE * now.budget * now.rate(network) / probings) if now.budget else None
    return StartPlan(name="start", network=network, probe_images=images)


def next_task(now: Situation, batch: BatchSize) -> TaskPlan | None:
    job, settings, network, number = now.job, now.job.continual, now.rounds[0].network, now.next_number
    at = sum(isinstance(plan, TaskPlan) for plan in now.current)
    if at == len(now.segments):
        return None
    plan = TaskPlan(name=f"task-{number}", number=number, network=network)
    schedule = settings.schedule.but(batch=batch.images, epochs=settings.schedule.epochs * batch.epoch_factor)
    images, seconds = now.segments[at], 0.0
    has_reference = settings.intransigence and settings.method != "joint"
    if now.budget:
        # No more images than the budget could show once. A power of two, so that the trials of a sweep agree.
        seen = now.budget * now.rate(network) / (2 * STEP_COST) / len(now.segments)
        images = min(images, max(_LEAST_SLICE, 2 ** math.ceil(math.log2(_SLICE_SLACK * seen))))
        each = 2 if has_reference and job.has_task_classes else 1
        nominal = round(now.budget / each / len(now.segments), 3)
        schedule = schedule.but(seconds=min(nominal, schedule.seconds or nominal))

        fits = each * (len(now.segments) - at)
        after_fit = probe_seconds(now) + 2 * COLLAPSE_SAMPLE / now.rate(network) + _SECONDS_BETWEEN_FITS
        fixed = CLOSING_SECONDS + now.hardware.trainer_start + fits * after_fit
        seconds = max(1.0, (now.seconds - fixed) / fits)
        reserve = now.seconds - now.hardware.trainer_start - seconds
        least = 0 if at else fixed + fits * _LEAST_TASK_SECONDS
        plan = plan.but(reserve=reserve, reference_reserve=reserve - after_fit - seconds, least_seconds=least)
    return plan.but(
        slices=[Slice(segment=at, images=images)],
        fits=_fits(settings, plan, settings.method, schedule, seconds),
        reference_fits=_fits(settings, plan, "joint", schedule, seconds) if has_reference else [],
    )


def schedule_for(fit: FitPlan, images: int) -> Schedule:
    """The steps can be counted only once screening has shown how many images are usable."""
    schedule = fit.schedule.but(batch=max(2, min(fit.schedule.batch, images)))
    return schedule.but(steps=math.ceil(fit.step_share * schedule.step_count(images)))


def probed_images(job: Job, plan: RoundPlan) -> int:
    assert isinstance(plan, StartPlan)
    return min(job.probed, plan.probe_images or job.probed)


def probe_seconds(now: Situation) -> float:
    if now.findings.probe_seconds is not None:
        return now.findings.probe_seconds
    images = probed_images(now.job, now.rounds[0])
    heads = _HEAD_START_SECONDS + _HEAD_SECONDS_AN_IMAGE_AND_CLASS * images * now.job.classes
    return images and heads + images / now.streaming_rate(now.rounds[0].network)


def objective_options(settings: ContinualSettings, method: str, remembers: bool) -> dict[str, Any]:
    """With nothing to remember, all methods are alike, and so share their first stage."""
    frozen = settings.init != "scratch" if settings.freeze_norms is None else settings.freeze_norms
    backbone_rate = settings.backbone_rate or (_FROZEN_NORMS_RATE if frozen else _BACKBONE_RATE)
    options: dict[str, Any] = {
        "objective": settings.objective,
        "width": settings.projector_width,
        "freeze_norms": frozen,
        "backbone_rate": backbone_rate if remembers else 1,
        "projector_rate": settings.projector_rate if remembers else 1,
        "weigh": method == "ewc" or not remembers,
    }
    if remembers and method in (*_STRENGTHS, "cassle"):
        scale = _GRADIENT_SCALES[settings.objective]
        usual = 1.0 if method == "cassle" else _STRENGTHS[method] * (1 / scale if method == "ewc" else scale)
        options |= {"regularizer": method, "strength": usual if settings.strength is None else settings.strength}
    return options


def _fits(
    settings: ContinualSettings, plan: TaskPlan, method: str, schedule: Schedule, seconds: float
) -> list[FitPlan]:
    is_first, pretrained = method == "joint" or plan.number == 1, settings.init != "scratch"
    options = objective_options(settings, method, remembers=pretrained or not is_first)

    def fit(name: str, share: float, **changes: object) -> FitPlan:
        return FitPlan(
            name=f"{plan.name}/{name}",
            sets=["stream"],
            schedule=schedule.but(seconds=schedule.seconds and schedule.seconds * share),
            objective="self_supervised",
            options=options | changes,
            step_share=share,
            seconds=seconds * share,
        )

    if is_first and pretrained:
        return [fit("warm-up", _WARM_UP_SHARE, backbone_rate=0, projector_rate=1), fit("fit", 1 - _WARM_UP_SHARE)]
    return [fit("fit", 1)]
