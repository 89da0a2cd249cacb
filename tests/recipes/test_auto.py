"""The default preset, with its real teacher at a small size."""

import csv
import re
import shutil

import pyarrow.parquet as pq
import pytest
import torch
from toys import class_tars, stage_folder, stages, toy_job, weights

import sst_ray
from sst_ray.planning import students
from sst_ray.recipes.candidates import Candidates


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


def test_a_student_that_beats_the_head_labels_the_stream_for_the_next(tmp_path, monkeypatch):
    """Networks are made to win up to round 2, and to stop after a few steps, so that time is left."""
    monkeypatch.setattr(Candidates, "prefers", lambda self, one, other, by_errors=0: one.name in ("round-1", "round-2"))
    monkeypatch.setattr(students, "_STREAM_EPOCHS", 2)
    job = auto_job(tmp_path, size=28, time="30m", auto={"student": "teacher"})
    summary = sst_ray.train(**job)
    assert [model["name"] for model in summary["models"]] == ["baseline", "round-1", "round-2", "round-3"]
    assert summary["final"]["name"] == "round-2"
    relabelled = pq.read_table(stage_folder(job["out"], summary, "round-3/relabel") / "labels")
    sst_ray.predict(job["out"], job["unlabeled"][0], tmp_path / "final.parquet")
    assert (
        len(relabelled) > 50
        and labels_by_key(relabelled).items() <= labels_by_key(pq.read_table(tmp_path / "final.parquet")).items()
    )
    assert stages(sst_ray.train(**job), reused=False) == []


def labels_by_key(table):
    return dict(zip(table["key"].to_pylist(), table["label"].to_pylist(), strict=True))


def test_from_scratch_the_student_teaches_itself(tmp_path, monkeypatch):
    monkeypatch.setattr(students, "_SCRATCH", students._SCRATCH._replace(label_epochs=100))
    for name, value in (("_LEAST_LABEL_IMAGES", 0), ("_CONSISTENCY_EPOCHS", 10), ("_CONSISTENCY_LAST_EPOCHS", 2)):
        monkeypatch.setattr(students, name, value)
    job = auto_job(tmp_path, init="scratch", model="test_resnet", time="30m", auto={})
    summary = sst_ray.train(**job)
    assert {"baseline/fit-all", "round-1/label", "round-1/self-train", "round-1/finetune"} <= set(
        stages(summary, reused=False)
    )
    assert summary["final"]["metrics"]["accuracy"] > 0.9
    assert stages(sst_ray.train(**job), reused=False) == []
