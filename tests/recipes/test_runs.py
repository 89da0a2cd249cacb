"""Whole runs in one process: what is stored, reused and refused."""

import csv
import json
import shutil

import pyarrow.parquet as pq
import pytest
import torch
import yaml
from PIL import Image
from toys import class_folders, class_tars, continual_job, settings_file, stage_folder, stages, toy_job, weights

import sst_ray
from sst_ray.cli import main
from sst_ray.engine.fit import Fit
from sst_ray.engine.predictor import Predictor

ROUND = ["label", "pretrain", "finetune", "evaluate"]


def named(prefix, names):
    return [f"{prefix}/{name}" for name in names]


def read_csv(path):
    with open(path, newline="") as file:
        return list(csv.DictReader(file))


def test_a_run_leaves_a_model_and_an_account_of_itself(tmp_path):
    job = toy_job(tmp_path, price=36)
    summary = sst_ray.train(**job)
    assert summary == json.loads((job["out"] / "summary.json").read_text())
    assert (summary["format"], summary["status"]) == (1, "done")
    assert stages(summary, reused=False) == named("baseline", ["fit", "evaluate"]) + named("round-1", ROUND)
    assert summary["final"]["metrics"]["accuracy"] > 0.9
    assert summary["cost_usd"] == pytest.approx(summary["seconds"] / 100)
    assert all(stage["cost_usd"] == pytest.approx(stage["seconds"] / 100) for stage in summary["stages"])

    again = sst_ray.train(config=job["out"] / "config.yaml")
    assert stages(again, reused=False) == []
    assert again["final"] == summary["final"]
    assert again["seconds"] > summary["seconds"]

    shutil.rmtree(job["labeled"])
    shutil.rmtree(job["test"] / "blue")  # classes are matched by name, not by position
    assert sst_ray.evaluate(job["out"], job["test"])["accuracy"] > 0.8
    (job["test"] / "red" / "broken.png").write_bytes(b"not a picture")
    sst_ray.predict(job["out"] / "model", job["test"], tmp_path / "labels.csv")
    rows = {row["key"]: row["label"] for row in read_csv(tmp_path / "labels.csv")}
    assert (len(rows), rows["red/0.png"], rows["red/broken.png"]) == (8, "red", "")


def test_each_round_has_its_own_model_slice_and_schedule(tmp_path):
    rounds = [{"images": 20}, {"images": 30, "model": "resnet10t", "pretrain": {"steps": 2}, "finetune": {"steps": 1}}]
    job = toy_job(tmp_path, rounds=rounds, pseudo_labels="hard")
    summary = sst_ray.train(**job)
    first, second = (pq.read_table(stage_folder(job["out"], summary, f"round-{n}/label") / "labels") for n in (1, 2))
    assert (len(first), len(second), len({*first["key"].to_pylist(), *second["key"].to_pylist()})) == (20, 30, 50)
    assert summary["final"]["architecture"] == "resnet10t"
    assert [stage["images"] for stage in summary["stages"] if "pretrain" in stage["name"]] == [24 * 16, 2 * 16]


def test_the_stream_extends_by_source_and_by_new_shards_and_survives_deletion(tmp_path):
    job = toy_job(tmp_path)
    sst_ray.train(**job)
    job["unlabeled"].append(class_tars(tmp_path / "later", 5, 7))
    assert stages(sst_ray.train(**job), reused=False) == named("round-2", ROUND)
    class_tars(tmp_path / "stream", 4, 8)
    summary = sst_ray.train(**job)
    assert stages(summary, reused=False) == named("round-3", ROUND)
    assert summary["stages"][-4]["images"] == 12
    shutil.rmtree(tmp_path / "later")
    summary = sst_ray.train(**job)
    assert stages(summary, reused=False) == [] and "leaves out" not in str(summary["notes"])
    job["unlabeled"] = [job["unlabeled"][0].rename(tmp_path / "moved")]
    [note] = [note for note in sst_ray.train(**job)["notes"] if "leaves out" in note]
    assert str(tmp_path / "later") in note


def test_changed_settings_and_edited_data_are_never_served_a_stale_result(tmp_path):
    job = toy_job(tmp_path)
    sst_ray.train(**job)
    assert stages(sst_ray.train(**job, set=["pretrain.lr=0.02"]), reused=False) == named("round-1", ROUND[1:])
    class_tars(tmp_path / "stream", 21, 2)  # written anew
    assert stages(sst_ray.train(**job), reused=False) == named("round-1", ROUND)
    shutil.copy(job["labeled"] / "red" / "1.png", job["labeled"] / "red" / "0.png")
    assert stages(sst_ray.train(**job), reused=True) == []


@pytest.mark.parametrize("preset", ["soft", "fixmatch"])
def test_a_resumed_run_equals_an_unbroken_one(tmp_path, monkeypatch, preset):
    job = toy_job(tmp_path, preset=preset, checkpoint_every=1e-6)
    unbroken = sst_ray.train(**{**job, "out": tmp_path / "unbroken"})
    steps = []

    def interrupt(stage, done, images, curve, **_):
        steps.append((stage.name, curve[-1][0]))
        if stage.name.startswith("round-1") and len(steps) > 1 and curve[-1][0] == 16 and stop:
            raise KeyboardInterrupt

    monkeypatch.setattr(Fit, "report", interrupt)
    stop = True
    with pytest.raises(KeyboardInterrupt):
        sst_ray.train(**job)
    assert json.loads((job["out"] / "summary.json").read_text())["status"] == "interrupted"
    stop, interrupted_at = False, len(steps)
    resumed = sst_ray.train(**job)
    assert steps[interrupted_at][1] == 17
    assert resumed["final"]["metrics"] == unbroken["final"]["metrics"]
    torch.testing.assert_close(weights(job["out"]), weights(tmp_path / "unbroken"), rtol=0, atol=0)


