"""Each row of the fault table in docs/cluster.md, with real processes, Ray nodes and an S3 server."""

import contextlib
import csv
import json
import os
import resource
import signal
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pyarrow.parquet as pq
import pytest
import torch
from safetensors.torch import load_file
from toys import class_tars, settings_file, stage_folder, stages, toy_job, weights

import sst_ray
from benchmarks.scale.growth import repeated
from benchmarks.scale.store import kill_family, running, s3_server, wait_for
from sst_ray import storage
from sst_ray.config.resolve import train_settings
from sst_ray.data.sources import contents
from sst_ray.recipes.command import read_inputs, sole_use
from sst_ray.reporting.progress import Display
from sst_ray.run.inputs import Sources

COMMAND = Path(sys.executable).parent / "sst-ray"
on_ray = pytest.mark.xdist_group("ray")


def train(tmp_path, job):
    return COMMAND, "train", "--config", settings_file(tmp_path / "job.yaml", job)


def progress(job, field):
    files = list(job["out"].glob("stages/*/progress.json"))
    return json.loads(files[0].read_text())[field] if files else 0


def kill_one(title, parent):
    def find():
        return [child for child in psutil.Process(parent).children(recursive=True) if title in _title(child)]

    wait_for(find)[0].kill()


def _title(process):
    try:
        return " ".join(process.cmdline())
    except psutil.Error:
        return ""


def labelled_keys(job, summary):
    return pq.read_table(stage_folder(job["out"], summary, "round-1/label") / "labels")["key"].to_pylist()


@on_ray
def test_a_killed_worker_and_a_killed_labelling_actor_are_replaced_and_sigterm_saves(tmp_path):
    job = toy_job(tmp_path, inline=False, supervised={"steps": 150, "batch": 8}, checkpoint_every=0.2)
    stream = repeated(class_tars(tmp_path / "some", 500, 4), tmp_path / "long", 18_000)
    job |= {"unlabeled": [stream], "pretrain": {"steps": 10**7, "batch": 8}}
    pieces = "stages/*/labels/000002.parquet"  # only the stream has so many
    with running(*train(tmp_path, job), stderr=subprocess.PIPE, text=True) as driver:
        wait_for(lambda: list(job["out"].glob("stages/*/checkpoint.safetensors")))
        kill_one("RayTrainWorker", driver.pid)
        wait_for(lambda: list(job["out"].glob(pieces)))
        kill_one("_PredictActor", driver.pid)
        written = {path: path.stat().st_mtime_ns for path in job["out"].glob(pieces.replace("2", "0"))}
        wait_for(lambda: "round-1/label" in (job["out"] / "summary.json").read_text())
        wait_for(lambda: list(job["out"].glob("stages/*/checkpoint.safetensors")))

        family = psutil.Process(driver.pid).children(recursive=True)
        driver.send_signal(signal.SIGTERM)
        assert driver.wait(60) == 130, driver.stderr.read()
        _, alive = psutil.wait_procs(family, timeout=15)
        assert [process for process in alive if process.status() != psutil.STATUS_ZOMBIE] == []
        told = driver.stderr.read()
    assert "Training lost a worker" in told and "Labelling lost a worker" in told
    summary = json.loads((job["out"] / "summary.json").read_text())
    assert summary["status"] == "interrupted"
    keys = labelled_keys(job, summary)
    assert len(keys) == len(set(keys)) == 18_000
    assert written == {path: path.stat().st_mtime_ns for path in written}
    saved = load_file(next(job["out"].glob("stages/*/checkpoint.safetensors")))
    assert saved["pace"][0] >= progress(job, "images") // 8


@on_ray
def test_training_goes_on_without_a_lost_node_and_takes_up_a_new_one(tmp_path, cluster):
    second = cluster.add_node(num_cpus=1)
    job = toy_job(tmp_path, inline=False, address=cluster.address, checkpoint_every=1)
    job["supervised"] = {"steps": 10**7, "batch": 8}

    def saved_step():
        return load_file(next(job["out"].glob("stages/*/checkpoint.safetensors")))["pace"][0]

    def workers():
        return sum("RayTrainWorker" in _title(child) for child in psutil.Process().children(recursive=True))

    with running(*train(tmp_path, job), stderr=subprocess.PIPE, text=True) as driver:
        wait_for(lambda: list(job["out"].glob("stages/*/checkpoint.safetensors")))
        kill_family(second.all_processes["raylet"][0].process.pid)
        for count in (1, 2):
            assert any(f"Going on with {count} of 2 workers" in line for line in driver.stderr)
            before = saved_step()
            assert wait_for(lambda before=before: saved_step() != before and saved_step()) > before
            assert workers() == count
            if count == 1:
                cluster.add_node(num_cpus=1, wait=False)


