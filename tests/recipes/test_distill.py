"""`distill`, from the default teacher at a small size to a tiny network."""

import shutil

import pytest
from toys import class_folders, class_tars, continual_job, stages, toy_job

import sst_ray
from sst_ray.cli import main
from sst_ray.planning import students

pytestmark = pytest.mark.xdist_group("distill")
STUDENT = {"model": "test_resnet", "init": "scratch", "inline": True, "time": "30m"}


@pytest.fixture(scope="module")
def teacher(tmp_path_factory):
    job = toy_job(tmp_path_factory.mktemp("teacher"))
    job = {key: job[key] for key in ("labeled", "unlabeled", "test", "out")}
    sst_ray.train(**job, inline=True, auto={"teacher_size": 56, "student": "none"})
    return job["out"]


@pytest.fixture(autouse=True)
def short_schedules(monkeypatch):
    monkeypatch.setattr(students, "_SCRATCH", students._SCRATCH._replace(label_epochs=2))
    monkeypatch.setattr(students, "_LEAST_LABEL_IMAGES", 0)
    monkeypatch.setattr(students, "_STREAM_EPOCHS", 40)


def test_the_runs_own_labels_teach_a_small_network(teacher, tmp_path):
    summary = sst_ray.distill(teacher, out=tmp_path / "small", **STUDENT)
    computed = stages(summary, reused=False)
    assert "round-1/screen" in computed and "round-1/label" not in computed
    assert (summary["final"]["architecture"], summary["teacher"]["size"]) == ("test_resnet", 56)
    assert summary["final"]["metrics"]["accuracy"] >= summary["teacher"]["metrics"]["accuracy"] - 0.1
    assert summary["agreement"] > 0.8 and "Teacher" in (tmp_path / "small/report.html").read_text()
    assert stages(sst_ray.distill(teacher, out=tmp_path / "small", **STUDENT), reused=False) == []
    assert sst_ray.load(tmp_path / "small").classes == sst_ray.load(teacher).classes


def test_other_images_are_labelled_by_the_teacher_without_copies_of_the_test_set(teacher, tmp_path):
    stream, test = class_folders(tmp_path / "stream", (15, 15, 15), 11), class_folders(tmp_path / "test", (4, 4, 4), 12)
    shutil.copy(min(test.glob("red/*")), stream / "red/copy.png")
    summary = sst_ray.distill(teacher, unlabeled=stream, test=test, out=tmp_path / "small", **STUDENT)
    assert "round-1/label" in stages(summary, reused=False)
    assert "red/copy.png,a copy" in (tmp_path / "small/skipped.csv").read_text()
    later = sst_ray.distill(
        teacher, unlabeled=[stream, class_tars(tmp_path / "later", 5, 13)], test=test, out=tmp_path / "small", **STUDENT
    )
    assert "round-1/pretrain" in stages(later, reused=True) and "round-2/pretrain" in stages(later, reused=False)


def test_a_student_that_is_short_of_time_says_how_much_would_do(teacher, tmp_path, monkeypatch):
    fit = students.Schedules._fit
    monkeypatch.setattr(
        students.Schedules,
        "_fit",
        lambda *given: (plan := fit(*given)).but(schedule=plan.schedule.but(steps=1, lr=1e-9)),
    )
    notes = " ".join(sst_ray.distill(teacher, out=tmp_path / "small", **STUDENT)["notes"])
    assert "Time was the limit" in notes and "--time 3" in notes and "Nothing learned" not in notes


def test_the_command_estimates_and_refuses(teacher, tmp_path, capsys):
    assert main(["distill", str(teacher), "--out", str(tmp_path / "small"), "--time", "5m", "--dry-run"]) == 0
    assert "round-1/pretrain" in capsys.readouterr().out and not (tmp_path / "small").exists()
    other = class_folders(tmp_path / "other", (3, 3, 3), 1)
    (other / "red").rename(other / "pink")
    sst_ray.continual(**(backbone := continual_job(tmp_path / "backbone")))
    for arguments, cause in (
        ([teacher, "--out", teacher], "inside"),
        ([tmp_path, "--out", tmp_path / "a"], "holds no run"),
        ([backbone["out"], "--out", tmp_path / "b"], "only those can be distilled"),
        ([teacher, "--labeled", other, "--set=test=null", "--out", tmp_path / "c"], "differ in their classes"),
    ):
        assert main(["distill", *map(str, arguments), "--inline"]) == 2
        assert cause in capsys.readouterr().err
