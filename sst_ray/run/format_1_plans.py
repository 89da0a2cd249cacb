"""Format 1 stored single decisions by name. This turns them into the rounds that they stood for, with the same keys."""

from dataclasses import dataclass, replace
from typing import Any

from sst_ray.config.schedule import Augment
from sst_ray.models.description import Description
from sst_ray.models.spec import ModelSpec
from sst_ray.planning import continual, dense, pretrained
from sst_ray.planning.batch import BatchSize
from sst_ray.planning.job import CLOSING_SECONDS, STEP_COST, Hardware, Situation
from sst_ray.planning.plan import HeadPlan, RoundPlan, StudentPlan
from sst_ray.planning.planner import recipe_name
from sst_ray.planning.students import Schedules, scoring_seconds, scratch_specs
from sst_ray.run.run import Run

Decisions = dict[str, Any]
_RATE = "rate of "


class Undecided(Exception):
    """The run had not come so far, or began in a later format."""


def replay(run: Run[Any, Any], now: Situation) -> RoundPlan | None:
    decided, first, name = run.plan.current.decisions, run.plan.phases[0].decisions, recipe_name(run.settings)
    if not decided or name == "fixed":  # whose keys hold none of its decisions
        raise Undecided
    hardware = Hardware(workers=decided.get("workers", first.get("workers", 1)), gpus=decided.get("gpus", False))
    # From scratch, the first phase's rates held for all.
    rates = decided | first if name == "scratch" else decided
    stored = _StoredRates(
        {
            _name(run.models.description(key.removeprefix(_RATE))): rate
            for key, rate in rates.items()
            if key.startswith(_RATE)
        }
    )
    try:
        return _REPLAYS[name](replace(now, hardware=hardware, throughput=stored), decided)
    except KeyError as missing:
        raise Undecided from missing


@dataclass
class _StoredRates:
    rates: dict[tuple[object, ...], float]

    def inference(self, network: Description) -> float:
        return self.rates[_name(network)]

    def decoding(self, network: Description) -> float:
        return 0


def _name(network: Description) -> tuple[object, ...]:
    return network.architecture, network.size, network.stem_stride


def _schedules(now: Situation, spec: ModelSpec, decided: Decisions) -> Schedules:
    symmetry = Augment(flip=decided["flip"], turn=decided.get("turn", False))
    return Schedules(now.job, spec, BatchSize(decided["batch"]), symmetry)


def _pretrained(now: Situation, decided: Decisions) -> RoundPlan | None:
    job = now.job
    if not now.rounds:
        spec = pretrained.backbone_spec(job.train, "dinov2-base" if decided["gpus"] else "dinov2-small")
        return pretrained.probes_at(job, pretrained.smallest_backbone(job, spec), *decided["larger teacher size"])
    if now.segments and not any(isinstance(plan, HeadPlan) for plan in now.current):
        return pretrained.head_round(now, **decided["labelling"])

    before, images = decided["seconds before networks"], pretrained.related_images(now)
    trained = [plan for plan in now.current if plan.fits]
    if "batch" not in decided or (trained and (isinstance(trained[-1], StudentPlan) or not images)):
        return None
    at_first, backbone = (
        replace(now, current=[plan for plan in now.current if not plan.fits]),
        pretrained.backbone_of(now),
    )
    is_chosen = pretrained.wanted_spec(job.train) or not backbone.spec.patch
    can_tune = not is_chosen and before * now.rate(backbone) / STEP_COST > pretrained.ENOUGH_TO_TUNE_BACKBONE
    if not (choice := pretrained.student_spec(at_first, can_tune)):
        return None
    (spec, tunes_backbone), with_finetune = choice, pretrained.needs_finetune(at_first)
    network = backbone if tunes_backbone else job.network(spec, decided["student size"])
    scoring = scoring_seconds(job, now.rate(network))
    seconds = decided["seconds for networks"] - scoring * (with_finetune + bool(images))
    for_finetune = with_finetune * seconds * (pretrained.FINETUNE_SHARE if images else 1)
    schedules = _schedules(now, spec, decided)
    common: dict[str, Any] = {"network": network, "reserve": CLOSING_SECONDS + scoring}
    if with_finetune and not trained:
        return RoundPlan(
            name=pretrained.FINETUNE, fits=schedules.on_labels(pretrained.FINETUNE, for_finetune), **common
        )
    name = f"round-{now.next_number}"
    fits = schedules.on_stream(name, images, seconds - for_finetune)
    return StudentPlan(name=name, number=now.next_number, tunes_backbone=tunes_backbone, fits=fits, **common)


def _scratch(now: Situation, decided: Decisions) -> RoundPlan | None:
    if not now.rounds:
        network = now.job.network(scratch_specs(now.job)[decided["network"]], decided["student size"])
        fits = _schedules(now, network.spec, decided).on_labels("baseline", decided["baseline"])
        return RoundPlan(name="baseline", network=network, fits=fits, reserve=CLOSING_SECONDS)
    if not (plan := _next_slices(now, decided)):
        return None
    reserve = CLOSING_SECONDS + scoring_seconds(now.job, now.rate(plan.network))
    symmetry = now.rounds[0].fits[0].schedule.augment
    schedules = _schedules(now, plan.network.spec, decided | {"flip": symmetry.flip, "turn": symmetry.turn})
    fits = schedules.with_consistency(plan.name, decided["self-train"] - reserve)
    return plan.but(teacher=plan.network, evens_out_classes=True, fits=fits, reserve=reserve)


def _dense(now: Situation, decided: Decisions) -> RoundPlan | None:
    settings = now.job.train
    if now.rounds:
        plan, seconds = _next_slices(now, decided), "self-train"
    else:
        network = now.job.network(dense.origin_of(settings), settings.size or decided["size"])
        plan, seconds = RoundPlan(name="baseline", network=network), "baseline"
    if not plan:
        return None
    frozen = dense.is_frozen(plan.network.spec, decided["gpus"])
    fits = dense.fits_of(now.job, plan, decided[seconds], BatchSize(decided["batch"]), frozen)
    return plan.but(fits=fits, reserve=CLOSING_SECONDS)


def _next_slices(now: Situation, decided: Decisions) -> RoundPlan | None:
    return now.round_on_new_segments(decided["images"]) if now.has_unsliced_segments else None


def _continual(now: Situation, decided: Decisions) -> RoundPlan | None:
    settings = now.job.continual
    if now.rounds:
        return continual.next_task(now, BatchSize(decided.get("batch", settings.schedule.batch)))
    chosen = settings.init == "scratch" and settings.plans_itself
    return continual.start(
        now, scratch_specs(now.job)[decided["network"]] if chosen else ModelSpec.of(settings.model, settings.init)
    )


_REPLAYS = {"pretrained": _pretrained, "scratch": _scratch, "dense": _dense, "continual": _continual}
