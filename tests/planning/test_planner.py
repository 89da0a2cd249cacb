"""The planner as a table, from a slow laptop to 64 GPUs. Speeds follow from a network's arithmetic."""

import functools
import itertools
from dataclasses import dataclass, replace

import pytest

from sst_ray.config.resolve import continual_settings, train_settings
from sst_ray.data.images.encoding import Encoding
from sst_ray.planning.estimates import Footprint, estimate
from sst_ray.planning.job import STEP_COST, Findings, Hardware, Job, Situation, StoredEmbeddings
from sst_ray.planning.plan import PLAN_KINDS, HeadPlan, StudentPlan
from sst_ray.planning.planner import next_round
from sst_ray.planning.pretrained import backbone_of, refit_seconds

GIGAFLOPS_AT_224 = {
    "vit_small_patch14_dinov2": 12,
    "vit_base_patch14_dinov2": 46,
    "resnet50": 8,
    "resnet18": 3.6,
    "resnet10t": 2,
}


@dataclass(frozen=True)
class Machine:
    hardware: Hardware
    gigaflops: float  # a second, on each worker
    decoding_seconds: float = 1e-3

    def inference(self, network):
        stem = {None: 1, 2: 4, 1: 16}[network.stem_stride]
        return self.gigaflops / (GIGAFLOPS_AT_224[network.architecture] * (network.size / 224) ** 2 * stem)

    def decoding(self, network):
        return self.decoding_seconds

    def step_seconds(self, network, fit):
        return STEP_COST * fit.schedule.batch / self.inference(network) / self.hardware.workers

    def footprint(self, network):
        return Footprint(1, 1, 1)


def cpus(cores, gigaflops):
    return Machine(Hardware(1, False, cores, 15, 15, 10), gigaflops)


def gpus(count):
    return Machine(Hardware(count, True, 12 * count, 15, 15, 10, 10), 30_000)


MACHINES = [cpus(2, 60), cpus(2, 200), cpus(32, 2000), gpus(1), gpus(4), gpus(8), gpus(64)]
RECIPES = {
    "pretrained": {},
    "resnet": {"model": "resnet18"},
    "scratch": {"init": "scratch"},
    "masks": {"task": "segment"},
}


def job_of(recipe, labelled=200, classes=10, side=256):
    names = list(map(str, range(classes)))
    dense = (
        {"task": "segment", "encoding": Encoding(kind="grey"), "label_shape": (side, side)} if recipe == "masks" else {}
    )

    @functools.cache
    def described(spec, size):
        return spec.describe(names, side, size).model_copy(update=dense)

    if recipe == "continual":
        settings = continual_settings({"task": ["/a", "/b"], "out": "/run"})
    else:
        settings = train_settings({"labeled": "/a", "unlabeled": "/b", "out": "/run", **RECIPES[recipe]})
    return Job(
        settings,
        lambda network: described(network.spec, network.size),
        side,
        classes,
        labelled,
        labelled // 5,
        test=500,
    )


def planned(job, machine, stream, budget):
    return estimate(job, machine.hardware, machine, stream, budget)


def steps_of(found, name):
    fit = next(fit for plan in found.rounds for fit in plan.fits if fit.name == name)
    return next(stage.images for stage in found.stages if stage.name == name) / fit.schedule.batch


@pytest.mark.parametrize("recipe", [*RECIPES, "continual"])
@pytest.mark.parametrize(("stream", "budget"), [([2000, 500], 600), ([100_000], 3600), ([14_000_000], 12 * 3600)])
def test_a_plan_keeps_its_budget_and_more_hardware_never_gives_a_worse_one(recipe, stream, budget):
    job, rows = job_of(recipe), []
    for machine in MACHINES:
        found = planned(job, machine, stream, budget)
        assert found.missing_seconds <= 0
        assert found.start_seconds + sum(stage.seconds for stage in found.stages) <= budget
        for fit in (fit for plan in found.rounds for fit in plan.fits):
            assert round(min(fit.shares) * fit.schedule.batch) >= machine.hardware.workers
        first = found.rounds[0].network
        if recipe in ("pretrained", "resnet"):
            first = backbone_of(Situation(job, machine.hardware, machine, [stream], current=found.rounds))
        labelled = sum(stage.images for stage in found.stages if stage.name.endswith(("/label", "/screen")))
        rows.append((1 / machine.inference(job.describe(first)) * machine.gigaflops, labelled))
    for (capacity, images), (more_capacity, more_images) in itertools.pairwise(rows):
        assert more_capacity >= 0.999 * capacity
        assert more_images >= 0.95 * images or more_capacity > capacity, rows


@pytest.mark.parametrize(
    ("recipe", "fit"), [("resnet", "finetune/fit"), ("scratch", "baseline/fit"), ("masks", "baseline/fit")]
)
def test_a_fit_on_200_labels_takes_as_many_steps_on_many_gpus_as_on_one(recipe, fit):
    steps = [steps_of(planned(job_of(recipe, side=64), gpus(count), [8000], 3600), fit) for count in (1, 8, 64)]
    assert min(steps) >= 0.99 * steps[0] > 150


