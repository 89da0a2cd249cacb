"""Bad input exits 2 with its cause and remedy, and Ray is never started."""

import os
import subprocess
import sys

import pytest
from toys import class_folders, toy_job

from sst_ray.cli import main
from sst_ray.errors import InputError
from sst_ray.runtime import start
from sst_ray.runtime.layout import plan_layout

CASES = {
    "--labeled {root}/missing": "missing does not exist",
    "--unlabeled {root}/empty": "holds no images",
    "--unlabeled {root}/garbled": "mostly unreadable",
    "--labeled {root}/one-class": "has one class",
    "--labeled {root}/labeled/red": "has no labels",
    "--test {root}/labeled": "cannot be judged on what it was trained on",
    "--labeled {root}/two-classes --test {root}/test": "such as 'red'",
    "--set sede=3": "Unknown setting `sede`. Did you mean `seed`?",
    "--set pretrain.lr=-1": "Setting `pretrain.lr`",
    "--set rounds.0.images=1000": "asks for 1000 images, but its source has 63",
    "--set rounds.0.model=resnet81": "Unknown model 'resnet81'",
    "--model resnet18.nonsense": "Unknown model",
    "--preset auto --set rounds.0.images=5": "Use --preset soft",
    "--preset papr": "Setting `preset`",
    "--time soon": "write it as 90s, 10m or 12h",
    "--max-cost 3": "needs --price",
    "--init {root}/weights.pth": "is a pickle",
    "--init {root}/absent.safetensors": "cannot be loaded",
    "--config {root}/absent.yaml": "cannot be read",
    "--out {root}/stream/run": "inside the source",
    "--out {root}/project": "is not a run",
    "--out {root}/project/model/notes.txt": "is a file",
    "--out {root}/project/model/notes.txt/run": "Name a place that you can write to",
    "--test {root}/test --test {root}/labeled": "--test takes one value",
    "--seed 0 --seed 1": "--seed takes one value",
    "--set seed=1 --set seed=2": "--set seed is undone",
    "--set auto.teacher=dinov2-base": "`auto.teacher` has no effect",
    "--out s3://me:hunter2@bucket/run": "holds a password",
}


def command(root, flags=(), **more):
    toy_job(root)
    usual = {"labeled": f"{root}/labeled", "unlabeled": f"{root}/stream", "out": f"{root}/run", **more}
    return ["train", *(f"--{key}={value}" for key, value in usual.items() if f"--{key}" not in flags), *flags]


@pytest.mark.parametrize(("flags", "message"), CASES.items())
def test_bad_input(tmp_path, capsys, monkeypatch, flags, message):
    monkeypatch.setattr(start, "connect", lambda *_: pytest.fail("Ray was started"))
    (tmp_path / "empty").mkdir()
    (tmp_path / "garbled").mkdir()
    (tmp_path / "garbled" / "0.jpg").write_bytes(b"not a picture")
    (tmp_path / "project" / "model").mkdir(parents=True)
    (tmp_path / "project" / "model" / "notes.txt").touch()
    class_folders(tmp_path / "one-class", (3, 0, 0), 5)
    class_folders(tmp_path / "two-classes", (3, 3, 0), 6)
    usual = {"preset": "soft", "init": "scratch", "model": "test_resnet"}
    assert main(command(tmp_path, flags.format(root=tmp_path).split(), **usual)) == 2
    output = capsys.readouterr()
    assert message in output.err
    assert "hunter2" not in output.err
    assert output.out == ""


def test_weights_that_cannot_be_downloaded(tmp_path):
    code = f"import sys, sst_ray.cli; print(sst_ray.cli.main({command(tmp_path)}), 'ray' in sys.modules)"
    offline = {**os.environ, "HF_HUB_OFFLINE": "1", "HF_HUB_CACHE": str(tmp_path / "hub")}
    result = subprocess.run([sys.executable, "-c", code], env=offline, capture_output=True, text=True, check=True)
    assert result.stdout.split() == ["2", "False"]
    assert "cannot be downloaded" in result.stderr
    assert "--init scratch" in result.stderr


def test_requests_that_a_cluster_can_never_meet():
    with pytest.raises(InputError, match="needs 3 CPUs, but the cluster has 2"):
        plan_layout([{"CPU": 2}], 3, local=True)
    with pytest.raises(InputError, match="needs 8 GPUs, but the cluster has 4"):
        plan_layout([{"CPU": 4}, {"CPU": 32, "GPU": 4}], 8, local=False)


@pytest.mark.parametrize(("cores", "workers"), [(1, 1), (2, 1), (2, 2), (3, 2), (8, 3), (64, 1)])
def test_workers_leave_room_for_decoding(cores, workers):
    layout = plan_layout([{"CPU": cores}], workers, local=True)
    assert workers * layout.cpus_each <= cores / 4
    assert cores - workers < workers * layout.threads_each <= cores
