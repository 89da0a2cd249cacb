"""Plans `auto` for pixel tasks: a baseline, then one round for each command that brings new images."""

from typing import Any

from sst_ray.config.schedule import Augment, Schedule
from sst_ray.config.train import TrainSettings
from sst_ray.models.spec import ModelSpec
from sst_ray.planning.batch import BatchSize
from sst_ray.planning.job import CLOSING_SECONDS, STEP_COST, Job, Situation
from sst_ray.planning.plan import FitPlan, ImageSet, Network, RoundPlan
from sst_ray.planning.students import SIZE_STEP

FROZEN_OBJECTIVE = "frozen_pixelwise"
_BASELINE_SHARE = 0.25
_LAST_SHARE, _LAST_RATE = 0.2, 0.3  # of each model's training, in which the labels that checked it join in
_MOST_EPOCHS = 400
_FROZEN_STEP_COST = 1.6  # in forward passes over a whole image
_ENOUGH_IMAGES = 4_000  # the input shrinks until the budget shows this many
_LEAST_SIZE, _LEAST_SLICE, _LEAST_TRAINING_SECONDS = 128, 64, 10
_FROZEN_BATCH, _CPU_BATCH, _GPU_BATCH = 2, 4, 16  # from each set
_FROZEN_LR, _LR = 3e-3, 2e-3
_TRANSFORMER_RATE, _CONVOLUTIONAL_RATE = 0.01, 0.5  # a pretrained backbone's share of the learning rate
_TEACHER_UPDATE = 0.02  # the share by which the running average moves at each step
_AUGMENT = Augment(least_area=0.3, colour=0.4, hue=0.05, colour_chance=0.8)
_STUDENT_GREY = 0.1
_SCORING_START_SECONDS, _SCORING_SLACK = 4, 1.5


def next_round(now: Situation) -> RoundPlan | None:
    if not now.rounds:
        return _baseline(now)
    if not now.has_unsliced_segments:
        return None
    hardware, network = now.hardware, now.rounds[0].network
    images = now.seconds * now.streaming_rate(network, _step_cost(now, network.spec))
    plan = now.round_on_new_segments(max(_LEAST_SLICE, int(images)))
    screening = plan.images * now.throughput.decoding(now.job.describe(network)) / hardware.cpus
    reserve = CLOSING_SECONDS + _scoring_seconds(now, network)
    seconds = now.seconds - hardware.trainer_start - screening - reserve
    return plan.but(fits=_fits(now, plan, seconds), reserve=reserve)


def origin_of(settings: TrainSettings) -> ModelSpec:
    return ModelSpec.of(settings.model, settings.init, "dinov2-small" if settings.init == "pretrained" else "resnet18")


def is_frozen(spec: ModelSpec, gpus: bool) -> bool:
    """On a CPU, training a pretrained transformer gains less than the steps that it costs."""
    return bool(spec.patch) and spec.init != "scratch" and not gpus


def fits_of(job: Job, plan: RoundPlan, seconds: float, batch: BatchSize, frozen: bool) -> list[FitPlan]:
    """`batch` is what each set gives."""
    stream: list[ImageSet] = ["stream"] if plan.slices else []
    count, spec = 1 + len(stream), plan.network.spec
    augment = _AUGMENT.but(grey=_STUDENT_GREY * bool(stream and not frozen))
    lr = _FROZEN_LR if frozen else _LR * (count * batch.images / count**2 / _CPU_BATCH) ** 0.5
    options: dict[str, Any] = {"teacher": None}
    if not frozen:
        pretrained_rate = _TRANSFORMER_RATE if spec.patch else _CONVOLUTIONAL_RATE
        options = {"backbone_rate": 1 if spec.init == "scratch" else pretrained_rate}
        options |= {"follow": _TEACHER_UPDATE, "mix": True} if stream else {}

    def fit(name: str, labels: ImageSet, share: float, rate_share: float) -> FitPlan:
        epochs, allowed = _MOST_EPOCHS * share * batch.epoch_factor, max(1, seconds * share)
        return FitPlan(
            name=f"{plan.name}/{name}",
            sets=[*stream, labels],
            shares=[1 / count] * count,
            schedule=Schedule(
                epochs=epochs, seconds=allowed, batch=count * batch.images, lr=rate_share * lr, augment=augment
            ),
            objective=FROZEN_OBJECTIVE if frozen else "pixelwise",
            options=options,
            seconds=allowed,
        )

    if not job.held_out:
        return [fit("fit", "not held out", 1, 1)]
    return [fit("fit", "not held out", 1 - _LAST_SHARE, 1), fit("fit-all", "labeled", _LAST_SHARE, _LAST_RATE)]


def _baseline(now: Situation) -> RoundPlan:
    plan = RoundPlan(name="baseline", network=_sized(now, origin_of(now.job.train)))
    scoring = _scoring_seconds(now, plan.network)
    fixed = now.hardware.trainer_start + (1 + bool(now.segments)) * scoring + CLOSING_SECONDS
    return plan.but(
        fits=_fits(now, plan, (_BASELINE_SHARE if now.segments else 1) * (now.seconds - fixed)),
        reserve=CLOSING_SECONDS + scoring,
        least_seconds=fixed + _LEAST_TRAINING_SECONDS,
    )


def _fits(now: Situation, plan: RoundPlan, seconds: float) -> list[FitPlan]:
    frozen = is_frozen(plan.network.spec, now.hardware.gpus)
    batch = BatchSize.of(now.hardware, _FROZEN_BATCH if frozen else _CPU_BATCH, _GPU_BATCH, now.job.labelled)
    return fits_of(now.job, plan, seconds, batch, frozen)


def _sized(now: Situation, spec: ModelSpec) -> Network:
    full = now.job.network(spec, now.job.settings.size)
    if full.size:
        return full
    size, images = now.job.describe(full).size, max(0, now.seconds) * now.rate(full) / _step_cost(now, spec)
    affordable = SIZE_STEP * round(size * (images / _ENOUGH_IMAGES) ** 0.5 / SIZE_STEP)
    return full.but(size=min(size, max(_LEAST_SIZE, affordable)))


def _step_cost(now: Situation, spec: ModelSpec) -> float:
    return _FROZEN_STEP_COST if is_frozen(spec, now.hardware.gpus) else STEP_COST


def _scoring_seconds(now: Situation, network: Network) -> float:
    job = now.job
    return _SCORING_START_SECONDS + _SCORING_SLACK * (job.val + job.held_out + job.test) / now.rate(network)
