"""The decisions of budgeted format-1 runs become the fits that those runs made, which format-1-plans.json lists."""

import json
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import pytest

from sst_ray.config.resolve import continual_settings, train_settings
from sst_ray.planning.continual import schedule_for
from sst_ray.planning.job import Hardware, Job, Situation
from sst_ray.planning.plan import TaskPlan
from sst_ray.run.format_1_plans import Undecided, replay

STORED = json.loads((Path(__file__).parents[1] / "stored/format-1-plans.json").read_text())
TRAIN, SCRATCH = {"labeled": "/a", "unlabeled": "/b", "out": "/run"}, {"init": "scratch", "model": "test_resnet"}
# The settings; the side, labelled, held-out and test images; and each phase's segments.
JOBS = {
    "scratch": (train_settings(TRAIN | SCRATCH), (16, 12, 2, 11), [[63], [30]]),
    "dense": (train_settings(TRAIN | SCRATCH | {"task": "segment"}), (32, 8, 2, 8), [[8]]),
    "named": (
        train_settings(TRAIN | {"model": "resnet18", "size": 32, "auto": {"teacher_size": 28}}),
        (16, 12, 2, 11),
        [[63]],
    ),
    "budgeted": (continual_settings({"task": ["/a", "/b"], "out": "/run", **SCRATCH}), (16, 30, 0, 12), [[20, 10]]),
}


def replayed(name, phases):
    settings, (side, labelled, held_out, test), segments = JOBS[name]
    job = Job(
        settings,
        lambda network: network.spec.describe(list("abc"), side, network.size),
        side,
        3,
        labelled,
        held_out,
        test=test,
    )
    models = SimpleNamespace(description=lambda key: SimpleNamespace(**STORED[name]["networks"][key]))
    phases, rounds = [SimpleNamespace(**phase) for phase in phases], []
    for at, phase in enumerate(phases):
        run = SimpleNamespace(settings=settings, models=models, plan=SimpleNamespace(current=phase, phases=phases))
        now = Situation(job, Hardware(), None, segments[: at + 1], phase.budget, phase.budget, rounds)
        while plan := replay(run, now):
            now = replace(now, current=[*now.current, plan])
        rounds = now.rounds
    return rounds


@pytest.mark.parametrize("name", JOBS)
def test_the_fits_are_exactly_those_that_were_run(name):
    found = []
    for plan in replayed(name, STORED[name]["phases"]):
        for fit in plan.fits:
            schedule = schedule_for(fit, plan.images) if isinstance(plan, TaskPlan) else fit.schedule
            numbers = schedule.model_dump(include={"epochs", "seconds", "batch", "lr", "smoothing"})
            found.append(
                fit.model_dump(include={"name", "objective", "shares"}) | numbers | {"turn": schedule.augment.turn}
            )
    assert found == STORED[name]["fits"]


def test_a_round_that_was_not_yet_decided_is_left_to_the_planner():
    first = STORED["scratch"]["phases"][0]
    decisions = {name: value for name, value in first["decisions"].items() if name != "images"}
    with pytest.raises(Undecided):
        replayed("scratch", [first | {"decisions": decisions}])
