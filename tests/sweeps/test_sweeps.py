"""Sweeps on a real Ray, and the parts that need none: files, search, stopping, prices and estimates."""

import csv
import json
import os
import re
import shutil
import signal
import subprocess
import sys
import time
from functools import partial
from pathlib import Path

import fsspec
import pytest
import torch
from ray.tune import ExperimentAnalysis, ResultGrid
from ray.tune.experiment import Trial
from toys import class_folders, continual_job, settings_file, toy_job, weights

import sst_ray
from benchmarks.scale.store import wait_for
from sst_ray import locks
from sst_ray.cli import main
from sst_ray.config.resolve import read_settings
from sst_ray.config.sweep import sweep_settings
from sst_ray.recipes.command import sole_use
from sst_ray.reporting.cost import CostTracker
from sst_ray.run.migration import mark_format
from sst_ray.sweeps.scheduler import MedianByMilestone
from sst_ray.sweeps.search import Draws, known_points, param_space, point_of

JOBS = Path(__file__).parents[2] / "jobs"
WEAK = {"supervised.lr": 1e-9, "pretrain.lr": 1e-9}
SECRET = "a-secret-for-no-store"


def sweep_file(root, space, command="train", job=None, **more):
    job = job or (toy_job if command == "train" else continual_job)(root)
    return settings_file(root / "sweep.yaml", {"command": command, "settings": job, "space": space, **more})


def sweep_command(file, *flags):
    return [sys.executable, "-m", "sst_ray", "sweep", file, *flags]


def two_rounds(root):
    job = toy_job(root, rounds=[{"images": 30}, {"images": 30}], val=class_folders(root / "val", (8, 8, 8), 6))
    return job | {"pretrain": {"steps": 8, "batch": 16, "lr": 0.01}}


def results_of(run):
    """As docs/sweeps.md opens them."""
    return {result.config["case"]: result for result in ResultGrid(ExperimentAnalysis(str(run / "tune")))}


@pytest.fixture(scope="module")
def swept(tmp_path_factory):
    """Killed once, then resumed. Two good trials end before the first weak one starts."""
    root = tmp_path_factory.mktemp("swept")
    cases = {
        "<script>": {},
        "explodes": {"pretrain": {"lr": 1e30, "optimizer": "sgd"}},
        "=1+1": {"pretrain.steps": 6},
        "twin": {},
        "weak": WEAK,
        "weak, with one round": WEAK | {"rounds": [{"images": 30}]},
    }
    file = sweep_file(root, {"case": {"cases": cases}}, job=two_rounds(root), parallel=2)
    command, environment = sweep_command(file, "--price", "3600"), os.environ | {"AWS_SECRET_ACCESS_KEY": SECRET}
    with subprocess.Popen(command, env=environment) as first:
        ended = partial(root.glob, "run/trials/*/trial.json")
        wait_for(lambda: first.poll() is not None or any('"done"' in path.read_text() for path in ended()), 600)
        first.send_signal(signal.SIGTERM)
    assert first.returncode == 130
    done = [path.with_name("summary.json") for path in ended() if '"done"' in path.read_text()]
    finished = {path: path.stat().st_mtime_ns for path in [*done, *root.glob("run/stages/*/record.json")]}
    result = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=900)
    assert result.returncode == 0, result.stderr
    assert done and all(path.stat().st_mtime_ns == written for path, written in finished.items())
    return root / "run", json.loads((root / "run/summary.json").read_text()), result.stdout


@pytest.mark.xdist_group("ray")
def test_trials_share_stages_and_a_failure_is_recorded(swept):
    run, summary, printed = swept
    trials = {trial["params"]["case"]: trial for trial in summary["trials"]}
    assert [trial["status"] for trial in trials.values()] == ["done", "failed", "done", "done", "stopped", "done"]
    assert "no longer a number" in trials["explodes"]["error"]
    names = [stage["name"].partition("/")[2] for stage in summary["stages"]]
    assert names.count("baseline/fit") == 2 and names.count("round-2/pretrain") == 2
    assert trials["twin"]["alone_seconds"] > trials["twin"]["seconds"] > 0
    assert trials["twin"]["alone_cost_usd"] > trials["twin"]["cost_usd"]
    assert summary["cost_usd"] == pytest.approx(summary["seconds"], abs=0.1)
    assert summary["cost_usd"] > sum(trial["cost_usd"] for trial in trials.values())
    assert printed.splitlines()[-1] == f"Model: {run}/model"
    with open(run / "trials.csv", newline="") as file:
        assert [row["case"] for row in csv.DictReader(file)][:3] == ["<script>", "explodes", "'=1+1"]


