"""A new task is one class and one entry in the registry. This one gives an image every class that it shows."""

import csv
import itertools

import numpy as np
import onnxruntime
import pyarrow as pa
import pytest
import torch.nn.functional as F
from PIL import Image
from sklearn.metrics import f1_score
from toys import COLOURS, toy_job

import sst_ray
from sst_ray.cli import main
from sst_ray.data.options import ReadOptions
from sst_ray.evaluation.bootstrap import AdditiveMetrics, BootstrapEvaluation
from sst_ray.evaluation.scales import Scale
from sst_ray.tasks.image_task import ImageTask
from sst_ray.tasks.registry import TASKS, TaskEntry
from sst_ray.tasks.targets import dense_scores, with_top_scores


class MultiLabel(ImageTask, AdditiveMetrics):
    def classes_in(self, label):
        return label.split()

    def with_targets(self, rows):
        return with_top_scores(rows, self._multi_hot(rows), len(self.classes))

    def targets(self, scores, smoothing):
        return scores + smoothing * (0.5 - scores)

    def losses(self, outputs, targets):
        return F.binary_cross_entropy_with_logits(outputs, targets, reduction="none").sum(1)

    def scores(self, logits):
        return logits.sigmoid()

    def labels(self, scores):
        names = [" ".join(itertools.compress(self.classes, row > 0.5)) for row in scores]
        return pa.array(names), np.maximum(scores, 1 - scores).min(1)

    def evaluation(self, predictions, rows):
        given, truth = dense_scores(predictions, len(self.classes)) > 0.5, self._multi_hot(rows)
        return BootstrapEvaluation(self, np.stack([2 * given * truth, given + truth], 1).sum(2))

    def main_metric(self, sums):
        return sums[..., 0] / sums[..., 1]

    def _multi_hot(self, rows):
        return np.stack([np.isin(self.classes, label.split()) for label in rows["label"].to_pylist()]).astype(float)


ENTRY = TaskEntry(f"{__name__}:MultiLabel", Scale("micro_f1", "Micro F1"))


def striped(folder, count, seed):
    """Images with stripes of one colour or two, and a list that names those. Gives the labels by key."""
    folder.mkdir()
    random, labels = np.random.default_rng(seed), {}
    pairs = itertools.cycle(itertools.combinations_with_replacement(COLOURS, 2))
    for number, pair in enumerate(itertools.islice(pairs, count)):
        stripes = np.array([COLOURS[name] for name in pair * 2]).repeat(4, 0)
        pixels = stripes + np.kron(random.normal(0, 12, (4, 4, 3)), np.ones((4, 4, 1)))
        Image.fromarray(pixels.clip(0, 255).astype(np.uint8)).save(folder / f"{number}.png")
        labels[f"{number}.png"] = " ".join(sorted(set(pair)))
    (folder / "labels.csv").write_text("\n".join(["image,colours", *map(",".join, labels.items())]))
    return labels


def test_a_registered_task_trains_predicts_evaluates_and_exports(tmp_path, monkeypatch, capsys):
    striped(tmp_path / "few", 18, 0), striped(tmp_path / "many", 48, 1)
    truth, test = striped(tmp_path / "new", 18, 2), tmp_path / "new"
    schedule = {"steps": 40, "batch": 12, "lr": 0.01, "augment": {"least_area": 1}}
    sources = {"labeled": tmp_path / "few", "unlabeled": [tmp_path / "many"], "test": test}
    job = toy_job(tmp_path, task="multilabel", **sources, supervised=schedule, pretrain=schedule)
    job["read"] = {"label_column": "colours"}  # or the reader refuses a label that looks like several
    with pytest.raises(sst_ray.InputError, match="'multilabel' is not a task"):
        sst_ray.train(**job)

    monkeypatch.setitem(TASKS, "multilabel", ENTRY)
    with pytest.raises(sst_ray.InputError, match="give --preset soft"):
        sst_ray.train(**sources, out=job["out"], task="multilabel")
    summary = sst_ray.train(**job)
    assert summary["final"]["name"] == "round-1" and summary["final"]["metrics"]["micro_f1"] > 0.9
    assert "Micro F1" in (job["out"] / "report.html").read_text()

    sst_ray.predict(job["out"], test, tmp_path / "found.csv")
    with open(tmp_path / "found.csv", newline="") as file:
        found = {row["key"]: row["label"] for row in csv.DictReader(file)}
    assert found["1.png"] == truth["1.png"] == "blue green"
    model = sst_ray.load(job["out"])
    loaded = model.predict(test / "1.png", top=3)
    assert model.classes == list(COLOURS) and loaded["label"] == "blue green" and sum(loaded["top"].values()) > 1.5

    hot = ([[name in labels[key] for name in COLOURS] for key in truth] for labels in (truth, found))
    metrics = sst_ray.evaluate(job["out"], test, read=ReadOptions(**job["read"]))
    assert metrics["micro_f1"] == pytest.approx(f1_score(*hot, average="micro"))
    assert main(["eval", str(job["out"]), str(test), "--set", "read.label_column=colours"]) == 0
    assert "Micro F1" in capsys.readouterr().out

    session = onnxruntime.InferenceSession(sst_ray.export(job["out"], "onnx", tmp_path / "model.onnx"))
    scores = session.run(["scores"], {"images": np.asarray(Image.open(test / "1.png"))[None]})[0][0]
    assert dict(zip(COLOURS, scores, strict=True)) == pytest.approx(loaded["top"], abs=1e-3)

    monkeypatch.delitem(TASKS, "multilabel")
    with pytest.raises(sst_ray.InputError, match="from a later version"):
        sst_ray.predict(job["out"], test, tmp_path / "other.csv")
