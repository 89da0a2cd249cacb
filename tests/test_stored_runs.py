"""Runs that earlier releases stored, from tests/stored/, open whole."""

import json
import shutil
import tarfile
from pathlib import Path

import filelock
import numpy as np
import pytest

import sst_ray
from sst_ray.config.schedule import Augment, Schedule
from sst_ray.engine.predictor import Outputs
from sst_ray.keys import keyed
from tests.stored.write_runs import class_folders, home, jobs, outputs, run

pytestmark = pytest.mark.xdist_group("stored runs")  # each archive opens in one place
ARCHIVES = sorted(Path(__file__).parent.glob("stored/*.tar.xz"))


@pytest.fixture(params=ARCHIVES, ids=lambda archive: archive.name.partition(".")[0])
def root(request):
    folder = home(request.param)
    with filelock.FileLock(f"{folder}.lock"):
        shutil.rmtree(folder, ignore_errors=True)
        with tarfile.open(request.param) as archive:
            archive.extractall(folder, filter="data")
        yield folder
        shutil.rmtree(folder)


def stored_summary(root, name):
    return json.loads((root / "runs" / name / "summary.json").read_text())


def records(folder):
    return {path: path.stat().st_mtime_ns for path in folder.glob("stages/*/record.json")}


@pytest.mark.parametrize("name", ["classes", "auto", "masks", "continual", "sweep"])
def test_predict_eval_export_and_report_give_what_they_gave(root, name, tmp_path):
    expected, found = json.loads((root / "expected.json").read_text())[name], outputs(root, name, tmp_path)
    assert found["predict"] == expected["predict"]
    for key in {"scores", "onnx"} & expected.keys():
        np.testing.assert_allclose(found[key], expected[key], atol=1e-3)
    assert found.get("timm") == pytest.approx(expected.get("timm"), abs=1e-4)
    for key, value in expected["eval"].items():
        assert found["eval"][key] == pytest.approx(value, abs=1e-3)
    assert [line for line in expected["report"] if line not in found["report"]] == []


@pytest.mark.parametrize("name", ["classes", "auto", "masks", "continual", "sweep"])
def test_the_same_command_computes_nothing(root, name):
    folder, before = root / "runs" / name, stored_summary(root, name)
    finished, weights = records(folder), (folder / "model/model.safetensors").read_bytes()
    summary = run(name, jobs(root)[name])
    assert records(folder) == finished
    assert summary["final"]["key"] == before["final"]["key"]
    assert [trial["name"] for trial in summary.get("trials", [])] == [t["name"] for t in before.get("trials", [])]
    assert (folder / "model/model.safetensors").read_bytes() == weights


@pytest.mark.parametrize("name", ["classes", "auto", "masks", "continual"])
def test_a_run_is_extended_as_it_was_started(root, name, tmp_path):
    job, before = jobs(root)[name], stored_summary(root, name)
    framing = json.loads((root / "runs" / name / "model/model.json").read_text()).get("framing", "centre")
    for source in job.get("task", []) if name == "continual" else []:
        shutil.rmtree(source)
    job["task" if name == "continual" else "unlabeled"].append(class_folders(tmp_path / "march", 8, 20))
    summary = run(name, job | ({"time": "25s"} if name == "auto" else {}))
    computed = {stage["name"] for stage in summary["stages"] if not stage["reused"]}
    computed -= {"start/probe", "task-1/probe", "task-2/probe"}  # these now score the new task's classes too
    assert computed and not computed & {stage["name"] for stage in before["stages"]}
    assert json.loads((root / "runs" / name / "model/model.json").read_text()).get("framing", "centre") == framing
    assert sst_ray.load(job["out"]).classes


def test_a_field_that_is_added_enters_a_key_only_where_it_is_set():
    class LaterAugment(Augment):
        blur: float = 0

    class Later(Schedule):
        clip: float | None = None
        augment: LaterAugment = LaterAugment()

    assert keyed(Later()) == keyed(Schedule())
    assert keyed(Later(clip=1)) != keyed(Later()) != keyed(Later(augment={"blur": 1}))


def test_every_output_of_a_prediction_is_in_its_key():
    assert len({str(Outputs()._replace(**{name: 7}).identity) for name in Outputs._fields}) == len(Outputs._fields)