@pytest.mark.xdist_group("ray")
def test_tunes_result_grid_holds_every_trials_parameters_and_metrics(swept):
    run, summary, _ = swept
    results = results_of(run)
    assert len(results) == 6 and all(result.config == {"seed": 0, "case": case} for case, result in results.items())
    assert "no longer a number" in str(results["explodes"].error)
    for trial in (trial for trial in summary["trials"] if trial["status"] == "done"):
        result = results[trial["params"]["case"]]
        expected = {key: trial[key] for key in ("check", "seconds", "cost_usd")}
        expected |= {"trial": trial["name"], "accuracy": trial["metrics"]["accuracy"], "progress": 1}
        assert {key: result.metrics[key] for key in expected} == expected
    assert list(results["<script>"].metrics_dataframe["progress"]) == [0.5, 1]
    assert {result.metrics["reused"] for result in results.values()} == {True, False}
    assert not [path for path in run.glob("tune/**/*.*") if path.is_file() and SECRET.encode() in path.read_bytes()]


def assert_stopped_halfway(run, case):
    trials = json.loads((run / "summary.json").read_text())["trials"]
    trial, reported = next(t for t in trials if t["params"]["case"] == case), results_of(run)[case].metrics
    assert (trial["status"], reported["progress"], reported["done"]) == ("stopped", 0.5, True)
    assert (trial["check"], trial["metrics"]["accuracy"]) == (reported["check"], reported["accuracy"])
    assert "behind the others 50%" in trial["error"]  # which it writes last, after it has released all that it held
    own = json.loads((run / "trials" / trial["name"] / "summary.json").read_text())
    assert own["status"] == "stopped"
    assert {stage["name"].partition("/")[0] for stage in own["stages"]} == {"baseline", "round-1"}


@pytest.mark.xdist_group("ray")
def test_the_scheduler_stops_a_weak_trial_which_keeps_its_metrics(swept):
    assert_stopped_halfway(swept[0], "weak")


@pytest.mark.long
@pytest.mark.xdist_group("ray")
def test_a_stopped_trial_with_two_workers_makes_room_for_the_next(swept):
    run = swept[0]
    sweep = read_settings(run.parent / "sweep.yaml")
    cases = sweep["space"]["case"]["cases"]
    del cases["explodes"]
    cases |= {name: WEAK | {"supervised.steps": steps} for steps, name in enumerate(["next", "last"], 2)}
    kept = shutil.copytree(run, run.with_name("kept"))
    file = settings_file(run.parent / "more.yaml", sweep)
    subprocess.run(sweep_command(file, "--workers", "2", "--out", kept), check=True, timeout=1200)
    assert_stopped_halfway(kept, "next")
    assert_stopped_halfway(kept, "last")
    assert not list(kept.glob("trials/*/ray/*"))  # a trainer's folder goes when its workers have ended


@pytest.mark.xdist_group("ray")
def test_the_best_trials_settings_make_the_sweeps_model_again(swept, tmp_path):
    run, summary, _ = swept
    assert summary["best"]["check"] == max(t["check"] for t in summary["trials"] if t["status"] == "done")
    sst_ray.train(config=run / "best.yaml", out=tmp_path / "again", inline=True)
    torch.testing.assert_close(weights(tmp_path / "again"), weights(run), rtol=1e-2, atol=1e-3)
    assert "(best)" in sst_ray.report(run) and "baseline" in sst_ray.report(run / "trials" / summary["best"]["name"])


@pytest.mark.xdist_group("ray")
def test_the_page_of_200_trials_is_small_and_sorts_in_a_browser(swept, tmp_path, chromium):
    run = shutil.copytree(swept[0], tmp_path / "run")
    many = [{**swept[1]["trials"][n % 4], "name": f"t{n}", "seconds": n * 37 % 200} for n in range(200)]
    (run / "summary.json").write_text(json.dumps(swept[1] | {"trials": many}))
    sst_ray.report(run)
    assert (run / "report.html").stat().st_size < 1e6
    found = chromium(
        run,
        """const heading = [...page.querySelectorAll('th')].find(cell => cell.textContent == 'Spent');
        heading.click();
        return {scripts: page.scripts.length, text: page.body.innerText,
          spent: [...page.querySelector('#trials tbody').rows].map(row =>
            +row.cells[heading.cellIndex].dataset.number)}""",
    )
    assert found["spent"] == list(range(199, -1, -1))
    assert found["scripts"] == 1 and "<script>" in found["text"]


