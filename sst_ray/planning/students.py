"""The classification networks that `auto` trains: their input size, and their schedules."""

from dataclasses import dataclass, replace
from typing import NamedTuple

from sst_ray.config.schedule import Augment, Schedule
from sst_ray.models.spec import ModelSpec
from sst_ray.planning.batch import BatchSize
from sst_ray.planning.job import CLOSING_SECONDS, STEP_COST, Job, Situation
from sst_ray.planning.plan import FitPlan, ImageSet, Network


class _Defaults(NamedTuple):
    cpu_batch: int
    lr: float  # at a batch of `_RATED_BATCH`
    colour: float
    label_epochs: float
    label_rate: float  # the share of `lr` for a fit on the labels alone
    enough_images: int  # the input shrinks until the network can see this many
    least_side: int


_PRETRAINED = _Defaults(128, 1.5e-3, 0.1, 100, 0.6, 30_000, 96)
_SCRATCH = _Defaults(64, 2e-3, 0.2, 1000, 1, 300_000, 64)
_TRANSFORMER_CPU_BATCH, _PRETRAINED_TRANSFORMER_LR = 32, 4e-5
_GPU_BATCH, _RATED_BATCH = 128, 64
_LEAST_SHARE_OF_BATCH = 0.125
_LEAST_AREA, _SMOOTHING = 0.5, 0.1
_LEAST_LABEL_IMAGES = 20_000  # that a fit on few labels may see
_STREAM_EPOCHS = 200
_TRUE_SHARE_RANGE = 0.1, 0.6  # of a student's time, for fine-tuning with the true labels
_CONSISTENCY_EPOCHS, _CONSISTENCY_SHARES = 1000, [0.75, 0.25]
_CONSISTENCY_FIRST_SHARE = 0.85  # of its time, before the held-out labels join in
_CONSISTENCY_LAST_EPOCHS, _CONSISTENCY_LAST_RATE = 150, 0.25
_ENOUGH_TO_DISTILL = 100_000  # images
_ENOUGH_FROM_SCRATCH = 1_000_000  # images
_SCORING_START_SECONDS, _SCORING_SLACK = 3, 1.2
SIZE_STEP = 16
DETECTOR_IMAGES = 600  # that the delivered network embeds, to learn which images have no class


def scratch_specs(job: Job) -> list[ModelSpec]:
    """From the largest to the smallest."""
    fine, small = (ModelSpec.of(job.settings.model, "scratch", default) for default in ("resnet18", "resnet10t"))
    return [fine, replace(fine, coarse=True), replace(small, coarse=True)]


def affordable_from_scratch(now: Situation) -> ModelSpec:
    """A network that cannot see enough images learns less than a smaller one that can."""
    assert now.budget
    *larger, smallest = scratch_specs(now.job)
    rates = ((spec, now.rate(now.job.network(spec, now.job.settings.size))) for spec in larger)
    return next((spec for spec, rate in rates if now.budget * rate / STEP_COST > _ENOUGH_FROM_SCRATCH), smallest)


def sized(now: Situation, spec: ModelSpec, seconds: float) -> Network:
    """At the size that the user gave, or else the largest that the time allows."""
    job, defaults = now.job, _defaults(spec)
    if job.settings.size:
        return job.network(spec, job.settings.size)
    full = spec.suitable_size(job.side)
    images = max(0, seconds) * now.rate(job.network(spec, full)) / STEP_COST
    size = spec.suitable_size(SIZE_STEP * round(full * min(1, images / defaults.enough_images) ** 0.5 / SIZE_STEP))
    return job.network(spec, min(full, max(spec.suitable_size(defaults.least_side), size)))


def scoring_seconds(job: Job, rate: float) -> float:
    return _SCORING_START_SECONDS + _SCORING_SLACK * ((job.val or job.labelled) + job.test) / rate


