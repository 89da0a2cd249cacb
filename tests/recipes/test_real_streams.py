"""Runs on streams that hold other things, the index of embeddings, and the `unknown` column."""

import csv
import json
import shutil

import numpy as np
import onnxruntime
import pyarrow.parquet as pq
import pytest
from toys import class_folders, class_tars, stages, toy_job

import sst_ray
from sst_ray.engine.predictor import Predictor
from sst_ray.methods.embeddings import stream, stream_head
from sst_ray.planning import pretrained
from sst_ray.reporting.summary import Summary

QUICK = {"inline": True, "precision": "fp32", "auto": {"teacher_size": 56, "student": "none"}}


@pytest.fixture
def job(tmp_path):
    return {
        key: value for key, value in toy_job(tmp_path).items() if key in ("labeled", "unlabeled", "test", "out")
    } | QUICK


@pytest.fixture
def embedded(monkeypatch):
    """The keys of the images that go through a model."""
    keys, call = [], Predictor.__call__

    def counted(self, rows, *rest):
        keys.extend(rows["key"].to_pylist())
        return call(self, rows, *rest)

    monkeypatch.setattr(Predictor, "__call__", counted)
    return keys


def test_new_labels_embed_only_themselves_and_replace_the_model_at_once(job, tmp_path, embedded, monkeypatch):
    first = sst_ray.train(**job)
    added = class_folders(tmp_path / "added", (1, 1, 1), 9)
    write, delivered = Summary.write, []

    def watched(self, **changes):
        content = write(self, **changes)
        delivered.append((content["status"], json.loads((job["out"] / "summary.json").read_text())["final"]["key"]))
        return content

    monkeypatch.setattr(Summary, "write", watched)
    embedded.clear()
    second = sst_ray.train(**job | {"labeled": [job["labeled"], added]})
    assert len(embedded) == 3 and "round-1/label" in stages(second, reused=True)
    assert second["final"]["key"] != first["final"]["key"] and ("running", second["final"]["key"]) in delivered


def test_runs_share_an_index_and_outlive_it(job, tmp_path, embedded):
    job["index"] = tmp_path / "index"
    first = sst_ray.train(**job)
    assert not any(str(tmp_path).encode() in file.read_bytes() for file in job["index"].glob("embeddings/**/*.*"))
    embedded.clear()
    other = sst_ray.train(**job | {"out": tmp_path / "other", "seed": 5})
    assert not embedded and other["final"]["metrics"]["accuracy"] == first["final"]["metrics"]["accuracy"]
    shutil.rmtree(job["index"])
    assert sst_ray.train(**job)["final"]["key"] == first["final"]["key"]


def test_an_edited_image_and_another_teacher_are_embedded_again(job, tmp_path, embedded):
    job["unlabeled"] = [class_folders(tmp_path / "loose", (10, 10, 10), 30)]
    sst_ray.train(**job)
    edited, *others = sorted(job["unlabeled"][0].glob("*/*"))
    edited.write_bytes(others[-1].read_bytes())
    others[0].write_bytes(b"no image")
    embedded.clear()
    assert sst_ray.train(**job)["skipped"] == 1 and len(embedded) == 2
    sst_ray.train(**job | {"auto": {"teacher_size": 42, "student": "none"}})
    assert len(embedded) > 32


def test_a_stream_of_many_blocks_is_refitted_on_ray_data(job, tmp_path, monkeypatch):
    monkeypatch.setattr(stream_head, "BLOCK_IMAGES", 160)
    monkeypatch.setattr(stream, "PART_IMAGES", 100)
    job["unlabeled"] = [class_tars(tmp_path / name, 60, seed) for seed, name in enumerate("abc", 20)]
    summary = sst_ray.train(**job | {"inline": False})
    labels = pq.read_table(folder := job["out"] / summary["pseudo_labels"])
    assert len(list(folder.iterdir())) > 1 and not (folder.parent / "scratch").exists()
    assert len(labels) + summary.get("left_out", {"images": 0})["images"] == summary["stream"]["images"]
    assert np.mean([row["label"] in row["key"] for row in labels.to_pylist()]) > 0.95


