"""Real Ray, a real S3 server and a real job submission. These are the slow tests."""

import contextlib
import csv
import json
import os
import secrets
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil
import pyarrow.parquet as pq
import pytest
import s3fs
import torch
from ray.cluster_utils import Cluster
from safetensors.torch import load_file
from toys import class_tars, settings_file, stage_folder, stages, toy_job, wait_for, weights

import sst_ray

pytestmark = pytest.mark.xdist_group("ray")  # one cluster at a time: their agents want the same port
BIN = Path(sys.executable).parent


def free_port(beside=0):
    """A free port, with the one `beside` above it free too."""
    while True:
        port = 10_000 + secrets.randbelow(10_000) + 10_000 * (not beside)
        with contextlib.suppress(OSError), socket.socket() as first, socket.socket() as second:
            first.bind(("127.0.0.1", port))
            second.bind(("127.0.0.1", port + beside if beside else 0))
            return port


@contextlib.contextmanager
def running(*command, **options):
    process = subprocess.Popen([str(part) for part in command], **options)
    try:
        yield process
    finally:
        if process.poll() is None:
            family = psutil.Process(process.pid).children(recursive=True)
            process.kill()
            for child in family:
                with contextlib.suppress(psutil.NoSuchProcess):
                    child.kill()
        process.wait()


@pytest.fixture
def two_nodes(monkeypatch):
    """The address of a cluster of two nodes with one CPU each."""
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as scratch:
        monkeypatch.setenv("RAY_TMPDIR", scratch)
        cluster = Cluster(initialize_head=True, head_node_args={"num_cpus": 1, "include_dashboard": False})
        try:
            cluster.add_node(num_cpus=1)
            yield cluster.address
        finally:
            cluster.shutdown()


def test_two_workers_on_two_nodes_equal_one_and_see_every_image_once(tmp_path, two_nodes):
    # Plain SGD, so that equal weights mean equal gradients; odd batches, so that the workers' shares differ.
    sgd = {"optimizer": "sgd", "lr": 0.02, "steps": 3, "warmup": 0}
    job = toy_job(tmp_path, supervised={**sgd, "batch": 7}, pretrain={**sgd, "batch": 9})
    job["unlabeled"] = [class_tars(tmp_path / "long", 367, 4)]
    job["feed_memory_mb"] = 1
    job["size"] = 24
    one = sst_ray.train(**{**job, "out": tmp_path / "one"})
    config = settings_file(tmp_path / "job.yaml", {**job, "inline": False, "address": two_nodes})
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


def test_a_killed_worker_restarts_and_sigterm_saves_and_leaves_no_process(tmp_path):
    job = toy_job(tmp_path, inline=False, supervised={"steps": 10**7, "batch": 8}, checkpoint_every=1)

    def step():
        files = list(job["out"].glob("stages/*/progress.json"))
        return files and json.loads(files[0].read_text())["images"] // 8

    with running(BIN / "sst-ray", "train", "--config", settings_file(tmp_path / "job.yaml", job)) as driver:
        wait_for(lambda: list(job["out"].glob("stages/*/checkpoint.safetensors")))
        for child in psutil.Process(driver.pid).children(recursive=True):
            if "RayTrainWorker" in " ".join(child.cmdline()):
                child.kill()
                break
        else:
            pytest.fail("found no training worker")
        time.sleep(1)
        before = step()
        wait_for(lambda: step() > before)

        family = psutil.Process(driver.pid).children(recursive=True)
        driver.send_signal(signal.SIGTERM)
        assert driver.wait(60) == 130
        _, alive = psutil.wait_procs(family, timeout=15)
        assert [process for process in alive if process.status() != psutil.STATUS_ZOMBIE] == []
    assert json.loads((job["out"] / "summary.json").read_text())["status"] == "interrupted"
    assert load_file(next(job["out"].glob("stages/*/checkpoint.safetensors")))["pace"][0] >= step()


@pytest.fixture
def s3(tmp_path):
    if not shutil.which("weed") and not os.environ.get("SST_RAY_REQUIRE_ALL"):
        pytest.skip("needs SeaweedFS's `weed` on the PATH")
    ports = {name: free_port(beside=10_000) for name in ("master", "volume", "filer", "s3")}
    keys = {"AWS_ACCESS_KEY_ID": "tester", "AWS_SECRET_ACCESS_KEY": secrets.token_hex(16)}
    environment = {**os.environ, **keys, "AWS_ENDPOINT_URL": f"http://127.0.0.1:{ports['s3']}"}
    (tmp_path / "weed").mkdir()
    options = ["-ip=127.0.0.1", "-s3", "-master.volumeSizeLimitMB=64", "-volume.max=100", "-master.telemetry=false"]
    options += [f"-{name}.port={port}" for name, port in ports.items()]
    with running("weed", "server", f"-dir={tmp_path}/weed", *options, env=environment, stderr=subprocess.DEVNULL):
        wait_for(lambda: socket.create_connection(("127.0.0.1", ports["s3"])).close() is None)
        fs = s3fs.S3FileSystem(
            key="tester",
            secret=keys["AWS_SECRET_ACCESS_KEY"],
            endpoint_url=environment["AWS_ENDPOINT_URL"],
            use_listings_cache=False,
        )
        wait_for(lambda: fs.mkdir("bucket") is None)
        yield fs, environment


def test_a_submitted_job_reads_from_s3_and_writes_its_run_there(tmp_path, s3):
    fs, environment = s3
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