def test_workers_that_had_no_room_are_told_from_workers_that_died():
    from ray.train.v2._internal.exceptions import WorkerGroupStartupTimeoutError
    from ray.train.v2.api.exceptions import ControllerError, WorkerGroupError

    from sst_ray.runtime.trainer import WorkersLost

    assert WorkersLost(ControllerError(WorkerGroupStartupTimeoutError(4))).never_started
    assert not WorkersLost(WorkerGroupError("killed", {})).never_started


@pytest.mark.parametrize("moment", ["labelling", "a checkpoint's write"])
def test_a_killed_driver_resumes_to_the_very_same_model(tmp_path, moment):
    job = toy_job(tmp_path, unlabeled=[class_tars(tmp_path / "long", 700, 4)], checkpoint_every=0.001)
    whole = sst_ray.train(**job | {"out": tmp_path / "whole", "checkpoint_every": 120})
    victim = "labels/000001.parquet" if moment == "labelling" else "checkpoint.safetensors"
    # The process dies just before it puts that file in place for the second time, or for labels the first.
    dying = f"""if True:
        import os, sys, sst_ray.cli
        replace = os.replace
        def die(old, new):
            if new.endswith("{victim}") and (os.path.exists(new) or "labels" in "{victim}"):
                os.truncate(old, 100)
                os.kill(os.getpid(), 9)
            replace(old, new)
        os.replace = die
        sst_ray.cli.main(sys.argv[1:])"""
    assert subprocess.run([sys.executable, "-c", dying, *train(tmp_path, job)[1:]]).returncode == -signal.SIGKILL
    resumed = sst_ray.train(**job)
    assert stages(resumed, reused=True) == (["baseline/fit", "baseline/evaluate"] if moment == "labelling" else [])
    assert sorted(labelled_keys(job, resumed)) == sorted(set(labelled_keys(job | {"out": tmp_path / "whole"}, whole)))
    torch.testing.assert_close(weights(job["out"]), weights(tmp_path / "whole"), rtol=0, atol=0)
    assert not list(job["out"].glob("stages/*/.*"))


@on_ray
@pytest.mark.long
def test_a_killed_driver_takes_its_workers_along_and_leaves_no_lock(tmp_path):
    job = toy_job(tmp_path, inline=False, supervised={"steps": 150, "batch": 8}, checkpoint_every=0.2)
    with running(*train(tmp_path, job)) as driver:
        wait_for(lambda: list(job["out"].glob("stages/*/checkpoint.safetensors")))
        family = psutil.Process(driver.pid).children(recursive=True)
        driver.kill()
        wait_for(lambda: not any("RayTrainWorker" in _title(process) for process in family), 30)
        for process in psutil.wait_procs(family, timeout=0)[1]:  # Ray's agents take minutes to notice
            with contextlib.suppress(psutil.NoSuchProcess):
                process.kill()
    assert sst_ray.train(**job | {"inline": True})["status"] == "done"


def in_s3(tmp_path, fs, **changes):
    job = toy_job(tmp_path, feed_memory_mb=1, checkpoint_every=1, **changes)
    fs.put(str(tmp_path / "stream"), "bucket/stream", recursive=True)
    return job | {"unlabeled": "s3://bucket/stream", "out": "s3://bucket/run"}


def test_a_run_rides_out_a_store_that_is_down_for_30_seconds_and_then_unreliable(tmp_path, s3):
    fs, environment, relay = s3
    job = in_s3(tmp_path, fs, pretrain={"steps": 150, "batch": 16, "lr": 0.01})
    relay.trouble = 0.05
    with running(*train(tmp_path, job), env=environment) as driver:
        wait_for(lambda: b"round-1/label" in fs.cat("bucket/run/summary.json"))
        relay.down = True
        time.sleep(30)
        assert driver.poll() is None
        relay.down = False
        assert driver.wait(200) == 0
    summary = json.loads(fs.cat("bucket/run/summary.json"))
    assert relay.troubled >= 5 and summary["skipped"] == 0 and summary["final"]["metrics"]["accuracy"] > 0.9
    labels = stage_folder("bucket/run", summary, "round-1/label") / "labels"
    keys = pq.read_table(str(labels), filesystem=fs)["key"].to_pylist()
    assert len(keys) == len(set(keys)) == 63


def test_the_lock_in_s3_has_one_holder_at_a_time(s3, monkeypatch):
    fs = s3[0]
    monkeypatch.setattr(storage, "filesystem", lambda url: (fs, url.removeprefix("s3://")))
    with sole_use("s3://bucket/run"), pytest.raises(sst_ray.InputError, match="Another command"):
        sole_use("s3://bucket/run").__enter__()
    with sole_use("s3://bucket/run"):
        assert fs.exists("bucket/run/lock/2")


