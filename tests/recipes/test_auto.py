"""The default preset, with its real teacher at a small size."""

import csv
import re
import shutil

import pytest
import torch
from toys import class_tars, stages, toy_job, weights

import sst_ray


def auto_job(root, **changes):
    job = {key: value for key, value in toy_job(root).items() if key in ("labeled", "unlabeled", "test", "out")}
    return {**job, "inline": True, "auto": {"teacher_size": 56, "student": "none"}, **changes}


@pytest.fixture
def satellite_job(tmp_path, sample_data):
    eurosat = sample_data / "eurosat"
    sources = {"labeled": eurosat / "labeled-0", "unlabeled": eurosat / "unlabeled" / "pool-000{0..1}.tar"}
    return auto_job(tmp_path, **sources, test=eurosat / "labeled-1", time="10m")


def test_a_related_stream_helps_and_the_test_set_chooses_nothing(tmp_path, satellite_job):
    labeled = satellite_job["labeled"] = shutil.copytree(satellite_job["labeled"], tmp_path / "tiles")
    shutil.copyfile(min((labeled / "Forest").iterdir()), labeled / "Industrial" / "mislabelled.jpg")
    summary = sst_ray.train(**satellite_job)
    assert summary["final"]["name"] == "round-1"
    assert summary["final"]["check"] > summary["baseline"]["check"]
    measured = sst_ray.evaluate(satellite_job["out"], satellite_job["test"])
    assert measured["accuracy"] == pytest.approx(summary["final"]["metrics"]["accuracy"], abs=0.011)
    assert measured["accuracy"] > 0.85
    assert measured["calibration_error"] < 0.08
    with open(satellite_job["out"] / "doubtful_labels.csv", newline="") as file:
        assert ("Industrial/mislabelled.jpg", "Forest") in [(r["key"], r["guess"]) for r in csv.DictReader(file)][:3]
    assert len((satellite_job["out"] / "label_next.csv").read_text().splitlines()) == 101

    delivered = weights(satellite_job["out"])
    untested = sst_ray.train(**{**satellite_job, "test": None})
    assert (stages(untested, reused=False), untested["judged_on"]) == ([], "held-out")
    torch.testing.assert_close(weights(satellite_job["out"]), delivered, rtol=0, atol=0)


def test_an_unrelated_stream_leaves_the_baseline(satellite_job, sample_data):
    summary = sst_ray.train(**{**satellite_job, "unlabeled": sample_data / "imagenet-small" / "n01*.tar"})
    assert summary["final"] == summary["baseline"]
    assert not summary["gain"]["measurable"]
    assert "look unrelated" in " ".join(summary["notes"])


def test_the_named_architecture_is_delivered_and_the_plan_is_kept(tmp_path):
    job = auto_job(tmp_path, model="resnet18", size=32, time="45s", auto={"teacher_size": 56})
    summary = sst_ray.train(**job)
    assert summary["final"]["architecture"] == summary["own_finetune"]["architecture"] == "resnet18"
    assert "round-2/pretrain" in stages(summary, reused=False)
    assert sst_ray.evaluate(job["out"], job["test"])["accuracy"] > 0.8
    again = sst_ray.train(**job)
    assert (stages(again, reused=False), again["final"]) == ([], summary["final"])


def test_another_source_extends_the_run(tmp_path):
    job = auto_job(tmp_path)
    sst_ray.train(**job)
    job["unlabeled"].append(class_tars(tmp_path / "later", 10, 7))
    assert stages(sst_ray.train(**job), reused=False) == ["round-2/label", "round-2/refit"]


def test_a_budget_that_is_too_small_is_refused_with_the_least_that_would_do(tmp_path):
    with pytest.raises(sst_ray.InputError, match="too small") as refusal:
        sst_ray.train(**auto_job(tmp_path, max_cost=0.001, price=3.6))
    assert re.search(r"--time \d+s, which costs \$0\.\d\d", str(refusal.value))
