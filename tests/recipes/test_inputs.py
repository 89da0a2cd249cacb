"""What `train` makes of its sources: whole images, several labelled sources, and no stream."""

import json

import numpy as np
import onnxruntime
import pytest
import torch
from PIL import Image
from toy_masks import pixel_job
from toys import class_folders, class_tars, stages, toy_job, weights

import sst_ray
from sst_ray.cli import main


def strips(folder, count, seed):
    """Grey strips of 160 x 32, whose class shows only at one end."""
    random = np.random.default_rng(seed)
    for name, end in (("left", slice(0, 32)), ("right", slice(128, 160))):
        (folder / name).mkdir(parents=True)
        for number in range(count):
            pixels = np.kron(random.normal(110, 25, (4, 20, 3)), np.ones((8, 8, 1)))
            pixels[:, end, int(name == "left")] += 120
            Image.fromarray(pixels.clip(0, 255).astype(np.uint8)).save(folder / name / f"{number}.png")
    return folder


def test_a_classifier_sees_the_ends_of_a_strip(tmp_path):
    sources = {name: strips(tmp_path / f"{name}s", 12, at) for at, name in enumerate(["labeled", "unlabeled", "test"])}
    job = toy_job(tmp_path, **sources, size=32)
    job["supervised"] = job["pretrain"] = {"steps": 30, "batch": 8, "lr": 0.01, "augment": {"least_area": 0.9}}
    assert sst_ray.train(**job)["final"]["metrics"]["accuracy"] == 1
    assert sst_ray.evaluate(job["out"], job["test"])["accuracy"] == 1
    files = sorted(job["test"].glob("*/*"))
    assert [each["label"] for each in sst_ray.load(job["out"]).predict(files)] == [file.parent.name for file in files]
    session = onnxruntime.InferenceSession(sst_ray.export(job["out"], "onnx", tmp_path / "strips.onnx"))
    scores = session.run(None, {"images": np.stack(list(map(sst_ray.read_image, files)))})[0]
    assert scores.argmax(1).tolist() == [0] * 12 + [1] * 12
    cropped = sst_ray.train(**job | {"framing": "centre", "out": tmp_path / "cropped"})
    assert cropped["final"]["metrics"]["accuracy"] < 0.8


def test_every_labelled_source_is_used_and_the_last_corrects_a_label(tmp_path, capsys):
    job = toy_job(tmp_path)
    more = class_folders(tmp_path / "more", (2, 2, 2), 8)  # the same keys as the first source's
    (tmp_path / "corrections.csv").write_text("image,label\nlabeled/red/0.png,pink\nlabeled/red/1.png,pink\n")
    flags = [f"--labeled={source}" for source in (job["labeled"], more, tmp_path / "corrections.csv")]
    flags += ["--inline", "--init=scratch", "--model=test_resnet", "--set=supervised.steps=2", f"--out={job['out']}"]
    assert main(["train", *flags]) == 0
    assert "18 labelled images in 4 classes" in capsys.readouterr().err
    assert (job["out"] / "skipped.csv").read_text().count("corrections.csv, whose label is used") == 2


@pytest.mark.parametrize(
    "kind", ["soft", "auto", *(pytest.param(k, marks=pytest.mark.long) for k in ("scratch", "masks"))]
)
def test_a_run_without_a_stream_delivers_its_baseline_and_can_be_given_one(tmp_path, kind):
    job = pixel_job(tmp_path, "segment") if kind == "masks" else toy_job(tmp_path)
    stream = job.pop("unlabeled")
    if kind == "auto":
        sst_ray.train(**job | {"out": tmp_path / "start"})
        job |= {"init": tmp_path / "start", "model": None, "auto": {"student": "none"}}
    if kind != "soft":
        job = {key: value for key, value in job.items() if key not in ("preset", "supervised", "pretrain")}
        job["time"] = "36s" if kind != "auto" else None
    first = sst_ray.train(**job)
    assert first["final"] == first["baseline"] and not [note for note in first["notes"] if "stream" in note]
    assert json.loads((job["out"] / "summary.json").read_text())["status"] == "done"
    if kind in ("soft", "auto"):
        second = sst_ray.train(**job, unlabeled=stream)
        assert stages(second, reused=True) == stages(first, reused=False) and "round-1/label" in stages(second, False)


def test_the_memory_for_images_does_not_change_the_model(tmp_path):
    job = toy_job(tmp_path, unlabeled=[class_tars(tmp_path / "long", 2100, 4)], pretrain={"steps": 4, "batch": 16})
    for name, megabytes in (("small", 2), ("large", 2048)):
        sst_ray.train(**job | {"out": tmp_path / name, "feed_memory_mb": megabytes})
    torch.testing.assert_close(weights(tmp_path / "small"), weights(tmp_path / "large"), rtol=0, atol=0)
