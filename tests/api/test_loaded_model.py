import functools
import http.server
import itertools
import shutil
import threading

import numpy as np
import pyarrow.parquet as pq
import pytest
import torch
from made_outputs import CLASSES, KINDS, documented_program, make_model, photo, run_python
from PIL import Image

import sst_ray
from sst_ray.data.options import ReadOptions


@pytest.fixture(scope="module")
def model(models):
    return sst_ray.load(models["stem"], precision="fp32")


def same(expected):
    return pytest.approx(expected["top"], abs=1e-4)


@pytest.mark.parametrize("kind", KINDS)
def test_gives_what_the_command_gives(kind, models, photos, tmp_path):
    sst_ray.predict(models[kind], photos[0].parent, tmp_path / "out.parquet")
    written = pq.read_table(tmp_path / "out.parquet").to_pydict()
    found = sst_ray.load(models[kind]).predict(photos)
    assert [each["label"] for each in found] == written["label"]
    assert [each["score"] for each in found] == pytest.approx(written["score"], abs=1e-6)


def test_every_form_of_an_image_scores_the_same(model, tmp_path):
    image = photo(90, 61, 0)
    image.save(path := tmp_path / "a.png")
    pixels = np.array(image)
    tensor = torch.tensor(pixels).permute(2, 0, 1)
    forms = [
        *(str(path), path.as_uri(), path.read_bytes(), bytearray(path.read_bytes()), image, image.convert("RGBA")),
        *(pixels, pixels / 255, pixels.astype(np.float32), pixels.astype(int), pixels.astype(np.uint16) * 257),
        *(pixels.transpose(2, 0, 1), np.array(image.convert("RGBA")), np.array(image.convert("RGBA")) / 255),
        *(tensor, (tensor / 255).requires_grad_(), tensor.bfloat16(), torch.tensor(pixels)),
    ]
    expected = model.predict(path, top=3)
    for form in forms:
        assert model.predict(form, top=3)["top"] == same(expected)
    for many in (forms, iter(forms), np.stack([pixels] * 3), tensor[None], np.array([str(path)] * 2)):
        assert {each["label"] for each in model.predict(many)} == {expected["label"]}
    grey = image.convert("L")
    for form in (np.array(grey), np.array(grey) / 255, torch.tensor(np.array(grey))[None]):
        assert model.predict(form, top=3)["top"] == same(model.predict(grey, top=3))


def test_reads_a_web_address(model, photos):
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=photos[0].parent)
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        found = model.predict(f"http://127.0.0.1:{server.server_port}/{photos[0].name}")
        server.shutdown()
    assert found == model.predict(photos[0])


def test_a_pil_image_is_turned_upright_and_left_as_it_was(model, photos):
    path = photos[0].with_name("turned.jpg")
    with Image.open(path) as image:
        assert model.predict(image) == model.predict(sst_ray.read_image(path))
        assert image.size == (400, 301)


def test_top_classes_and_embeddings(model, photos):
    found = model.predict(photos[0], top=10, embeddings=True)
    assert model.classes == CLASSES == sorted(found["top"])
    assert list(found["top"].values()) == sorted(found["top"].values(), reverse=True)
    assert sum(found["top"].values()) == pytest.approx(1)
    assert found["embedding"].shape == (96,)
    assert model.predict(photos[0]) == {
        "label": found["label"],
        "score": found["score"],
        "unknown": False,
        "top": {found["label"]: found["score"]},
    }
    assert model.predict([]) == []


def test_an_endless_stream_is_read_a_batch_at_a_time(model):
    taken = itertools.count()
    next(model.predict_each(np.zeros((8, 8, 3), np.uint8) for _ in taken))
    assert next(taken) <= 256


def test_a_value_range_admits_signed_pixels(model, models, tmp_path):
    pixels = np.array(photo(40, 30, 0))
    signed = ReadOptions(value_range=(-1, 1))
    trained_so = make_model(tmp_path, **KINDS["stem"], decoding=signed.decoding())
    for loaded in (sst_ray.load(models["stem"], "fp32", signed), sst_ray.load(trained_so, "fp32")):
        assert loaded.predict(pixels / 127.5 - 1) == model.predict(pixels)


@pytest.mark.parametrize(
    ("images", "message"),
    [
        ("missing.jpg", "missing.jpg cannot be read"),
        (".", "is a folder"),
        (__file__, "test_loaded_model.py: not an image"),
        ([np.zeros((8, 8)), b"text"], "Image 1: not an image"),
        (None, "NoneType is not an image"),
        (np.zeros((7, 8, 9)), r"shape is \(7, 8, 9\)"),
        (np.zeros((0, 8, 3)), r"shape is \(0, 8, 3\)"),
        (torch.linspace(-2, 2, 192).view(3, 8, 8), "as if normalised"),
    ],
)
def test_bad_images_are_named(model, images, message):
    with pytest.raises(sst_ray.InputError, match=message):
        model.predict(images)


def test_bad_options_are_named(model, models, photos):
    with pytest.raises(sst_ray.InputError, match="precision 'half'"):
        sst_ray.load(models["stem"], "half")
    with pytest.raises(sst_ray.InputError, match="top=0"):
        model.predict(photos[0], top=0)


def test_the_documented_program_and_the_command_need_no_ray(models, photos, tmp_path):
    shutil.copytree(models["stem"], tmp_path / "runs/pets/model")
    shutil.copy(photos[-1], tmp_path / "photo.jpg")
    command = "from sst_ray.cli import main; sys.exit(main('predict runs/pets photo.jpg --out one.csv'.split()))"
    printed = run_python(documented_program("load") + command, without=["ray"], cwd=tmp_path)
    assert "[(96,), (96,)]" in printed
    assert "photo.jpg," in (tmp_path / "one.csv").read_text()


def test_help_needs_neither_ray_nor_torch():
    printed = run_python("from sst_ray.cli import main; main(['--help'])", without=["ray", "torch", "numpy"])
    assert "export" in printed
