"""Whole continual runs, in this process."""

import itertools
import json
import shutil
import signal
from unittest import mock

import numpy as np
import pytest
import torch
from PIL import Image
from safetensors.torch import load_file
from toys import class_folders, continual_job, stages, toy_job, weights

import sst_ray
from sst_ray.cli import main
from sst_ray.config.resolve import continual_settings
from sst_ray.methods.self_supervised.objective import SelfSupervised
from sst_ray.recipes.continual.history import History
from sst_ray.recipes.continual.inputs import read_inputs
from sst_ray.run.inputs import Sources


@pytest.fixture(scope="module")
def learned(tmp_path_factory):
    root = tmp_path_factory.mktemp("learned")
    transfer = {
        "<b>other": {"train": class_folders(root / "a", (6, 6, 6), 7), "test": class_folders(root / "b", (3, 3, 3), 8)}
    }
    job = continual_job(root, intransigence=True, transfer=transfer, price=36)
    return job, sst_ray.continual(**job)


def test_forgetting_and_intransigence_follow_from_each_tasks_accuracy():
    history = History(mock.MagicMock(summary=mock.Mock(worked=0)), references=[0.95, 0.9, 0.85])
    rows = [[0.3, 0.3, 0.3], [0.9, 0.4, 0.4], [0.7, 0.8, 0.5], [0.6, 0.7, 0.85]]  # at the start, and after each task
    for number, row in enumerate(rows):
        history.add(f"task-{number}", "model", {"probe": {"tasks": row, "metrics": {}}})
    found = history.models[-1]["metrics"]
    assert (found["forgetting"], found["intransigence"]) == pytest.approx(((0.3 + 0.1) / 2, (0.05 + 0.1 + 0) / 3))


def test_a_run_scores_every_task_and_delivers_a_model_that_predicts(learned):
    job, summary = learned
    final = summary["final"]["metrics"]
    assert [model["name"] for model in summary["models"]] == ["start", "task-1", "task-2"]
    assert len({stage["key"] for stage in summary["stages"]}) == len(summary["stages"])
    assert "baseline" not in summary and summary["status"] == "done"
    assert min(final["accuracy"], final["knn_accuracy"], final["transfer"]["<b>other"]) > 0.6
    assert None not in (final["forgetting"], final["intransigence"])
    assert summary["cost_usd"] == pytest.approx(summary["seconds"] / 100, abs=1e-3)
    assert sst_ray.evaluate(job["out"], job["probe_test"])["accuracy"] == pytest.approx(final["accuracy"])
    page = (job["out"] / "report.html").read_text()
    assert 'id="tasks"' in page and 'id="trade-off"' in page and "<b>other" not in page
    assert stages(sst_ray.continual(**job), reused=False) == []


def test_tensorboard_reads_the_curves(learned):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    events = EventAccumulator(str(learned[0]["out"] / "tensorboard/task-2/fit")).Reload()
    assert events.Scalars("loss")[-1].step == events.Scalars("learning_rate")[-1].step == 4


@pytest.mark.parametrize("objective", ["barlow", "simclr", "simsiam"])
def test_every_method_works_with_every_objective_and_shares_the_first_task(tmp_path, objective):
    job, found = continual_job(tmp_path, objective=objective, probe_shots=4), []
    for method in ("ft", "fd", "ewc", "pfr", "cassle", "cj", "joint"):
        summary = sst_ray.continual(**job, method=method)
        assert ("task-1/fit" in stages(summary, reused=True)) == (method != "ft")
        found.append(weights(job["out"])["backbone.conv1.weight"].numpy().tobytes())
    assert len(set(found)) == 7


def by_months(tmp_path, **changes):
    months = [class_folders(tmp_path / f"month-{number}", (5, 5, 5), 10 + number) for number in range(3)]
    return months, continual_job(tmp_path, data=None, split_classes=None, probe_test=None, **changes)


@pytest.mark.parametrize("method", ["pfr", "ewc"])
def test_next_months_task_needs_none_of_the_old_images(tmp_path, method):
    months, job = by_months(tmp_path, method=method)
    sst_ray.continual(**{**job, "out": tmp_path / "whole"}, task=months)
    sst_ray.continual(**job, task=months[:2])
    for month in months[:2]:
        shutil.rmtree(month)
    with pytest.raises(sst_ray.InputError, match="does not exist"):
        sst_ray.continual(**job, task=[*months[:2], tmp_path / "absent"])
    summary = sst_ray.continual(**job, task=months)
    assert {name.partition("/")[0] for name in stages(summary, reused=False)} == {"task-3"}
    assert summary["final"]["metrics"]["accuracy"] is summary["final"]["metrics"]["forgetting"] is None
    torch.testing.assert_close(weights(job["out"]), weights(tmp_path / "whole"), rtol=0, atol=0)
    assert sst_ray.load(job["out"]).predict(next(months[2].rglob("*.png")))["embedding"].ndim == 1
    assert "conv1.weight" in load_file(sst_ray.export(job["out"], "timm", tmp_path / "backbone.safetensors"))
    with pytest.raises(sst_ray.InputError, match="backbone with no classes"):
        sst_ray.predict(job["out"], months[2], tmp_path / "labels.csv")


def test_a_task_that_was_learned_cannot_be_left_out(tmp_path):
    (january, february, march), job = by_months(tmp_path)
    sst_ray.continual(**job, task=[january, february])
    for tasks in ([february, march], [march], [january], [january, march], [february, january, march]):
        with pytest.raises(sst_ray.InputError, match=r"has learned .*month-0, .*month-1\. .*repeat each as a --task"):
            sst_ray.continual(**job, task=tasks)
    with pytest.raises(sst_ray.InputError, match="repeat each as a --task"):
        sst_ray.continual(**job | {"data": march, "split_classes": 2})

    diverging = {"schedule": {"steps": 4, "batch": 8, "lr": 1e30, "optimizer": "sgd"}}
    with pytest.raises(sst_ray.RunError):
        sst_ray.continual(**job | diverging, task=[january, february, march])
    assert stages(sst_ray.continual(**job, task=[january, february]), reused=False) == []  # March was never learned