@pytest.mark.xdist_group("ray")
def test_a_continual_trial_on_two_workers_equals_a_run_on_one(tmp_path):
    job = continual_job(tmp_path, schedule={"optimizer": "sgd", "lr": 0.002, "steps": 2, "batch": 7})
    sst_ray.continual(**{**job, "out": tmp_path / "one"})
    file = sweep_file(tmp_path, {"method": ["pfr"]}, "continual", job, search="optuna", samples=1)
    subprocess.run(sweep_command(file, "--workers", "2"), check=True, timeout=600)
    stages = json.loads((job["out"] / "summary.json").read_text())["stages"]
    fits = [stage for stage in stages if stage["name"].endswith("/fit")]
    assert [stage["device_seconds"] for stage in fits] == pytest.approx([2 * stage["seconds"] for stage in fits])
    one, two = ({k: v for k, v in weights(run).items() if "backbone" in k} for run in (tmp_path / "one", job["out"]))
    torch.testing.assert_close(two, one, rtol=1e-2, atol=1e-3)


@pytest.mark.parametrize(
    ("space", "more", "cause"),
    [
        ({}, {}, "`space`"),
        ({"seed": []}, {}, "space.seed"),
        ({"pretrain.lr": [0.1]}, {"serch": "random"}, "Did you mean `search`"),
        ({"pretrain.rl": [0.1]}, {}, "Unknown setting `pretrain.rl`"),
        ({"pretrain.lr": [0.1, -1]}, {}, "greater than 0"),
        ({"pretrain.lr": {"log_range": [0, 1]}}, {}, "above 0"),
        ({"pretrain.batch": {"range": [1, 64]}}, {}, "pretrain.batch"),
        ({"model": ["test_resnet", "resnet19"]}, {}, "Unknown model 'resnet19'"),
        ({"rounds.0.images": [10, 1000]}, {}, "asks for 1000 images"),
        ({"out": ["a"]}, {}, "whole sweep"),
        ({"seed": [0]}, {"time": "5s"}, "too small"),
    ],
)
def test_a_bad_sweep_exits_2_before_any_trial(tmp_path, capsys, space, more, cause):
    assert main(["sweep", str(sweep_file(tmp_path, space, **more))]) == 2
    assert cause in capsys.readouterr().err
    assert not (tmp_path / "run/trials").exists()


def test_grids_ranges_and_seeds(tmp_path):
    space = {"method": ["pfr", "fd"], "strength": {"log_range": ["1e-2", 100]}, "schedule.batch": {"range": [2, 4]}}
    settings = sweep_settings(sweep_file(tmp_path, space, "continual", seeds=[3, 4], samples=20), {})
    points = known_points(settings)
    assert points[0].params["strength"] == pytest.approx(1.567668)  # as release 0.1.0 drew it, whose sweeps must resume
    assert len(points) == 80 and sum(p.params["method"] == "fd" and p.seed == 4 for p in points) == 20
    assert [point.params for point in points[::2]] == [point.params for point in points[1::2]]
    assert 20 < sum(point.params["strength"] < 1 for point in points) < 60
    assert {settings.settings_at(point).schedule.batch for point in points} == {2, 3, 4}


@pytest.mark.parametrize("sign", [1, -1])
def test_optuna_homes_in_and_a_resumed_search_repeats_its_draws(tmp_path, sign):
    space = {"strength": {"range": [0.0, 10.0]}, "a/b": {"cases": {"a": {}}}, "schedule": [{"steps": 1}, {"steps": 2}]}
    settings = sweep_settings(sweep_file(tmp_path, space, "continual", search="optuna", samples=40), {})
    url, points = str(tmp_path / "draws.json"), []
    for stop in (2, 40):
        search, earlier, points = Draws(settings, sign, url), points, []
        search.set_search_properties(None, None, param_space(settings))
        for trial in map(str, range(stop)):
            points.append(point_of(settings, search.suggest(trial)))
            search.on_trial_complete(trial, {"check": -sign * abs(points[-1].params["strength"] - 7)})
        assert points[: len(earlier)] == earlier and known_points(settings, url) == points
    drawn = [point.params["strength"] for point in points]
    assert len(set(drawn)) == 40 and sum(abs(strength - 7) for strength in drawn[20:]) / 20 < 2  # at random, 2.9
    assert {settings.settings_at(point).schedule.steps for point in points} == {1, 2}