def test_gpus_get_the_larger_backbone_unless_the_stream_would_suffer():
    def backbone(machine, stream):
        return planned(job_of("pretrained"), machine, [stream], 600).rounds[0].network.spec.architecture

    assert [backbone(gpus(4), 8000), backbone(gpus(1), 10**6), backbone(cpus(32, 2000), 8000)] == [
        f"vit_{size}_patch14_dinov2" for size in ("base", "small", "small")
    ]


@pytest.mark.parametrize("recipe", ["scratch", "masks"])
def test_slow_decoding_shortens_a_slice(recipe):
    quick, slow = (replace(gpus(4), decoding_seconds=seconds) for seconds in (1e-4, 1.0))
    images = [planned(job_of(recipe), machine, [10**7], 600).rounds[1].images for machine in (quick, slow)]
    assert images[1] <= 600 * slow.hardware.cpus < images[0]


def test_labels_count_in_the_time_of_the_refit():
    few, many = (
        refit_seconds(after_the_head(gpus(1), 600, labelled=labelled, classes=1000), 40_000)
        for labelled in (2000, 20_000)
    )
    assert many > 1.3 * few


@pytest.mark.parametrize("recipe", [*RECIPES, "continual"])
@pytest.mark.parametrize("spent", [0, 100])
def test_a_budget_that_cannot_hold_the_starts_is_too_small(recipe, spent):
    assert estimate(job_of(recipe), gpus(1).hardware, gpus(1), [8000], 15, spent).missing_seconds > spent


def test_all_of_a_long_stream_is_embedded_if_there_is_time():
    assert planned(job_of("pretrained"), gpus(64), [14_000_000], 12 * 3600).rounds[1].images == 14_000_000


def test_a_mostly_unrelated_stream_is_screened_and_its_candidates_get_the_larger_input():
    job, machine = job_of("pretrained"), cpus(2, 600)
    probes = planned(job, machine, [100_000], 1200).rounds[0]
    findings = Findings(backbone=probes.larger, best_backbone=probes.larger, related_share=0.02)
    now = Situation(job, machine.hardware, machine, [[100_000]], 1200, 1100, current=[probes], findings=findings)
    screening = next_round(now)
    assert (screening.network, screening.images) == (probes.network, 100_000)
    now = replace(now, current=[probes, screening], seconds=400)
    found = [
        next_round(replace(now, findings=replace(findings, related=count, candidates=count)))
        for count in (2500, 60_000)
    ]
    assert found[0].on_candidates and found[0].network == probes.larger
    assert not isinstance(found[1], HeadPlan)


@pytest.mark.parametrize(
    ("first", "second", "is_reused"), [(600, 60, True), (600, 620, True), (3600, 36_000, True), (60, 3600, False)]
)
def test_stored_embeddings_are_used_unless_the_budget_buys_a_better_teacher(first, second, is_reused):
    job, machine = job_of("pretrained"), cpus(2, 600)
    probes, head = planned(job, machine, [8000], first).rounds[:2]
    findings = Findings(stored=[StoredEmbeddings(probes, head.network, head.int8, None, first, 0, 8000, 100)])
    now = Situation(job, machine.hardware, machine, [[8000]], second, second, findings=findings)
    plan = next_round(replace(now, current=[next_round(now)]))
    assert ((plan.network, plan.int8, plan.images) == (head.network, head.int8, 8000)) == is_reused


def after_the_head(machine, seconds, findings=None, recipe="pretrained", **sizes):
    job = job_of(recipe, **sizes)
    rounds = planned(job, machine, [8000], 3600).rounds[:2]
    assert isinstance(rounds[1], HeadPlan)
    return Situation(
        job, machine.hardware, machine, [[8000]], 3600, seconds, current=rounds, findings=findings or Findings()
    )


@pytest.mark.parametrize(
    ("now", "expected"),
    [
        (lambda: after_the_head(cpus(2, 200), 40), None),
        (lambda: after_the_head(cpus(2, 200), 600), ("round-2", "resnet18")),
        (lambda: after_the_head(gpus(4), 600), ("round-2", "vit_base_patch14_dinov2")),
        (lambda: after_the_head(gpus(4), 600, labelled=1000), ("finetune", "resnet50")),
        (lambda: after_the_head(cpus(2, 200), 600, Findings(related=0)), ("finetune", "resnet18")),
        (lambda: after_the_head(cpus(2, 200), 10, recipe="resnet"), ("finetune", "resnet18")),
    ],
    ids=["no time", "a CPU", "GPUs", "many labels", "an unrelated stream", "--model"],
)
def test_the_choice_of_a_student(now, expected):
    plan = next_round(now())
    assert (plan and (plan.name, plan.network.spec.architecture)) == expected


def test_a_student_is_followed_by_another_only_if_it_has_become_the_teacher():
    now = after_the_head(gpus(4), 3000)
    first = next_round(now)
    now = replace(now, current=[*now.current, first], seconds=2000)
    assert first.teacher is None and next_round(now) is None
    second = next_round(replace(now, findings=Findings(teaching_round=first.name)))
    assert isinstance(second, StudentPlan) and (second.name, second.teacher) == ("round-3", first.network)


@pytest.mark.parametrize("recipe", [*RECIPES, "continual"])
def test_a_plan_is_the_same_after_it_was_stored(recipe):
    for plan in planned(job_of(recipe), gpus(4), [2000, 500], 600).rounds:
        assert PLAN_KINDS[plan.kind].model_validate_json(plan.model_dump_json()).model_dump() == plan.model_dump()