@pytest.fixture(scope="module")
def screened(tmp_path_factory, sample_data):
    """1,000 satellite tiles among 3,000 photos, with time to see only the candidates at the larger input."""
    out, eurosat = tmp_path_factory.mktemp("screened") / "run", sample_data / "eurosat"
    photos = sorted(sample_data.glob("imagenet-small/*.tar"))[::5][:38]

    def two_sizes(now):
        return pretrained.probes_at(
            now.job,
            pretrained.smallest_backbone(now.job, pretrained.backbone_spec(now.job.train)).but(size=28),
            70,
            False,
        )

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(pretrained, "_new_probes", two_sizes)
        patch.setattr("sst_ray.recipes.classify.pretrained._COSTLY_SIZE_MARGIN", 1000)  # so that the small one screens
        sources = [
            eurosat / "unlabeled/pool-0000.tar",
            f"{photos[0].parent}/{{{','.join(each.name for each in photos)}}}",
        ]
        options = {"inline": True, "precision": "fp32", "time": "1h", "auto": {"student": "none"}}
        summary = sst_ray.train(
            labeled=eurosat / "labeled-0", test=eurosat / "labeled-1", unlabeled=sources, out=out, **options
        )
    return out, summary


@pytest.mark.xdist_group("screened")
def test_only_candidates_get_the_larger_input_and_the_rest_are_listed(screened):
    out, summary = screened
    images = {stage["name"]: stage["images"] for stage in summary["stages"]}
    assert 850 < images["round-3/label"] < 2500 and summary["final"]["size"] == 70
    assert summary["final"]["metrics"]["accuracy"] > summary["baseline"]["metrics"]["accuracy"]
    used = pq.read_table(out / summary["pseudo_labels"])["key"].to_pylist()
    left_out = [key for path in summary["left_out"]["lists"] for key in pq.read_table(out / path)["key"].to_pylist()]
    assert len({*used, *left_out}) == len(used) + len(left_out) == summary["stream"]["images"]
    assert len(left_out) == summary["left_out"]["images"] and sum(key.startswith("n0") for key in used) < 20


@pytest.mark.xdist_group("screened")
def test_the_report_shows_groups_of_what_was_left_out(screened, chromium):
    sst_ray.report(screened[0])
    shown = chromium(
        screened[0],
        "return [...page.querySelectorAll('#left-out tbody tr')].map(row => row.querySelectorAll('img').length)",
    )
    assert len(shown) == 8 and min(shown) > 0


@pytest.mark.xdist_group("screened")
def test_images_of_no_class_are_flagged_everywhere(screened, sample_data, tmp_path):
    def predicted(source):
        sst_ray.predict(screened[0], source, tmp_path / "found.csv", overwrite=True)
        with open(tmp_path / "found.csv", newline="") as file:
            return [(row["unknown"] == "true", float(row["score"])) for row in csv.DictReader(file)]

    own, other = (np.array(predicted(sample_data / name)) for name in ("eurosat/labeled-2", "imagenet-photos"))
    assert own[:, 0].mean() <= 0.05 and other[:, 0].mean() >= 0.9
    assert other[other[:, 0] > 0, 1].max() <= 0.05 < own[own[:, 0] == 0, 1].min()

    images = [min(sample_data.glob("eurosat/labeled-0/Forest/*")), min(sample_data.glob("tiles/test/crack/*"))]
    assert [each["unknown"] for each in sst_ray.load(screened[0]).predict(images)] == [False, True]
    sst_ray.export(screened[0], "onnx", tmp_path / "model.onnx")
    session = onnxruntime.InferenceSession(tmp_path / "model.onnx")
    assert [session.run(["unknown"], {"images": sst_ray.read_image(each)[None]})[0][0] for each in images] == [
        False,
        True,
    ]