@pytest.mark.parametrize("sign", [1, -1])
@pytest.mark.parametrize(
    ("others", "changes", "decision"),
    [
        ([0.8, 0.8], {}, "STOP"),
        ([0.8], {}, "CONTINUE"),
        ([0.8, 0.6, 0.6], {}, "CONTINUE"),
        ([0.8, 0.8], {"check_error": 0.11}, "CONTINUE"),
        ([0.8, 0.8], {"progress": 0.6}, "CONTINUE"),
        ([0.8, 0.8], {"seed": 1}, "CONTINUE"),
        ([0.8, 0.8], {"reused": True}, "CONTINUE"),
    ],
)
def test_a_trial_stops_only_if_clearly_behind_others_of_its_seed_at_the_same_point(others, changes, decision, sign):
    scheduler = MedianByMilestone(sign)

    def report(score, seed=0, **changes):
        result = {"progress": 0.5, "check": sign * score, "check_error": 0.02, "reused": False} | changes
        return scheduler.on_trial_result(None, Trial("trial", config={"seed": seed}, stub=True), result)

    for score in others:
        report(score)
    assert report(0.7, **changes) == decision


def test_two_commands_cannot_share_a_folder(tmp_path):
    job = toy_job(tmp_path)
    mark_format(str(job["out"]))
    with sole_use(str(job["out"])), pytest.raises(sst_ray.InputError, match="Another command"):
        sst_ray.train(**job)


def test_a_lease_holds_while_its_holder_lives_and_no_longer(monkeypatch):
    monkeypatch.setattr(locks, "_BEAT_SECONDS", 0.05)
    monkeypatch.setattr(locks, "_EXPIRY_SECONDS", 2)
    with sole_use("memory://leased"), pytest.raises(sst_ray.InputError), sole_use("memory://leased"):
        pass
    with sole_use("memory://leased"):
        pass
    fsspec.filesystem("memory").pipe_file("/leased/lock/3", b"of a killed process")
    start = time.time()
    with sole_use("memory://leased"):
        assert time.time() - start > 1.5


def test_prices_by_node_follow_the_cluster_and_none_is_invented():
    nodes = [("head", False), (None, True)]
    meter = CostTracker(None, {"head": 1, "gpu": 5})
    meter.attach(1, lambda: nodes)
    nodes.append((None, True))
    assert meter.account(3600, {})["cost_usd"] == 6
    totals = meter.account(7200, {"seconds": 10, "cost_usd": 2, "device_hours": 1})
    assert totals == {"seconds": 7210, "cost_usd": 19, "device_hours": 3}
    assert CostTracker(None, {}).account(60, {})["cost_usd"] is None
    with pytest.raises(sst_ray.InputError, match="no price for the cluster's cpu nodes"):
        meter.attach(1, lambda: [(None, False)])


@pytest.mark.parametrize(("name", "hours"), [("streaming", 193.03), ("no-streaming", 486.96)])
def test_a_dry_run_reproduces_the_papers_hours(name, hours, capsys):
    assert main(["train", "--config", str(JOBS / f"cost/{name}.yaml"), "--dry-run"]) == 0
    found = re.search(r"Training on the stream: ([\d.]+) h and \$([\d,.]+\d)", capsys.readouterr().out)
    assert (float(found[1]), float(found[2].replace(",", ""))) == pytest.approx((hours, 5 * hours), rel=1e-3)


def test_a_dry_run_measures_every_kind_of_job_and_writes_nothing(tmp_path):
    job = toy_job(tmp_path)
    short, long = (sst_ray.train(**job, dry_run=True, set={"pretrain.steps": steps}) for steps in (10, 10**5))
    assert [stage["name"] for stage in short["stages"]][1:4] == ["baseline/fit", "baseline/evaluate", "round-1/label"]
    assert long["seconds"] > 10 * short["seconds"] and short["cost_usd"] is None
    assert 55 < sst_ray.train(**job, dry_run=True, time="60s", set={"pretrain.steps": 10**5})["seconds"] <= 60
    estimate = sst_ray.sweep(sweep_file(tmp_path, {"method": ["pfr", "ewc"]}, "continual"), dry_run=True)
    names = [stage["name"].rpartition(" ")[2] for stage in estimate["stages"]]
    assert (names.count("task-1/fit"), names.count("task-2/fit")) == (1, 2)
    assert not job["out"].exists()
