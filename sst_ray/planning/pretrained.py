"""Plans `auto` from pretrained weights, with capacity growing from a linear head to a whole network.

baseline   a linear head on a frozen backbone, from the labels alone
head       the backbone embeds a slice of each new segment, and the head is fitted again
           where most of them are unrelated, again at a larger input for the candidates alone
finetune   a network on the labels alone, where that may be the better baseline or --model asks for one
student    with the time that is left, a network learns the teacher's soft labels; again if it becomes the teacher
"""

import math

from sst_ray.config.train import TrainSettings
from sst_ray.methods.embeddings.stream_head import block_images
from sst_ray.models.spec import ModelSpec
from sst_ray.planning.job import CLOSING_SECONDS, STEP_COST, Job, Situation, StoredEmbeddings
from sst_ray.planning.plan import HeadPlan, Network, ProbePlan, RoundPlan, Slice, StudentPlan
from sst_ray.planning.students import Schedules, closing_seconds, detector_seconds, scoring_seconds, sized

FINETUNE = "finetune"  # the round's name
FINETUNE_SHARE = 0.2  # of the networks' time
ENOUGH_TO_TUNE_BACKBONE = 50_000  # images

_BASELINE_SHARE = 0.4  # the most of the budget that embedding the labelled sets may take
_CHEAP_SHARE = 0.8  # a larger input is cheap if it embeds all the stream in this share of the budget
_CHEAP_SLACK = 1.15
_USUAL_SIZE, _LARGEST_SIZE = 224, 448
_ENOUGH_FOR_CAPACITY = 1_000_000  # images
_WORTHWHILE_GROWTH = 1.2  # a second input size must be this much larger than the first
_COST_POWER = 2.2  # how a transformer's time grows with the side of its input

MOSTLY_UNRELATED = 0.5  # under this share of related images, the stream is screened at the smallest input size
_CANDIDATES_SHARE = 0.3  # of the time, which screening leaves for a larger input
_SPEED_SLACK, _INT8_SPEEDUP = 1.3, 2.5  # the most that embedding may beat its measured rate by; it stops at a deadline
_INT8_REPAYS_SECONDS = 30
_LABEL_SHARE = 0.45  # of the time left, when a network is to be trained as well
_ENOUGH_IMAGES, _ENOUGH_A_CLASS = 40_000, 400  # related ones, for a head
_LEAST_LABEL_SECONDS = 3

_MANY_LABELS = 50  # a class; with these, fine-tuning may beat a probe
_LEAST_NETWORK_SECONDS, _LEAST_NETWORK_IMAGES = 30, 3000

# Of one core. The first block, which is also cross-validated, has only one worker's. These are upper figures.
_REFIT_START_SECONDS = 10
_FIRST_SECONDS_AN_IMAGE, _FIRST_SECONDS_AN_IMAGE_AND_CLASS = 7e-4, 1.5e-5
_REFIT_SECONDS_AN_IMAGE, _REFIT_SECONDS_AN_IMAGE_AND_CLASS = 1.6e-3, 6e-6


def next_round(now: Situation) -> RoundPlan | None:
    if not now.rounds:
        return _probes(now)
    if now.segments and not any(isinstance(plan, HeadPlan) for plan in now.current):
        return _head(now)
    return _head_on_candidates(now) or _network(now)


def backbone_spec(settings: TrainSettings, default: str = "dinov2-small") -> ModelSpec:
    if settings.init != "pretrained":
        return ModelSpec.of(settings.auto.teacher or settings.model, settings.init)
    named = settings.model if settings.model and "dinov2" in settings.model else None
    return ModelSpec.of(settings.auto.teacher or named, settings.init, default)


def backbone_specs(settings: TrainSettings) -> list[ModelSpec]:
    """The default one, then the one for GPUs if that is another."""
    return list(dict.fromkeys(backbone_spec(settings, name) for name in ("dinov2-small", "dinov2-base")))


def wanted_spec(settings: TrainSettings) -> ModelSpec | None:
    """What --model asks for, unless that is the frozen backbone's own architecture."""
    wanted = ModelSpec.of(settings.model, settings.init) if settings.model else None
    return None if wanted == backbone_spec(settings) and wanted and wanted.patch else wanted


def smallest_backbone(job: Job, spec: ModelSpec) -> Network:
    return job.network(spec, given_size(job.train) or spec.suitable_size(1 if spec.patch else job.side), 0)


