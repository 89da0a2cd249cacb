"""Sweeps on a real Ray, and the parts that need none: files, search, stopping, prices and estimates."""

import csv
import json
import re
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import fsspec
import pytest
import torch
from toys import continual_job, settings_file, toy_job, weights

import sst_ray
from benchmarks.scale.store import wait_for
from sst_ray import locks
from sst_ray.cli import main
from sst_ray.config.sweep import sweep_settings
from sst_ray.recipes.session import sole_use
from sst_ray.reporting.meter import Meter
from sst_ray.run.context import TrialStopped
from sst_ray.sweeps.search import Search
from sst_ray.sweeps.trial import TrialContext

JOBS = Path(__file__).parents[2] / "jobs"


def sweep_file(root, space, command="train", job=None, **more):
    job = job or (toy_job if command == "train" else continual_job)(root)
    return settings_file(root / "sweep.yaml", {"command": command, "settings": job, "space": space, **more})


@pytest.fixture(scope="module")
def swept(tmp_path_factory):
    """Killed once, then resumed. Every trial has the same baseline and first labels."""
    root = tmp_path_factory.mktemp("swept")
    cases = {
        "<script>": {},
        "=1+1": {"pretrain.steps": 12},
        "explodes": {"pretrain": {"lr": 1e30, "optimizer": "sgd"}},
        "last": {"pretrain.steps": 6},
    }
    command = [
        sys.executable,
        "-m",
        "sst_ray",
        "sweep",
        sweep_file(root, {"case": {"cases": cases}}),
        "--price",
        "3600",
    ]
    with subprocess.Popen(command) as first:
        wait_for(lambda: first.poll() is not None or list(root.glob("run/trials/*/trial.json")), 240)
        first.send_signal(signal.SIGTERM)
    assert first.returncode == 130
    finished = {path: path.stat().st_mtime_ns for path in root.glob("run/stages/*/record.json")}
    result = subprocess.run(command, capture_output=True, text=True, timeout=600)
    assert result.returncode == 0, result.stderr
    assert finished and all(path.stat().st_mtime_ns == written for path, written in finished.items())
    return root / "run", json.loads((root / "run/summary.json").read_text()), result.stdout


@pytest.mark.xdist_group("ray")
def test_trials_share_stages_and_a_failure_is_recorded(swept):
    run, summary, printed = swept
    trials = {trial["params"]["case"]: trial for trial in summary["trials"]}
    assert [trial["status"] for trial in trials.values()] == ["done", "done", "failed", "done"]
    assert "no longer a number" in trials["explodes"]["error"]
    names = [stage["name"].partition("/")[2] for stage in summary["stages"]]
    assert names.count("baseline/fit") == names.count("round-1/label") == 1 and names.count("round-1/pretrain") == 3
    assert trials["last"]["alone_seconds"] > trials["last"]["seconds"] > 0
    assert trials["last"]["alone_cost_usd"] > trials["last"]["cost_usd"]
    assert summary["cost_usd"] == pytest.approx(summary["seconds"], abs=0.1)
    assert summary["cost_usd"] > sum(trial["cost_usd"] for trial in trials.values())
    assert printed.splitlines()[-1] == f"Model: {run}/model"
    with open(run / "trials.csv", newline="") as file:
        assert [row["case"] for row in csv.DictReader(file)][:2] == ["<script>", "'=1+1"]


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
    command = [sys.executable, "-m", "sst_ray", "sweep", sweep_file(tmp_path, {"method": ["pfr"]}, "continual", job)]
    subprocess.run([*command, "--workers", "2"], check=True, timeout=600)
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
    points = [point for _, point in Search(settings).points()]
    assert points == [point for _, point in Search(settings).points()]
    assert len(points) == 80 and sum(p.params["method"] == "fd" and p.seed == 4 for p in points) == 20
    assert 20 < sum(point.params["strength"] < 1 for point in points) < 60
    assert {settings.settings_at(point).schedule.batch for point in points} == {2, 3, 4}


def test_optuna_homes_in_and_a_resumed_search_repeats_its_draws(tmp_path):
    space = {"strength": {"range": [0.0, 10.0]}}
    settings = sweep_settings(sweep_file(tmp_path, space, "continual", search="optuna", samples=40), {})
    search, drawn = Search(settings, str(tmp_path / "draws.json")), []
    for number, point in search.points():
        drawn.append(point.params["strength"])
        search.tell(number, -abs(drawn[-1] - 7))
    assert sum(abs(strength - 7) for strength in drawn[20:]) / 20 < 2  # at random, 2.9
    assert [point.params["strength"] for _, point in Search(settings, str(tmp_path / "draws.json")).points()] == drawn


def test_a_trial_stops_only_if_clearly_behind_others_at_the_same_point(tmp_path):
    def reach(name, progress, value, sign=1):
        TrialContext(str(tmp_path), name=name, race=f"{tmp_path}/{sign}", sign=sign, driver_node="").milestone(
            progress, value, 0.02
        )

    for sign in (1, -1):
        reach("a", 0.5, 0.8, sign)
        reach("b", 0.5, 0.8, sign)
    reach("within its error", 0.5, 0.79)
    reach("elsewhere", 0.25, 0.1)
    reach("finished", 1, 0.1)
    reach("less is better", 0.5, 0.1, -1)
    with pytest.raises(TrialStopped):
        reach("behind", 0.5, 0.7)


def test_two_commands_cannot_share_a_folder(tmp_path):
    job = toy_job(tmp_path)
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
    meter = Meter(None, {"head": 1, "gpu": 5})
    meter.attach(1, lambda: nodes)
    nodes.append((None, True))
    assert meter.account(3600, {})["cost_usd"] == 6
    totals = meter.account(7200, {"seconds": 10, "cost_usd": 2, "device_hours": 1})
    assert totals == {"seconds": 7210, "cost_usd": 19, "device_hours": 3}
    assert Meter(None, {}).account(60, {})["cost_usd"] is None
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
    assert sst_ray.train(**job, dry_run=True, time="60s", set={"pretrain.steps": 10**5})["seconds"] == pytest.approx(60)
    estimate = sst_ray.sweep(sweep_file(tmp_path, {"method": ["pfr", "ewc"]}, "continual"), dry_run=True)
    names = [stage["name"].rpartition(" ")[2] for stage in estimate["stages"]]
    assert (names.count("task-1/fit"), names.count("task-2/fit")) == (1, 2)
    assert not job["out"].exists()
