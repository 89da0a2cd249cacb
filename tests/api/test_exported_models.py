import json
import shutil

import numpy as np
import onnxruntime
import pytest
import timm
import torch
from made_outputs import CLASSES, KINDS, documented_program, make_model, photo, run_python
from safetensors import safe_open

import sst_ray
from sst_ray.cli import main
from sst_ray.data.images.decode import to_square
from sst_ray.models.export_common import require_same_scores
from sst_ray.models.export_onnx import _to_square
from sst_ray.models.store import load_model

FILES = {"onnx": "pets.onnx", "timm": "pets.safetensors"}
ROUNDING = 0.03  # what a pixel's last bit can do to the scores of these touchy random models
# Runs the documented program in each folder, then its `predict` on each photo.
CHECKER = """
import json, os
program, folders, photos = json.loads(sys.argv[1])
found = []
for folder in folders:
    os.chdir(folder)
    exec(program, names := {})
    found.append([(label, scores.tolist()) for label, scores in map(names["predict"], photos)])
print(json.dumps(found))
"""


@pytest.fixture(scope="module")
def exported(models, photos, tmp_path_factory):
    folders = {kind: tmp_path_factory.mktemp(f"exported-{kind}") for kind in KINDS}
    for kind, folder in folders.items():
        shutil.copy(photos[-1], folder / "photo.jpg")
        for format, name in FILES.items():
            assert main(["export", str(models[kind]), "--format", format, "--out", str(folder / name)]) == 0
    return folders


def scores_of(predictions):
    return np.array([[each["top"][name] for name in CLASSES] for each in predictions])


@pytest.mark.parametrize(("heading", "barred"), [("ONNX", ["sst_ray", "torch"]), ("timm", ["sst_ray"])])
def test_the_documented_program_gives_the_products_predictions(heading, barred, exported, models, photos):
    job = json.dumps([documented_program(heading), list(exported.values()), photos], default=str)
    found = json.loads(run_python(CHECKER, job, without=barred).splitlines()[-1])
    for kind, results in zip(exported, found, strict=True):
        expected = sst_ray.load(models[kind], precision="fp32").predict(photos, top=3)
        labels, scores = zip(*results, strict=True)
        assert len(set(labels)) > 1
        np.testing.assert_allclose(scores, scores_of(expected), atol=ROUNDING, err_msg=kind)
        for label, own in zip(labels, expected, strict=True):
            assert own["top"][label] > own["score"] - ROUNDING


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(("count", "width", "height"), [(1, 77, 200), (5, 133, 90)])
def test_onnx_takes_any_batch_and_size(kind, count, width, height, exported, models):
    images = np.stack([photo(width, height, seed) for seed in range(count)])
    scores, embeddings, unknown = onnxruntime.InferenceSession(exported[kind] / "pets.onnx").run(
        None, {"images": images}
    )
    expected = sst_ray.load(models[kind], precision="fp32").predict(images, top=3, embeddings=True)
    np.testing.assert_allclose(scores, scores_of(expected), atol=ROUNDING)
    np.testing.assert_allclose(embeddings, [each["embedding"] for each in expected], atol=0.05)
    assert unknown.tolist() == [each["unknown"] for each in expected]


@pytest.mark.parametrize("shape", [(641, 427), (150, 333), (31, 20), (500, 41), (1, 9), (56, 56)])
@pytest.mark.parametrize("framing", ["whole", "centre"])
def test_the_graph_resizes_as_pillow_does(shape, framing):
    image = photo(*shape, 0)
    found = _to_square(torch.tensor(np.array(image))[None], 56, framing)[0].numpy()
    assert np.abs(found - to_square(image, 56, framing)).max() <= (shape != (56, 56))


@pytest.mark.parametrize("architecture", ["test_convnext", "test_vit", "deit_tiny_distilled_patch16_224"])
def test_timm_loads_a_plain_model_in_one_call(architecture, tmp_path):
    folder = make_model(tmp_path / "model", architecture=architecture, read_size=32, size=32)
    file = sst_ray.export(folder, "timm", tmp_path / "plain.safetensors")
    metadata, own = safe_open(file, "pt").metadata(), load_model(str(folder))
    network = timm.create_model(metadata["architecture"], checkpoint_path=file, **json.loads(metadata["arguments"]))
    inputs = torch.randn(2, 3, 32, 32)
    torch.testing.assert_close(network.eval()(inputs), own(inputs) / 1.7, atol=1e-3, rtol=1e-3)


def test_an_unfaithful_conversion_is_refused(models):
    with pytest.raises(sst_ray.RunError, match="scores are off by"):
        require_same_scores(
            load_model(str(models["stem"])), torch.nn.Softmax(1), lambda pixels: torch.full((3, 3), 1 / 3), ""
        )


@pytest.mark.parametrize(
    ("format", "out", "message"),
    [
        ("tflite", "m.tflite", "onnx or timm"),
        ("timm", "model.safetensors", "part of a stored model"),
        ("timm", "m.pth", "End it with .safetensors"),
        ("onnx", ".", "is a folder"),
        ("timm", "model.json/m.safetensors", "cannot be written"),
    ],
)
def test_bad_requests_leave_the_model_as_it_was(format, out, message, models):
    folder = models["stem"]
    before = {file: file.read_bytes() for file in folder.iterdir()}
    with pytest.raises(sst_ray.InputError, match=message):
        sst_ray.export(folder, format, folder / out)
    assert {file: file.read_bytes() for file in folder.iterdir()} == before
