"""Commands replace only what sst-ray wrote, on disk and in S3."""

import io
import json

import numpy as np
import pytest
from PIL import Image, PngImagePlugin
from toys import class_folders, settings_file, toy_job

import sst_ray
from sst_ray import storage
from sst_ray.api import export, predict
from sst_ray.cli import main
from sst_ray.data.images.encoding import Encoding
from sst_ray.models.spec import ModelSpec
from sst_ray.models.store import save_model


@pytest.fixture(scope="module")
def made(tmp_path_factory):
    root, spec = tmp_path_factory.mktemp("made"), ModelSpec.of("test_resnet", "scratch")
    description = spec.describe(["blue", "green", "red"], 32)
    save_model(spec.build(description, 0), str(root / "classifier"))
    pixelwise = {"task": "segment", "encoding": Encoding(kind="grey", values=[0, 1, 2]), "label_shape": (32, 32)}
    save_model(spec.build(description.model_copy(update=pixelwise), 0), str(root / "segmenter"))
    class_folders(root / "photos", (1, 1, 1), 0)
    return root


def edited_map(content):
    """As by an editor that keeps the notes."""
    picture, notes = Image.open(io.BytesIO(content)), PngImagePlugin.PngInfo()
    for name, text in picture.text.items():
        notes.add_text(name, text)
    Image.fromarray((np.array(picture) + 1) % 3).save(png := io.BytesIO(), "PNG", pnginfo=notes)
    return png.getvalue()


@pytest.mark.parametrize(
    ("command", "out", "file"),
    [
        ("predict {made}/classifier {made}/photos", "labels.csv", "labels.csv"),
        ("predict {made}/classifier {made}/photos", "labels.parquet", "labels.parquet"),
        ("predict {made}/classifier {made}/photos", "folder", "folder/predictions.csv"),
        ("predict {made}/segmenter {made}/photos", "maps", "maps/red/0.png"),
        ("export {made}/classifier --format timm", "m.safetensors", "m.safetensors"),
    ],
)
def test_outputs_replace_only_themselves(made, place, capsys, monkeypatch, command, out, file):
    command, file = [*command.format(made=made).split(), "--out", f"{place}/{out}"], f"{place}/{file}"

    def is_kept(content):
        storage.write_bytes(file, content)
        with monkeypatch.context() as patch:
            patch.setattr(predict, "apply_model", lambda *_, **__: pytest.fail("the work was started"))
            patch.setattr(export, "load_model", lambda _: pytest.fail("the work was started"))
            status = main(command)
        return status == 2 and "--overwrite" in capsys.readouterr().err and storage.read_bytes(file) == content

    assert is_kept(b"key,label,score\nred/0.png,mine,1\n")
    assert main([*command, "--overwrite"]) == main(command) == 0
    written = storage.read_bytes(file)
    assert b"mine" not in written
    assert is_kept(edited_map(written) if out == "maps" else written + b"new.png,red,1\n")


def test_a_file_that_is_edited_while_predict_works_is_kept(made, tmp_path, monkeypatch):
    out, apply = tmp_path / "labels.csv", predict.apply_model
    out.touch()  # an empty file has nothing to lose
    sst_ray.predict(made / "classifier", made / "photos", out)
    monkeypatch.setattr(predict, "apply_model", lambda *given, **named: out.write_text("x") and apply(*given, **named))
    with pytest.raises(sst_ray.InputError, match="has been changed since"):
        sst_ray.predict(made / "classifier", made / "photos", out)
    assert out.read_text() == "x"


def test_not_even_overwrite_replaces_the_images_that_are_read(made):
    with pytest.raises(sst_ray.InputError, match="is part of the source"):
        sst_ray.predict(made / "segmenter", made / "photos", made / "photos", overwrite=True)


def test_a_classifier_refuses_tiles(made, tmp_path):
    with pytest.raises(sst_ray.InputError, match="--tile is for pixel tasks"):
        sst_ray.predict(made / "classifier", made / "photos", tmp_path / "labels.csv", tile=True)


@pytest.mark.parametrize(
    "files",
    [
        {"index/notes.txt": "", "model/model.json": "{}"},
        {"streams/a.mp4": "", "trials/1.txt": "", "config.yaml": "mine: 1"},
        {"skipped.csv": "mine"},
        {"run.json": '{"format": 1}', "summary.json": "[]"},
        {"summary.json": "not JSON"},
    ],
    ids=["index", "streams", "one file", "another tool's", "not JSON"],
)
def test_no_command_takes_over_a_users_folder(tmp_path, place, capsys, files):
    out, job = f"{place}/project", toy_job(tmp_path)
    for name, text in files.items():
        storage.write_bytes(f"{out}/{name}", text.encode())
    names = storage.names_in(out)
    sweep = settings_file(tmp_path / "sweep.yaml", {"command": "train", "settings": job, "space": {"size": [16, 32]}})
    train = f"train --config {settings_file(tmp_path / 'job.yaml', job)}"
    for command in (train, f"continual --task {job['test']}", f"sweep {sweep}", f"pack {job['test']}", "demo"):
        assert main([*command.split(), "--out", out]) == 2
        assert "Name a new" in capsys.readouterr().err
        assert storage.names_in(out) == names


def test_a_refused_command_leaves_a_folder_that_the_next_one_takes(tmp_path):
    job = toy_job(tmp_path)
    with pytest.raises(sst_ray.InputError, match="does not exist"):
        sst_ray.train(**job | {"labeled": tmp_path / "absent"})
    assert not job["out"].exists()
    job["out"].mkdir()
    (job["out"] / ".gitkeep").touch()
    with pytest.raises(sst_ray.InputError, match="does not exist"):
        sst_ray.train(**job | {"unlabeled": [*job["unlabeled"], tmp_path / "absent"]})
    assert (job["out"] / "index").exists()
    assert sst_ray.train(**job)["status"] == "done"

    (tmp_path / "page.html").write_text("mine")
    with pytest.raises(sst_ray.InputError, match="--overwrite"):
        sst_ray.report(job["out"], out=tmp_path / "page.html")
    with pytest.raises(sst_ray.InputError, match="holds a `train` run"):
        sst_ray.continual(task=job["test"], out=job["out"])
    (job["out"] / "run.json").write_text(json.dumps({"format": 99, "defaults": {}}))
    with pytest.raises(sst_ray.InputError, match="later version"):
        sst_ray.train(**job)