def probes_at(job: Job, small: Network, size: int, is_cheap: bool) -> ProbePlan:
    larger = small.but(size=size) if size >= _WORTHWHILE_GROWTH * job.describe(small).size else None
    return ProbePlan(name="baseline", network=small, larger=larger, larger_is_cheap=is_cheap)


def head_round(now: Situation, images: int, seconds: float, int8: bool) -> HeadPlan:
    """Each segment's slice counts as a round."""
    total = sum(now.segments)
    slices = [
        Slice(segment=at, images=max(1, size * images // total)) for at, size in enumerate(now.segments) if images
    ]
    number, backbone = now.next_number + len(slices) - 1, _stream_backbone(now)
    return HeadPlan(
        name=f"round-{number}",
        number=number,
        network=backbone,
        teacher=backbone,
        slices=slices,
        label_reserve=now.seconds - seconds,
        int8=int8,
    )


def refit_seconds(now: Situation, images: int) -> float:
    job, block = now.job, block_images(now.job.classes)
    first = (job.labelled + min(images, block)) * (
        _FIRST_SECONDS_AN_IMAGE + _FIRST_SECONDS_AN_IMAGE_AND_CLASS * job.classes
    )
    each = _REFIT_SECONDS_AN_IMAGE + _REFIT_SECONDS_AN_IMAGE_AND_CLASS * job.classes * now.findings.related_share
    return _REFIT_START_SECONDS + first + max(0, images - block) * each / now.hardware.cpus


def backbone_of(now: Situation) -> Network:
    probes = now.rounds[0]
    assert isinstance(probes, ProbePlan)
    return now.findings.backbone or (probes.larger_is_cheap and probes.larger) or probes.network


def related_images(now: Situation) -> int:
    embedded = sum(plan.images for plan in now.rounds)
    return embedded if now.findings.related is None else now.findings.related


def needs_finetune(now: Situation) -> bool:
    job, is_done = now.job, any(plan.name == FINETUNE for plan in now.rounds)
    has_many = job.labelled >= _MANY_LABELS * job.classes
    return not is_done and bool(wanted_spec(job.train) or has_many or not related_images(now))


def student_spec(now: Situation, can_tune_backbone: bool) -> tuple[ModelSpec, bool] | None:
    """And whether it is the backbone itself, with its head."""
    settings, backbone = now.job.train, backbone_of(now).spec
    if wanted := wanted_spec(settings):
        return wanted, False
    if settings.auto.student not in (None, "teacher"):
        return ModelSpec.of(settings.auto.student, "pretrained"), False
    if not backbone.patch:
        return backbone, False
    is_only_choice = settings.auto.student == "teacher" or settings.model or settings.init != "pretrained"
    if not needs_finetune(now) and (can_tune_backbone or is_only_choice):
        return backbone, True
    return (
        None if is_only_choice else (ModelSpec.of("resnet50" if can_tune_backbone else "resnet18", "pretrained"), False)
    )


def given_size(settings: TrainSettings) -> int | None:
    return settings.auto.teacher_size or (None if wanted_spec(settings) else settings.size)


def _worth_embedding(now: Situation) -> int:
    """The images that a larger backbone or input must be able to embed. Past them, capacity pays better than length."""
    return min(sum(now.segments), _ENOUGH_FOR_CAPACITY)


def _stream_backbone(now: Situation) -> Network:
    """All slices of a run are embedded alike."""
    earlier = (plan.network for plan in now.rounds if isinstance(plan, HeadPlan) and plan.slices)
    if backbone := next(earlier, None):
        return backbone
    if stored := _stored(now):
        return stored.backbone
    probes = now.rounds[0]
    assert isinstance(probes, ProbePlan)
    screens = now.findings.related_share < MOSTLY_UNRELATED and not probes.larger_is_cheap
    return probes.network if screens else backbone_of(now)


def _stored(now: Situation) -> StoredEmbeddings | None:
    """The embeddings that the baseline was planned to fit."""
    alike = (each for each in now.findings.stored if _networks(each.probes) == _networks(now.rounds[0]))
    return max(alike, key=lambda each: each.images, default=None)


def _networks(probes: RoundPlan) -> list[Network]:
    assert isinstance(probes, ProbePlan)
    return [probes.network, *([probes.larger] if probes.larger else [])]


def _probes(now: Situation) -> ProbePlan:
    """As in an earlier run whose embeddings are stored, unless this budget buys a clearly better teacher."""
    plan, specs = _new_probes(now), backbone_specs(now.job.train)
    planned = _networks(plan)[-1]
    assert now.budget and planned.size
    for stored in sorted(now.findings.stored, key=lambda each: -each.images):
        theirs = _networks(stored.probes)[-1]
        # Measured speeds vary, so a like budget on like hardware never changes the teacher.
        is_alike = (
            now.budget < _WORTHWHILE_GROWTH * stored.budget and now.hardware.gpus * now.hardware.workers <= stored.gpus
        )
        is_as_good = is_alike or (
            specs.index(theirs.spec) >= specs.index(planned.spec)
            and _WORTHWHILE_GROWTH * (theirs.size or 0) > planned.size
            and (stored.probes.larger_is_cheap or stored.backbone == theirs or not plan.larger_is_cheap)
        )
        is_allowed = stored.given_size == given_size(now.job.train)
        seconds = stored.missing_labelled / now.rate(theirs) * now.hardware.workers
        if is_as_good and is_allowed and seconds < _BASELINE_SHARE * now.seconds:
            return stored.probes.but(
                least_seconds=min(plan.least_seconds, now.hardware.call_start + seconds + CLOSING_SECONDS)
            )
    return plan


def _new_probes(now: Situation) -> ProbePlan:
    """GPUs get the larger backbone, if that costs no input size and no images."""
    plan = _probes_on(now, backbone_spec(now.job.train))
    if now.hardware.gpus and (base := backbone_specs(now.job.train)[-1]) != plan.network.spec:
        other = _probes_on(now, base)
        sizes = [(each.larger or each.network).size or 0 for each in (other, plan)]
        stream_seconds = _worth_embedding(now) / now.streaming_rate(other.network)
        if (
            sizes[0] >= sizes[1]
            and other.larger_is_cheap
            and other.least_seconds + stream_seconds < _CHEAP_SHARE * now.seconds
        ):
            return other
    return plan


def _probes_on(now: Situation, spec: ModelSpec) -> ProbePlan:
    job, hardware, small = now.job, now.hardware, smallest_backbone(now.job, spec)
    one_worker, size, is_cheap = now.rate(small) / hardware.workers, job.describe(small).size, True
    labelled_seconds = (job.labelled + job.val + job.test) / one_worker
    for_network = _LEAST_NETWORK_SECONDS + hardware.trainer_start_after_pool if wanted_spec(job.train) else 0
    if (patch := spec.patch) and not given_size(job.train):
        left, least = now.seconds - hardware.call_start - for_network, size

        def size_within(seconds: float, cost: float) -> int:
            return patch * math.floor(least * (max(0, seconds) / cost) ** (1 / _COST_POWER) / patch)

        stream_seconds = _worth_embedding(now) / now.rate(small)
        for_labels = size_within(_BASELINE_SHARE * left - job.labelled / one_worker, labelled_seconds)
        for_all = size_within(_CHEAP_SHARE * left / (2 if for_network else 1), labelled_seconds + stream_seconds)
        size = min(for_labels, max(_USUAL_SIZE, min(for_all, job.side // patch * patch, _LARGEST_SIZE)))
        is_cheap = size <= _CHEAP_SLACK * for_all
    least_seconds = hardware.call_start + labelled_seconds + for_network + CLOSING_SECONDS
    return probes_at(job, small, size, is_cheap).but(least_seconds=least_seconds)


def _head(now: Situation) -> HeadPlan:
    """Embedding pays best, so a network gets time only once the head has enough related images."""
    job, hardware, backbone, total = now.job, now.hardware, _stream_backbone(now), sum(now.segments)
    stored, share = None if now.earlier else _stored(now), now.findings.related_share
    known, rate, seconds = (
        min(total, stored.images) if stored else 0,
        now.streaming_rate(backbone),
        now.seconds - CLOSING_SECONDS,
    )
    int8 = stored.int8 if stored else _int8_repays(now, min(seconds, total / rate))
    fastest = now.rate(backbone) * (_INT8_SPEEDUP if int8 else _SPEED_SLACK)
    if share < MOSTLY_UNRELATED and _larger_backbone(now, backbone):
        seconds *= 1 - _CANDIDATES_SHARE
    seconds -= refit_seconds(now, min(total, known + int(max(0, seconds) * (rate + fastest) / 2)))
    beside_network = _LABEL_SHARE * (seconds - hardware.trainer_start_after_pool)
    enough = max(_ENOUGH_IMAGES, _ENOUGH_A_CLASS * job.classes) / max(share, 1 / total)
    for_enough = hardware.pool_start + enough / rate
    seconds = beside_network if wanted_spec(job.train) else min(seconds, max(beside_network, for_enough))
    working = seconds - hardware.pool_start
    new = int(working * fastest) if working > _LEAST_LABEL_SECONDS else 0
    return head_round(now, min(total, known + new), seconds, int8)


def _int8_repays(now: Situation, seconds: float) -> bool:
    return seconds > _INT8_REPAYS_SECONDS and not now.hardware.gpus and now.job.settings.precision == "auto"


def _larger_backbone(now: Situation, screening: Network) -> Network | None:
    best = now.findings.best_backbone
    return best if best and (best.size or 0) > (screening.size or 0) else None


def _head_on_candidates(now: Situation) -> HeadPlan | None:
    """The baseline's larger input, for the images that screening has found."""
    last, images = now.rounds[-1], now.findings.candidates
    if not (now.current and isinstance(last, HeadPlan) and (backbone := _larger_backbone(now, last.network))):
        return None
    reserve, seconds = CLOSING_SECONDS + refit_seconds(now, images), images / now.streaming_rate(backbone)
    int8 = _int8_repays(now, seconds)
    fits = reserve + now.hardware.pool_start + seconds / (_INT8_SPEEDUP if int8 else 1) < now.seconds
    if not (fits and images and related_images(now) < MOSTLY_UNRELATED * sum(plan.images for plan in now.rounds)):
        return None
    number = now.next_number
    return HeadPlan(
        name=f"round-{number}",
        number=number,
        network=backbone,
        teacher=backbone,
        label_reserve=reserve,
        int8=int8,
        on_candidates=True,
    )


def _network(now: Situation) -> RoundPlan | None:
    job, images = now.job, related_images(now)
    left = now.seconds - CLOSING_SECONDS - now.hardware.trainer_start
    last = next((plan for plan in reversed(now.current) if plan.fits), None)
    if last and last.name == FINETUNE:
        return _student(now, last.network, False) if images else None
    if last and now.findings.teaching_round != last.name:
        return None

    wanted, with_finetune = wanted_spec(job.train), needs_finetune(now)
    is_required = bool(wanted) and with_finetune
    is_declined = job.train.auto.student == "none" and not wanted
    if not is_required and (is_declined or left < _LEAST_NETWORK_SECONDS or not (images or with_finetune)):
        return None
    if not (choice := student_spec(now, left * now.rate(backbone_of(now)) / STEP_COST > ENOUGH_TO_TUNE_BACKBONE)):
        return None
    spec, tunes_backbone = choice
    network = backbone_of(now) if tunes_backbone else sized(now, spec, left)
    if with_finetune:
        scoring = scoring_seconds(job, now.rate(network)) + detector_seconds(now, network)
        seconds = left - scoring * (1 + bool(images))
        fits = Schedules.of(now, spec, job.labelled).on_labels(FINETUNE, seconds * (FINETUNE_SHARE if images else 1))
        plan = RoundPlan(name=FINETUNE, network=network, fits=fits, reserve=CLOSING_SECONDS + scoring)
    else:
        plan = _student(now, network, tunes_backbone)
        seconds = sum(fit.seconds for fit in plan.fits)
    return plan if is_required or seconds * now.rate(network) / STEP_COST >= _LEAST_NETWORK_IMAGES else None


def _student(now: Situation, network: Network, tunes_backbone: bool) -> StudentPlan:
    hardware, number, images = now.hardware, now.next_number, related_images(now)
    reserve = closing_seconds(now, network)
    teacher = next((plan.network for plan in now.rounds if plan.name == now.findings.teaching_round), None)
    seconds = now.seconds - reserve - hardware.trainer_start
    if teacher:
        starts = hardware.pool_start + hardware.trainer_start_after_pool
        seconds = now.seconds - reserve - starts - images / now.streaming_rate(teacher)
    return StudentPlan(
        name=f"round-{number}",
        number=number,
        network=network,
        teacher=teacher,
        tunes_backbone=tunes_backbone,
        fits=Schedules.of(now, network.spec, images).on_stream(f"round-{number}", images, seconds),
        reserve=reserve,
    )