def test_a_store_that_stays_down_stops_the_run_which_then_resumes(tmp_path, s3):
    fs, environment, relay = s3
    job = in_s3(tmp_path, fs)
    impatient = """if True:
        import sys
        from sst_ray import cli, locks, retries
        retries.PATIENCE_SECONDS, locks._EXPIRY_SECONDS = 2, 1
        sys.exit(cli.main())"""
    command = sys.executable, "-c", impatient, *train(tmp_path, job)[1:]
    with running(*command, env=environment | {"AWS_MAX_ATTEMPTS": "1"}, stderr=subprocess.PIPE, text=True) as driver:
        assert any(line.startswith("baseline/evaluate") for line in driver.stderr)
        relay.down = True
        told = driver.stderr.read()
        assert driver.wait() == 1
    assert "does not answer" in told and "the same command resumes" in told and "Traceback" not in told
    relay.down = False
    subprocess.run(command, env=environment, check=True)
    assert "baseline/fit" in stages(json.loads(fs.cat("bucket/run/summary.json")), reused=True)


@pytest.mark.parametrize("fault", ["truncated", "gone"])
def test_a_shard_that_is_damaged_in_mid_run_is_listed_and_the_rest_is_used(tmp_path, monkeypatch, fault):
    job, shard = toy_job(tmp_path), tmp_path / "stream" / "red-2.tar"
    replace = os.replace

    def damage_once_the_baseline_is_there(old, new):
        replace(old, new)
        if new.endswith("record.json"):
            monkeypatch.undo()
            shard.unlink() if fault == "gone" else os.truncate(shard, 5000)

    monkeypatch.setattr(os, "replace", damage_once_the_baseline_is_there)
    summary = sst_ray.train(**job)
    with open(job["out"] / "skipped.csv", newline="") as file:
        skipped = {row["key"]: row["cause"] for row in csv.DictReader(file)}
    assert len(skipped) > 15 and all(key.startswith("red-2.tar/") for key in skipped)
    cause = "gone" if fault == "gone" else "shorter than when it was listed"
    assert set(skipped.values()) == {f"the file is {cause}"}
    assert next(stage for stage in summary["stages"] if stage["name"] == "round-1/label")["images"] == 63 - len(skipped)


def test_a_full_disk_stops_the_run_which_then_resumes(tmp_path):
    """The system refuses files over a size that models stay under and checkpoints do not."""
    job = toy_job(tmp_path, supervised={"steps": 1, "batch": 8}, checkpoint_every=0.001)
    sst_ray.train(**job | {"out": tmp_path / "whole"})
    room = 2 * (tmp_path / "whole/model/model.safetensors").stat().st_size
    limited = subprocess.run(
        train(tmp_path, job),
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (room, room)),
        capture_output=True,
        text=True,
    )
    assert limited.returncode == 1 and "no room to write" in limited.stderr and "Traceback" not in limited.stderr
    assert "round-1/label" in stages(sst_ray.train(**job), reused=True)
    torch.testing.assert_close(weights(job["out"]), weights(tmp_path / "whole"), rtol=0, atol=0)


@on_ray
def test_large_shards_are_indexed_on_ray_once_for_all_runs(tmp_path, monkeypatch):
    job = toy_job(tmp_path, inline=False, index=tmp_path / "index")
    monkeypatch.setattr(contents, "WORTH_SPREADING_BYTES", 0)
    monkeypatch.setattr(contents.Group, "_index", lambda *_: pytest.fail("the driver read a shard"))
    settings = train_settings(job)
    inputs = read_inputs(settings, Sources(settings, settings.index), Display())
    assert len(inputs.stream[0].rows) == 63
    assert sst_ray.train(**job | {"inline": True})["status"] == "done"
    assert not (job["out"] / "index").exists()


@pytest.mark.usefixtures("weed")
def test_a_public_bucket_needs_no_credentials(tmp_path):
    with s3_server(tmp_path / "weed", public=True) as (fs, environment, _):
        fs.put(str(class_tars(tmp_path / "stream", 2, 0)), "bucket/stream", recursive=True)
        nobody = {name: environment[name] for name in ("PATH", "AWS_ENDPOINT_URL")}
        nobody |= {"HOME": str(tmp_path), "AWS_EC2_METADATA_DISABLED": "true"}
        found = subprocess.check_output([COMMAND, "check", "s3://bucket/stream", "--json"], env=nobody)
    assert json.loads(found)["images"] == 6