def enough_to_distill(stream_images: int) -> int:
    """The images that a student must see to come near its teacher."""
    return min(_STREAM_EPOCHS // 2 * stream_images, _ENOUGH_TO_DISTILL)


def detector_seconds(now: Situation, network: Network) -> float:
    return 1 + DETECTOR_IMAGES * now.hardware.workers / now.rate(network)


def closing_seconds(now: Situation, network: Network) -> float:
    """What a network's fits must leave of the budget: to score it, give it its detector and end the run."""
    return CLOSING_SECONDS + scoring_seconds(now.job, now.rate(network)) + detector_seconds(now, network)


@dataclass(frozen=True)
class Schedules:
    """The fits of one network. Each method divides `seconds` among them."""

    job: Job
    spec: ModelSpec
    batch: BatchSize
    symmetry: Augment

    @classmethod
    def of(cls, now: Situation, spec: ModelSpec, images: int) -> "Schedules":
        least_each = round(1 / _LEAST_SHARE_OF_BATCH)
        batch = BatchSize.of(now.hardware, _defaults(spec).cpu_batch, _GPU_BATCH, images, least_each)
        return cls(now.job, spec, batch, now.findings.symmetry)

    def on_labels(self, name: str, seconds: float) -> list[FitPlan]:
        """The labels that are held out to check it join in for the last quarter."""
        job, defaults = self.job, _defaults(self.spec)
        epochs, rate = (
            max(defaults.label_epochs, _LEAST_LABEL_IMAGES / (job.labelled - job.held_out)),
            defaults.label_rate,
        )
        fits = [self._fit(f"{name}/fit", ["not held out"], seconds * (3 / 4 if job.held_out else 1), epochs, rate)]
        if job.held_out:
            fits.append(self._fit(f"{name}/fit-all", ["labeled"], seconds / 4, epochs / 3, rate / 2))
        return [fit.but(schedule=fit.schedule.but(smoothing=_SMOOTHING)) for fit in fits]

    def on_stream(self, name: str, images: int, seconds: float) -> list[FitPlan]:
        """On the teacher's soft labels, then on those and the true ones. The true ones alone would undo the first."""
        least, most = _TRUE_SHARE_RANGE
        true = min(most, max(least, self.job.labelled / (self.job.labelled + images)))
        of_batch = max(_LEAST_SHARE_OF_BATCH, true)
        finetune = self._fit(f"{name}/finetune", ["stream", "labeled"], true * seconds, _STREAM_EPOCHS * true, true)
        return [
            self._fit(f"{name}/pretrain", ["stream"], (1 - true) * seconds, _STREAM_EPOCHS),
            finetune.but(shares=[1 - of_batch, of_batch]),
        ]

    def with_consistency(self, name: str, seconds: float) -> list[FitPlan]:
        """AdaptiveMatch, for when there is no better teacher than the student."""
        share = _CONSISTENCY_FIRST_SHARE if self.job.held_out else 1
        fits = [self._fit(f"{name}/self-train", ["stream", "not held out"], share * seconds, _CONSISTENCY_EPOCHS)]
        if self.job.held_out:
            last = (1 - share) * seconds, _CONSISTENCY_LAST_EPOCHS, _CONSISTENCY_LAST_RATE
            fits.append(self._fit(f"{name}/finetune", ["stream", "labeled"], *last))
        return [fit.but(objective="adaptive_match", shares=_CONSISTENCY_SHARES) for fit in fits]

    def _fit(self, name: str, sets: list[ImageSet], seconds: float, epochs: float, rate_share: float = 1) -> FitPlan:
        defaults, batch = _defaults(self.spec), self.batch
        schedule = Schedule(
            epochs=epochs * batch.epoch_factor,
            seconds=max(1, seconds),
            batch=batch.images,
            lr=rate_share * defaults.lr * (batch.images / _RATED_BATCH) ** 0.5,
            augment=self.symmetry.but(least_area=_LEAST_AREA, colour=defaults.colour),
        )
        return FitPlan(name=name, sets=sets, schedule=schedule, seconds=max(1, seconds))


def _defaults(spec: ModelSpec) -> _Defaults:
    defaults = _SCRATCH if spec.init == "scratch" else _PRETRAINED._replace(lr=_pretrained_lr(spec))
    return defaults._replace(cpu_batch=_TRANSFORMER_CPU_BATCH) if spec.patch else defaults


def _pretrained_lr(spec: ModelSpec) -> float:
    return _PRETRAINED_TRANSFORMER_LR if spec.patch else _PRETRAINED.lr
