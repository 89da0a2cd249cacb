"""Stored models, photos and finished runs."""

import shutil

import pytest
from made_outputs import KINDS, make_model, photo
from PIL import ExifTags, Image

import sst_ray


@pytest.fixture(scope="session")
def models(tmp_path_factory):
    return {kind: make_model(tmp_path_factory.mktemp(kind), **fields) for kind, fields in KINDS.items()}


@pytest.fixture(scope="session")
def photos(tmp_path_factory):
    folder = tmp_path_factory.mktemp("photos")
    sizes = {"wide.jpg": (641, 427), "tall.png": (150, 333), "small.jpg": (31, 20), "strip.png": (500, 41)}
    for seed, (name, size) in enumerate(sizes.items()):
        photo(*size, seed).save(folder / name)
    sideways = Image.Exif()
    sideways[ExifTags.Base.Orientation] = 6
    photo(400, 301, 7).save(folder / "turned.jpg", exif=sideways)
    photo(120, 90, 8).convert("L").save(folder / "grey.png")
    return sorted(folder.iterdir())


@pytest.fixture(scope="session")
def trained(tmp_path_factory):
    """A finished run of each recipe, on classes whose names are markup and a formula."""
    data = tmp_path_factory.mktemp("trained")
    for start, (part, count) in enumerate({"labeled": 6, "test": 4, "unlabeled": 20}.items()):
        for channel, name in enumerate(["<script>", "=1+1", "café"]):
            (data / part / name).mkdir(parents=True)
            for number in range(count):
                planes = list(photo(40, 32, [start, channel, number]).split())
                shown = 1 if (part, channel, number) == ("labeled", 0, 0) else channel  # one label is wrong
                planes[shown] = planes[shown].point(lambda value: 200 + value // 5)
                Image.merge("RGB", planes).save(data / part / name / f"{number}.png")
    (data / "labeled/café/<img src=x>.png").write_bytes(b"no image")
    common = {part: data / part for part in ("labeled", "unlabeled", "test")} | {"inline": True, "time": "60s"}
    steps = {"supervised.steps": 2, "pretrain.steps": 2, "supervised.batch": 8, "pretrain.batch": 8}
    sst_ray.train(
        out=data / "soft", preset="soft", init="scratch", model="test_resnet", price=3600, set=steps, **common
    )
    sst_ray.train(out=data / "auto", init=data / "soft", set={"auto.student": "none"}, **common)
    return data


@pytest.fixture
def soft_run(trained, tmp_path):
    return shutil.copytree(trained / "soft", tmp_path / "soft")


@pytest.fixture
def auto_run(trained, tmp_path):
    return shutil.copytree(trained / "auto", tmp_path / "auto")
