"""Whatever stops a command, model/ holds a whole model, and the summary describes it."""

import errno
import itertools
import json
import time

import pytest
import torch
from toys import class_folders, class_tars, toy_job, weights

import sst_ray
from sst_ray import storage
from sst_ray.engine.fit import Fit
from sst_ray.errors import StorageError
from sst_ray.models import delivery
from sst_ray.models.spec import ModelSpec
from sst_ray.models.store import find_model, load_network, save_model
from sst_ray.reporting.cost import CostTracker
from sst_ray.reporting.stored_run import StoredRun
from sst_ray.reporting.summary import Summary


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    """The weights of one do not fit the description of another, as their heads differ."""
    root, spec = tmp_path_factory.mktemp("models"), ModelSpec.of("test_resnet", "scratch")
    for classes in ("ab", "abc", "abcd"):
        save_model(spec.build(spec.describe(list(classes), 16), 0), f"{root}/{classes}")
    return root


def command_on(run, metric="accuracy"):
    return Summary(run, time.time(), CostTracker(None, {}), command="train", metric=metric, home=".")


def publish(summary, models, name, check=None, **changes):
    summary.offer(f"{models}/{name}")
    summary.attach("confusions.json", name)
    summary.write(final={"key": name, "check": check}, judged_on="test", **changes)


def delivered(run):
    name, stored = "".join(load_network(find_model(run)).description.classes), StoredRun.at(run)
    assert stored.summary["final"]["key"] == name and stored.confusions() in (name, None)
    return name


@pytest.mark.parametrize("ending", ["killed", "interrupted"])
def test_a_stop_at_any_step_leaves_one_whole_model(models, place, monkeypatch, ending):
    def stopping(operation):
        def step(*arguments):
            if next(steps) == len(found):
                raise KeyboardInterrupt
            operation(*arguments)

        return step

    run, found = f"{place}/run", []
    while True:
        publish(command_on(run), models, "ab", status="done")
        summary, steps = command_on(run), itertools.count()
        with monkeypatch.context() as patch:
            for module, name in ((storage, "write_bytes"), (storage, "remove"), (delivery, "_move")):
                patch.setattr(module, name, stopping(getattr(module, name)))
            try:
                publish(summary, models, "abc", status="done")
                break
            except KeyboardInterrupt:
                if ending == "interrupted":
                    summary.write(status=ending)
        found.append(delivered(run))
        if ending == "killed":
            command_on(run)
        assert storage.names_in(f"{run}/model") == ["model.json", "model.safetensors"]
        assert delivered(run) == found[-1]
    assert found == sorted(found) and set(found) == {"ab", "abc"}


def test_a_write_that_timed_out_and_lands_later_changes_nothing(models, tmp_path, monkeypatch):
    run, write, earlier = str(tmp_path), storage.write_bytes, {}

    def remembered(url, content):
        write(url, content)
        earlier[url] = content

    def overtaken(url, content):
        write(url, content)
        write(*next(each for each in earlier.items() if each[0].endswith(".safetensors")))

    for name, writing in (("ab", remembered), ("abc", overtaken)):
        monkeypatch.setattr(storage, "write_bytes", writing)
        publish(command_on(run), models, name, status="done")
        assert delivered(run) == name


@pytest.mark.parametrize(("metric", "worse", "better"), [("accuracy", 0.4, 0.6), ("mean_angle", 0.6, 0.4)])
def test_an_earlier_commands_model_gives_way_only_to_a_better_or_the_final_one(models, tmp_path, metric, worse, better):
    run = str(tmp_path)
    first = command_on(run, metric)
    for name in ("ab", "abc"):
        publish(first, models, name)
        assert delivered(run) == name
    publish(first, models, "abc", 0.5, status="done")
    second = command_on(run, metric)
    for name, check, kept in (
        ("ab", better, "abc"),  # its score may be from other images
        ("abc", 0.5, "abc"),
        ("ab", None, "abc"),
        ("ab", worse, "abc"),
        ("abcd", better, "abcd"),
        ("ab", worse, "abcd"),
    ):
        publish(second, models, name, check)
        assert delivered(run) == kept
    second.write(status="done")
    assert delivered(run) == "ab"


@pytest.mark.parametrize("fault", [KeyboardInterrupt, sst_ray.RunError, StorageError])
def test_a_second_command_that_fails_leaves_the_finished_runs_model(tmp_path, monkeypatch, fault):
    job = toy_job(tmp_path)
    first, out = sst_ray.train(**job), job["out"]
    before = weights(out), (out / "model/model.json").read_text(), (out / "confusions.json").read_text()
    job["unlabeled"].append(class_tars(tmp_path / "later", 5, 7))
    job["test"] = class_folders(tmp_path / "other-test", (2, 2, 2), 8)
    job["pretrain"] = {"steps": 4, "batch": 8} | ({"lr": 1e30, "optimizer": "sgd"} if fault is sst_ray.RunError else {})

    def interrupt(*_, **__):
        raise KeyboardInterrupt

    def fill_the_disk(path, *rest):
        if path.startswith(f"{out}/model/") and "safetensors" in path:
            raise OSError(errno.ENOSPC, "No space left on device")
        return open(path, *rest)

    with monkeypatch.context() as patch, pytest.raises(fault):
        if fault is KeyboardInterrupt:
            patch.setattr(Fit, "report", interrupt)
        if fault is StorageError:
            patch.setattr(storage, "open", fill_the_disk, raising=False)
        sst_ray.train(**job)
    summary = json.loads((out / "summary.json").read_text())
    assert summary["status"] == ("interrupted" if fault is KeyboardInterrupt else "failed")
    assert all(summary[key] == first[key] for key in ("final", "baseline", "gain"))
    torch.testing.assert_close(weights(out), before[0], rtol=0, atol=0)
    assert ((out / "model/model.json").read_text(), (out / "confusions.json").read_text()) == before[1:]
    assert "has not replaced the model" in (out / "report.html").read_text()
