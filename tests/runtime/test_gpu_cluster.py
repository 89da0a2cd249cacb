"""Every command through `ray job submit`, on logical GPUs. The cluster starts with no node but its head."""

import csv
import io
import json
import os
import shutil

import pytest
import safetensors.torch
import timm
import torch
from gpu_cluster import can_hide_folders, gpu_cluster
from toy_masks import pixel_job
from toys import class_folders, continual_job, settings_file, toy_job

from benchmarks.scale.store import wait_for

pytestmark = pytest.mark.xdist_group("ray")


@pytest.fixture(scope="module")
def rig(tmp_path_factory):
    if not (shutil.which("weed") and can_hide_folders()) and not os.environ.get("SST_RAY_REQUIRE_ALL"):
        pytest.skip("needs SeaweedFS's `weed` on the PATH, and the right to mount")
    with gpu_cluster(tmp_path_factory.mktemp("rig")) as cluster:
        yield cluster


def in_s3(rig, job, name):
    """A job's settings with its images uploaded, and its run in the store."""
    job = {key: value[0] if key == "unlabeled" and isinstance(value, list) else value for key, value in job.items()}
    sources = {"labeled", "unlabeled", "test", "data", "probe_test"} & set(job)
    uploaded = {key: rig.upload(job[key], f"{name}/{key}") for key in sources}
    return {key: value for key, value in job.items() if key != "inline"} | uploaded | {"out": f"s3://bucket/{name}/run"}


def run(rig, command, job, *flags, **options):
    told = rig.submit(command, "--config", settings_file(rig.head_only / "job.yaml", job), *flags, **options)
    return told if options.get("fails") else json.loads(rig.fs.cat(f"{job['out']}/summary.json"))


def accuracy_of_predictions(rig, model, source):
    rig.submit("predict", model, source, "--out", f"{model}-predictions.csv")
    rows = list(csv.DictReader(io.StringIO(rig.fs.cat(f"{model}-predictions.csv").decode())))
    assert len(rows) == len({row["key"] for row in rows})
    return sum(row["key"].startswith(f"{row['label']}/") for row in rows) / len(rows)


def test_smoke_waits_for_the_gpus_that_the_cluster_can_give_and_releases_them(rig):
    is_first = not rig.autoscaler.nodes
    told = rig.submit("smoke", "--out", "s3://bucket/smoke")
    assert ("Waiting for the cluster's nodes to join. GPUs so far: 0" in told) == is_first
    assert "Worker 1: " in told and "The cluster is ready." in told
    assert rig.autoscaler.most_requested_gpus == 2
    wait_for(lambda: not rig.autoscaler.pending() and not rig.autoscaler.requested(), 30)


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a GPU that does not work")
def test_a_gpu_that_torch_cannot_use_is_an_error_that_names_the_node(rig):
    told = rig.submit("smoke", "--out", "s3://bucket/smoke", backend="auto", fails=True)
    assert f"GPU on the node {os.uname().nodename}, but torch" in told and "lost a worker" not in told


def test_the_default_recipe_reports_the_accuracy_that_its_predictions_have(rig, tmp_path):
    weights = timm.create_model("test_resnet").state_dict()
    rig.fs.pipe_file("bucket/start.safetensors", safetensors.torch.save(weights))
    sources = {key: value for key, value in toy_job(tmp_path).items() if key in ("labeled", "unlabeled", "test")}
    job = in_s3(rig, sources, "auto") | {"model": "test_resnet", "init": "s3://bucket/start.safetensors"}
    summary = run(rig, "train", job | {"time": "15m", "size": 32, "auto": {"teacher": "test_resnet"}})
    assert summary["final"]["metrics"]["accuracy"] == pytest.approx(
        accuracy_of_predictions(rig, job["out"], job["test"])
    )
    assert rig.autoscaler.most_requested_gpus == 2
    secret = rig.fs.secret.encode()
    assert not [name for name, content in rig.fs.cat(rig.fs.find(job["out"])).items() if secret in content]


def test_a_pixel_task_and_its_maps(rig, tmp_path):
    job = pixel_job(tmp_path, "segment") | {
        name: {"steps": 16, "batch": 4, "lr": 0.01} for name in ("supervised", "pretrain")
    }
    job = in_s3(rig, job, "pixels")
    assert run(rig, "train", job)["final"]["metrics"]["miou"] > 0.7
    predict = "predict", job["out"], f"{job['test']}/images", "--out"
    assert "cannot reach it" in rig.submit(*predict, rig.head_only / "maps", "--workers", 2, fails=True)
    assert "this node works alone" in rig.submit(*predict, rig.head_only / "maps")
    assert "alone" not in rig.submit(*predict, "s3://bucket/maps")
    on_head = {path.name: path.read_bytes() for path in (rig.head_only / "maps").glob("*.png")}
    assert len(on_head) == 8 and on_head == {name: rig.fs.cat(f"bucket/maps/{name}") for name in on_head}


def test_images_that_only_the_head_has_are_refused_at_once(rig, tmp_path):
    job = in_s3(rig, toy_job(tmp_path), "local") | {"labeled": class_folders(rig.head_only / "labels", (3, 3, 3), 0)}
    assert "2 of the cluster's 3 nodes cannot reach it" in run(rig, "train", job, fails=True)


def test_continual_learning_with_pfr(rig, tmp_path):
    summary = run(rig, "continual", in_s3(rig, continual_job(tmp_path, method="pfr"), "continual"))
    trained = [stage for stage in summary["stages"] if stage["device_seconds"] > 1.9 * stage["seconds"] > 0]
    assert len(trained) >= 2 and summary["final"]["metrics"]["accuracy"] > 0.6


def test_a_sweep_gets_its_weights_through_the_head(rig, tmp_path):
    job = toy_job(tmp_path, model="resnet18", init="pretrained", size=32)
    job = in_s3(rig, job | {name: {"steps": 2, "batch": 8} for name in ("supervised", "pretrain")}, "sweep")
    job["val"] = job.pop("test")
    sweep = {"command": "train", "settings": job, "space": {"pretrain.steps": [2, 3]}}
    rig.submit("sweep", settings_file(rig.head_only / "sweep.yaml", sweep))
    summary = json.loads(rig.fs.cat(f"{job['out']}/summary.json"))
    assert [trial["status"] for trial in summary["trials"]] == ["done", "done"]


@pytest.mark.long
def test_the_default_model_passes_its_baseline_on_eurosat(rig, sample_data):
    folders = {"labeled": "labeled-0", "unlabeled": "unlabeled", "test": "test"}
    job = in_s3(rig, {key: sample_data / "eurosat" / name for key, name in folders.items()}, "eurosat")
    summary = run(rig, "train", job, "--time", "10m", seconds=3600)
    accuracy = summary["final"]["metrics"]["accuracy"]
    print(summary["baseline"], summary["final"], summary["stages"], summary["seconds"])
    assert accuracy > summary["baseline"]["metrics"]["accuracy"]
    assert accuracy == pytest.approx(accuracy_of_predictions(rig, job["out"], job["test"]), abs=0.003)
