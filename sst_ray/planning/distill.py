"""Plans `distill`: a small network on the labels alone, and then on its teacher's labels for the stream."""

from sst_ray.config.distill import DistillSettings
from sst_ray.models.spec import ModelSpec
from sst_ray.models.store import load_description
from sst_ray.planning.job import Job, Situation
from sst_ray.planning.plan import Network, RoundPlan
from sst_ray.planning.students import Schedules, closing_seconds, sized

COMPARED_IMAGES = 500  # of the stream, on which the student is compared with its teacher and not trained
_LARGEST_SIZE = 128  # at which ResNet-18 has a tenth of the arithmetic of DINOv2-small at 224 px
_BASELINE_SHARE, _LABEL_SHARE = 0.06, 0.4
_LEAST_TRAINING_SECONDS = 10


def next_round(now: Situation) -> RoundPlan | None:
    if not now.rounds:
        return _baseline(now)
    if not now.has_unsliced_segments:
        return None
    hardware, network, settings = now.hardware, now.rounds[0].network, now.job.settings
    assert isinstance(settings, DistillSettings)
    reserve = closing_seconds(now, network) + COMPARED_IMAGES / now.rate(network)
    seconds = now.seconds - reserve - hardware.pool_start - hardware.trainer_start_after_pool
    if settings.teacher_labels and not now.earlier[1:]:
        plan = now.round_on_new_segments(sum(now.segments))
        seconds -= plan.images * now.throughput.decoding(now.job.describe(network)) / hardware.cpus
    else:
        rate = now.streaming_rate(teacher := _teacher(now.job))
        plan = now.round_on_new_segments(max(1, int(_LABEL_SHARE * seconds * rate))).but(teacher=teacher)
        seconds -= plan.images / rate
    images = plan.images + sum(earlier.images for earlier in now.rounds)
    return plan.but(fits=Schedules.of(now, network.spec, images).on_stream(plan.name, images, seconds), reserve=reserve)


def _teacher(job: Job) -> Network:
    assert isinstance(job.settings, DistillSettings)
    spec = ModelSpec.of(None, job.settings.teacher)
    return job.network(spec, load_description(spec.init).size)


def _baseline(now: Situation) -> RoundPlan:
    job, hardware = now.job, now.hardware
    network = sized(now, ModelSpec.of(job.settings.model, job.settings.init), now.seconds)
    if not (job.settings.size or job.settings.model):
        network = network.but(size=min(_LARGEST_SIZE, job.describe(network).size))
    reserve = closing_seconds(now, network) + (job.val + job.test) / now.rate(_teacher(job))
    fixed = hardware.trainer_start + reserve
    if now.segments:
        fixed += hardware.pool_start + hardware.trainer_start_after_pool
    seconds = (_BASELINE_SHARE if now.segments else 1) * (now.seconds - fixed)
    return RoundPlan(
        name="baseline",
        network=network,
        fits=Schedules.of(now, network.spec, job.labelled).on_labels("baseline", seconds),
        reserve=reserve,
        least_seconds=fixed + _LEAST_TRAINING_SECONDS,
    )
