"""Real Ray, a real S3 server and a real job submission. These are the slow tests."""

import csv
import json
import os
import secrets
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import pyarrow.parquet as pq
import pytest
import torch
from toy_masks import pixel_job
from toys import class_tars, settings_file, stage_folder, stages, toy_job, weights

import sst_ray
from benchmarks.scale.store import free_port, running

on_ray = pytest.mark.xdist_group("ray")  # one cluster at a time, as each starts many processes
BIN = Path(sys.executable).parent


@on_ray
def test_two_workers_on_two_nodes_equal_one_and_see_every_image_once(tmp_path, cluster):
    cluster.add_node(num_cpus=1)
    # Plain SGD, so that equal weights mean equal gradients; odd batches, so that the workers' shares differ.
    sgd = {"optimizer": "sgd", "lr": 0.02, "steps": 3, "warmup": 0}
    job = toy_job(tmp_path, supervised={**sgd, "batch": 7}, pretrain={**sgd, "batch": 9})
    job["unlabeled"] = [class_tars(tmp_path / "long", 367, 4)]
    job["feed_memory_mb"] = 1
    job["size"] = 24
    one = sst_ray.train(**{**job, "out": tmp_path / "one"})
    config = settings_file(tmp_path / "job.yaml", {**job, "inline": False, "address": cluster.address})
    result = subprocess.run([BIN / "sst-ray", "train", "--config", config], capture_output=True, text=True, timeout=600)
    assert result.returncode == 0, result.stderr
    two = json.loads((job["out"] / "summary.json").read_text())

    for name, tolerance in (("baseline/fit", 3e-5), ("round-1/pretrain", 1e-3)):  # rounding grows from stage to stage
        trained = weights(stage_folder(job["out"], two, name)), weights(stage_folder(tmp_path / "one", one, name))
        torch.testing.assert_close(*trained, rtol=1e-3, atol=tolerance)
    for name, count in (("round-1/label", 1101), ("round-1/evaluate", 11)):
        keys = pq.read_table(stage_folder(job["out"], two, name) / "labels")["key"].to_pylist()
        assert len(keys) == len(set(keys)) == count
    assert two["baseline"]["metrics"]["accuracy"] == one["baseline"]["metrics"]["accuracy"]
    assert all(stage["device_seconds"] == pytest.approx(2 * stage["seconds"]) for stage in two["stages"])
    assert all(line.startswith(("12 labelled", "baseline/", "round-1/")) for line in result.stderr.splitlines())
    assert result.stdout.splitlines()[-1] == f"Model: {job['out']}/model"


@on_ray
@pytest.mark.long
def test_a_pixel_task_on_two_workers_and_its_prediction_on_ray(tmp_path):
    job = pixel_job(tmp_path, "segment", inline=False, workers=2)
    job |= {name: {"steps": 16, "batch": 4, "lr": 0.01} for name in ("supervised", "pretrain")}
    assert sst_ray.train(**job)["final"]["metrics"]["miou"] > 0.7
    for name, workers in (("here", None), ("on-ray", 2)):
        sst_ray.predict(job["out"], job["test"] / "images", tmp_path / name, workers=workers)
    here, on_ray = ([path.read_bytes() for path in sorted((tmp_path / name).iterdir())] for name in ("here", "on-ray"))
    assert here == on_ray and len(here) == 8


@on_ray
@pytest.mark.long
def test_a_submitted_job_reads_from_s3_and_writes_its_run_there(tmp_path, s3):
    fs, environment, _ = s3
    job = toy_job(tmp_path, inline=False)
    for name in ("labeled", "stream", "test"):
        fs.put(str(tmp_path / name), f"bucket/{name}", recursive=True)
    job |= {name: f"s3://bucket/{name}" for name in ("labeled", "test")}
    job |= {"unlabeled": "s3://bucket/stream/*.tar", "out": "s3://bucket/run"}
    config, dashboard, head = settings_file(tmp_path / "job.yaml", job), free_port(), free_port()
    environment |= {
        "RAY_AUTH_MODE": "token",
        "RAY_AUTH_TOKEN": secrets.token_hex(16),
        "PATH": f"{BIN}:{os.environ['PATH']}",
    }

    def call(*command):
        result = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=600)
        assert result.returncode == 0, result.stdout + result.stderr
        return result.stdout

    def submit(*command):
        return call("ray", "job", "submit", "--address", f"http://127.0.0.1:{dashboard}", "--", "sst-ray", *command)

    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as scratch:
        start = f"start --head --block --num-cpus=2 --port={head} --dashboard-port={dashboard} --temp-dir={scratch}"
        with running(BIN / "ray", *start.split(), env=environment, stdout=subprocess.PIPE, text=True) as node:
            assert any("Ray runtime started" in line for line in node.stdout)
            assert "Model: s3://bucket/run/model" in submit("train", "--config", str(config))
            assert "The cluster is ready" in submit("smoke", "--out", "s3://bucket/smoke", "--workers", "2")
            submit("predict", "s3://bucket/run", "s3://bucket/stream", "--workers", "2", "--out", f"{tmp_path}/all.csv")

    summary = json.loads(fs.cat("bucket/run/summary.json"))
    assert summary["final"]["metrics"]["accuracy"] > 0.9
    with open(tmp_path / "all.csv", newline="") as file:
        rows = list(csv.DictReader(file))
    assert len(rows) == len({row["key"] for row in rows}) == 63
    assert sum(row["key"].startswith(row["label"]) for row in rows) > 55
    secret = environment["AWS_SECRET_ACCESS_KEY"].encode()
    assert not [name for name, content in fs.cat(fs.find("bucket/run")).items() if secret in content]

    call("sst-ray", "train", "--config", str(config))  # with the cluster gone: nothing is left to compute
    assert stages(json.loads(fs.cat("bucket/run/summary.json")), reused=False) == []


def test_the_demo_gains_over_its_baseline_when_installed_from_a_wheel(tmp_path):
    checkout, pip = tmp_path / "checkout", [sys.executable, "-m", "pip", "--quiet"]
    shutil.copytree(Path(sst_ray.__file__).parent, checkout / "sst_ray")
    for name in ("pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(Path(sst_ray.__file__).parents[1] / name, checkout)
    subprocess.run([*pip, "wheel", "--no-deps", "--no-build-isolation", "-w", tmp_path, checkout], check=True)
    subprocess.run([*pip, "install", "--no-deps", "--target", tmp_path / "site", *tmp_path.glob("*.whl")], check=True)
    environment = {**os.environ, "PYTHONPATH": str(tmp_path / "site")}
    subprocess.run(
        [tmp_path / "site" / "bin" / "sst-ray", "demo"], cwd=tmp_path, env=environment, check=True, timeout=600
    )
    summary = json.loads((tmp_path / "runs" / "demo" / "summary.json").read_text())
    assert summary["gain"]["accuracy"] > 0
    assert summary["final"]["metrics"]["accuracy"] > 0.85
    assert (tmp_path / "runs" / "demo" / "report.html").exists()