def test_labelling_resumes_with_the_pieces_that_are_missing(tmp_path, monkeypatch):
    job = toy_job(tmp_path, unlabeled=[class_tars(tmp_path / "long", 400, 5)], test=None)
    calls, predict = [], Predictor.__call__

    def counting(self, rows, *rest):
        calls.append(len(rows))
        if len(calls) == 2:
            raise KeyboardInterrupt
        return predict(self, rows, *rest)

    monkeypatch.setattr(Predictor, "__call__", counting)
    with pytest.raises(KeyboardInterrupt):
        sst_ray.train(**job)
    summary = sst_ray.train(**job)
    keys = pq.read_table(stage_folder(job["out"], summary, "round-1/label") / "labels")["key"].to_pylist()
    assert len(keys) == len(set(keys)) == sum(calls) - calls[1] == 1200
    assert summary["final"]["metrics"] == {"accuracy": None}


def test_unusable_images_are_skipped_and_listed(tmp_path):
    loose = class_folders(tmp_path / "loose", (5, 5, 5), 9)
    job = toy_job(tmp_path)
    job["unlabeled"].append(loose)
    (loose / "=1+1.png").write_bytes(b"not a picture")
    (job["labeled"] / "red" / "empty.png").touch()
    shutil.copy(job["test"] / "red" / "0.png", job["labeled"] / "red" / "leak.png")
    Image.open(job["test"] / "blue" / "0.png").resize((32, 32), Image.Resampling.NEAREST).save(loose / "resized.bmp")
    shard = tmp_path / "stream" / "red-2.tar"
    shard.write_bytes(shard.read_bytes()[:9000])

    summary = sst_ray.train(**job)
    causes = {row["key"]: row["cause"] for row in read_csv(job["out"] / "skipped.csv")}
    assert causes.keys() == {"'=1+1.png", "red/empty.png", "red/leak.png", "resized.bmp", "red-2.tar"}
    assert "truncated" in causes["red-2.tar"]
    assert causes["red/leak.png"] == causes["resized.bmp"] == "a copy of an image in --test"
    assert summary["skipped"] == 5


def test_a_loss_that_turns_nan_stops_the_stage_and_keeps_the_last_good_model(tmp_path):
    job = toy_job(tmp_path)
    with pytest.raises(sst_ray.RunError, match=r"round-1/pretrain stopped.*learning rate"):
        sst_ray.train(**job, set={"pretrain": {"lr": 1e30, "optimizer": "sgd"}})
    summary = json.loads((job["out"] / "summary.json").read_text())
    assert (summary["status"], summary["final"]["name"]) == ("failed", "baseline")
    assert all(value.isfinite().all() for value in weights(job["out"]).values())


def test_the_paper_preset_cuts_a_short_stream_in_the_papers_proportions(tmp_path):
    job = toy_job(tmp_path, preset="paper", supervised={"steps": 2, "batch": 8}, pretrain={"steps": 2, "batch": 8})
    summary = sst_ray.train(**job)
    assert [stage["images"] for stage in summary["stages"] if "label" in stage["name"]] == [6, 17, 40]
    assert yaml.safe_load((job["out"] / "config.yaml").read_text())["pretrain"]["lr"] == 0.1


def test_a_budget_cuts_long_schedules_short_and_they_still_anneal(tmp_path):
    job = toy_job(tmp_path, time="25s", supervised={"steps": 20, "batch": 8}, pretrain={"steps": 10**8, "batch": 8})
    job["rounds"] = [{"pretrain": {"seconds": 2}}]
    summary = sst_ray.train(**job)
    record = json.loads((stage_folder(job["out"], summary, "round-1/pretrain") / "record.json").read_text())
    _, done, _, rate, _ = record["curve"][-1]
    assert done == 1
    assert rate < 0.2 * max(point[3] for point in record["curve"])
    assert stages(sst_ray.train(**job), reused=False) == []


@pytest.mark.parametrize(
    ("command", "changes", "used"),
    [
        ("train", {}, "all"),
        ("train", {"rounds": [{"images": 20}]}, "20 of its 63"),
        ("train", {"pretrain": {"steps": 2, "batch": 8}}, "16 of its 63"),
        ("continual", {"schedule": {"steps": 1, "batch": 4}}, "8 of its 30"),
    ],
)
def test_a_run_that_uses_part_of_the_stream_says_so(tmp_path, capsys, command, changes, used):
    job = (toy_job if command == "train" else continual_job)(tmp_path, **changes)
    (class_folders(tmp_path / "loose", (2, 2, 2), 9) / "broken.png").write_bytes(b"no picture")
    job |= {"unlabeled": tmp_path / "loose"} if used == "all" else {}
    assert main([command, "--config", str(settings_file(tmp_path / "job.yaml", job))]) == 0
    stream = json.loads((job["out"] / "summary.json").read_text())["stream"]
    for text in (capsys.readouterr().out, sst_ray.report(job["out"]), (job["out"] / "report.html").read_text()):
        assert "part of the stream" not in text if used == "all" else f"at most {used} images" in text
    assert used in ("all", "{used} of its {images}".format(**stream))


def test_a_run_starts_from_an_earlier_one(tmp_path):
    job = toy_job(tmp_path)
    sst_ray.train(**job)
    frozen = {"steps": 1, "batch": 8, "lr": 1e-12}
    sst_ray.train(**{**job, "out": tmp_path / "next", "init": job["out"], "supervised": frozen, "pretrain": frozen})
    name = "backbone.conv1.weight"
    torch.testing.assert_close(weights(tmp_path / "next")[name], weights(job["out"])[name])