def test_tasks_cannot_silently_replace_what_was_learned_from_data(learned):
    job = learned[0]
    with pytest.raises(sst_ray.InputError, match="has learned from --data"):
        sst_ray.continual(**job | {"data": None, "split_classes": None}, probe_train=job["data"], task=job["data"])


@pytest.mark.parametrize("method", ["pfr", "cj"])
def test_tasks_that_have_moved_are_not_learned_again(tmp_path, method):
    months, job = by_months(tmp_path, method=method)
    sst_ray.continual(**job, task=months[:1])
    shutil.copytree(months[1], months[0] / "late")
    sst_ray.continual(**job, task=months[:1])
    moved = months[0].rename(tmp_path / "archive")
    summary = sst_ray.continual(**job, task=[moved, months[2]])
    assert {name.partition("/")[0] for name in stages(summary, reused=False)} == {"task-3"}
    assert (summary["tasks"], summary["skipped"]) == ([str(moved), str(months[2])], 0)


def test_each_probe_spells_its_own_classes(tmp_path):
    other = class_folders(tmp_path / "other", (2, 2, 2), 7)
    (other / "red").rename(other / "Red")
    settings = continual_settings(continual_job(tmp_path, transfer={"other": {"train": other, "test": other}}))
    inputs = read_inputs(settings, Sources(settings, None))
    assert "red" in inputs.probe.classes and "Red" in inputs.transfer["other"].classes


def test_joint_methods_say_that_they_need_the_old_images(tmp_path):
    months, job = by_months(tmp_path, method="cj")
    sst_ray.continual(**job, task=months[:1])
    shutil.rmtree(months[0])
    with pytest.raises(sst_ray.InputError, match=r"--method cj trains on all tasks so far.*month-0"):
        sst_ray.continual(**job, task=months[:2])


def test_a_run_resumed_in_mid_task_equals_an_unbroken_one(tmp_path, monkeypatch):
    job = continual_job(tmp_path, method="cassle")
    sst_ray.continual(**{**job, "out": tmp_path / "whole"})
    steps, forward = itertools.count(1), SelfSupervised.forward

    def interrupted(objective, *arguments):
        if objective.regularizer and next(steps) == 2:
            signal.raise_signal(signal.SIGINT)
        return forward(objective, *arguments)

    monkeypatch.setattr(SelfSupervised, "forward", interrupted)
    with pytest.raises(KeyboardInterrupt):
        sst_ray.continual(**job)
    assert load_file(next(job["out"].glob("stages/*/checkpoint.safetensors")))["pace"][0] == 2
    sst_ray.continual(**job)
    torch.testing.assert_close(weights(job["out"]), weights(tmp_path / "whole"), rtol=0, atol=0)


def test_the_two_commands_start_from_each_other_and_any_backbone_can_be_probed(learned, tmp_path):
    job = toy_job(tmp_path, init=learned[0]["out"])
    assert sst_ray.train(**job)["final"]["metrics"]["accuracy"] > 0.8
    summary = sst_ray.continual(**continual_job(tmp_path / "on", init=job["out"], time="40s"))
    assert {"task-1/warm-up", "task-1/fit"} <= set(stages(summary, reused=False))
    assert sst_ray.evaluate(job["out"], job["test"], probe_train=job["labeled"])["knn_accuracy"] > 0.8


def test_a_collapsed_backbone_is_reported_and_not_delivered(tmp_path):
    # So much weight decay leaves only the biases, which are the same for every image.
    schedule = {"steps": 12, "batch": 8, "lr": 0.05, "weight_decay": 19, "warmup": 0}
    job = continual_job(tmp_path, schedule=schedule, freeze_norms=True)
    with pytest.raises(sst_ray.RunError, match="collapsed in task-1"):
        sst_ray.continual(**job)
    assert not (job["out"] / "model").exists()
    assert json.loads((job["out"] / "summary.json").read_text())["status"] == "failed"


def test_the_probes_test_images_stay_out_of_the_tasks(tmp_path):
    job = continual_job(tmp_path)
    shutil.copy(job["probe_test"] / "red/0.png", job["data"] / "red/copy.png")
    sst_ray.continual(**job)
    assert "red/copy.png,a copy of an image in the test set" in (job["out"] / "skipped.csv").read_text()


def test_bad_input_exits_2_before_any_training(tmp_path, capsys):
    job = continual_job(tmp_path)
    (tmp_path / "empty").mkdir()
    other = shutil.copytree(job["probe_test"], tmp_path / "other")
    (other / "purple").mkdir()
    Image.fromarray(np.zeros((8, 8, 3), np.uint8)).save(other / "purple/0.png")
    split = ["--data", job["data"], "--split-classes"]
    for flags, cause in (
        (["--task", job["data"], "--task", tmp_path / "empty"], "holds no images"),
        ([*split, 4], "more tasks than the 3 classes"),
        ([*split, 2, "--probe-test", other], "'purple'"),
        ([*split, 2, "--task", other], "either as --task"),
        (["--task", other, "--probe-test", other], "needs --probe-train"),
        ([*split, 2, "--method", "lwf"], "`method`"),
    ):
        assert main(["continual", "--out", str(job["out"]), *map(str, flags)]) == 2
        assert cause in capsys.readouterr().err
        assert not (job["out"] / "stages").exists()
