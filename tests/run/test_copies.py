"""Copies of test and validation images stay out of training, and other images stay in."""

import csv
import shutil

import numpy as np
import pytest
from PIL import Image, ImageDraw
from toy_masks import pixel_job
from toys import class_folders, continual_job, toy_job

import sst_ray
from sst_ray.data.images.copy_detection import CopyDetector
from sst_ray.data.images.load import CentreSquare, Signed, load, read_signatures
from sst_ray.data.sources.source import list_source

# The file's ending, and what is done to the image before it is saved with that quality.
COPIES = {
    "95.jpg": (95, lambda image: image),
    "75.jpg": (75, lambda image: image),
    "half.png": (0, lambda image: image.resize((image.width // 2, image.height // 2))),
    "square.jpg": (90, lambda image: image.resize((min(image.size),) * 2, Image.Resampling.BILINEAR)),
}


def write_copies(images, folder):
    folder.mkdir(parents=True, exist_ok=True)
    for number, image in enumerate(images):
        for ending, (quality, change) in COPIES.items():
            change(image).save(folder / f"copy-{number}-{ending}", quality=quality)
    return folder


def write(images, folder, ending="png"):
    folder.mkdir()
    for number, image in enumerate(images):
        image.save(folder / f"{number:04}.{ending}")
    return folder


def known(source):
    return CopyDetector(read_signatures(list_source(str(source)).rows)[0])


def signatures(source, frame=32):
    return load(list_source(str(source)).rows, Signed(frame)).signatures


def strip(random):
    """All have one texture, and differ in a mark at the end."""
    texture = np.random.default_rng(0).normal(150, 25, (16, 80)).astype(np.uint8)
    image, corner = Image.fromarray(texture).resize((320, 64)).convert("RGB"), random.integers((262, 2), (292, 36))
    colour = tuple(random.integers(0, 256, 3).tolist())
    ImageDraw.Draw(image).ellipse([*corner, *corner + random.integers(12, 26, 2)], colour)
    return image


def character(random):
    image = Image.new("L", (96, 96), 255)
    ImageDraw.Draw(image).line(random.integers(20, 76, 8).tolist(), 0, 2)
    return image


def water(random):
    return Image.fromarray((random.normal(0, 3, (64, 64, 1)) + random.normal((40, 60, 90), 1)).astype(np.uint8))


def photo(random):
    """Large enough to be decoded at a smaller scale, which does not divide its sides."""
    return Image.fromarray(random.integers(0, 256, (30, 40, 3), np.uint8)).resize((413, 291))


@pytest.mark.parametrize(("draw", "count"), [(strip, 200), (character, 200), (water, 200), (photo, 20)])
def test_copies_are_found_and_other_images_are_not(tmp_path, draw, count):
    random = np.random.default_rng(0)
    tests, others = ([draw(random) for _ in range(count)] for _ in range(2))
    index = known(write(tests, tmp_path / "test", "jpg" if draw is photo else "png"))
    assert index.among(signatures(write_copies(tests[:25], tmp_path / "copies"), CentreSquare(32))).mean() >= 0.99
    assert not index.among(signatures(write(others, tmp_path / "others"))).any()


def test_satellite_tiles(sample_data, tmp_path):
    test = sample_data / "eurosat/test"
    plain = [file for file in sorted(test.glob("*/*")) if file.parent.name.lower().startswith(("sea", "forest"))]
    index, copies = known(test), write_copies(map(Image.open, plain), tmp_path)
    assert len(plain) == 400 and index.among(signatures(copies)).mean() >= 0.99
    assert index.among(signatures(sample_data / "eurosat/unlabeled")).mean() < 0.001


def test_the_same_file_is_found_among_frames_that_differ_only_in_noise(tmp_path):
    random = np.random.default_rng(0)
    scene = np.asarray(photo(random)) // 2
    frames = write(
        [Image.fromarray(scene + random.integers(0, 2, scene.shape, np.uint8)) for _ in range(12)],
        tmp_path / "a",
        "jpg",
    )
    assert known(frames).among(signatures(frames, 224)).all()


def test_a_signature_changes_no_pixel_and_an_unreadable_file_is_no_copy(tmp_path):
    folder = write([photo(np.random.default_rng(0))], tmp_path / "photos", "jpg")
    (folder / "broken.jpg").write_bytes(b"\xff\xd8\xff")
    rows = list_source(str(folder)).rows
    assert np.array_equal(load(rows, Signed(16)).pixels, load(rows, 16).pixels)
    assert known(folder).among(signatures(folder, 16)).tolist() == [
        key != "broken.jpg" for key in rows["key"].to_pylist()
    ]
    assert not CopyDetector(read_signatures(rows)[0][:0]).among(signatures(folder)).any()


def causes(job):
    with open(job["out"] / "skipped.csv", encoding="utf-8-sig") as file:
        return {row["key"]: row["cause"] for row in csv.DictReader(file)}


def plant(folder, test, number):
    """Puts a photo among the test images and its copies in the folder. Returns their names."""
    image = photo(np.random.default_rng(number))
    image.save(test / "red" / f"photo-{number}.png")
    write_copies([image], folder)
    return {f"copy-0-{ending}" for ending in COPIES}


@pytest.mark.parametrize(
    "inline", [True, pytest.param(False, marks=[pytest.mark.long, pytest.mark.xdist_group("ray")])]
)
def test_copies_stay_out_of_the_labels_and_the_stream(tmp_path, inline):
    job = toy_job(tmp_path, inline=inline, val=class_folders(tmp_path / "val", (2, 2, 2), 7))
    job["unlabeled"].append(class_folders(tmp_path / "loose", (1, 1, 1), 8))
    expected = {f"red/{name}": "a copy of an image in --val" for name in plant(job["labeled"] / "red", job["val"], 0)}
    names = plant(tmp_path / "loose/blue", job["test"], 1)
    summary = sst_ray.train(**job)
    assert causes(job) == expected | {f"blue/{name}": "a copy of an image in --test" for name in names}
    assert summary["judged_on"] == "test"


def test_copies_stay_out_of_a_pixel_tasks_stream(tmp_path):
    job = pixel_job(tmp_path, "segment")
    folder = write_copies([Image.open(next((job["test"] / "images").iterdir()))], tmp_path / "copies")
    write([photo(np.random.default_rng(seed)) for seed in range(8)], folder / "others")
    one_step = {"steps": 1, "batch": 4}
    sst_ray.train(**job | {"unlabeled": [folder], "preset": "soft", "supervised": one_step, "pretrain": one_step})
    assert causes(job) == {f"copy-0-{ending}": "a copy of an image in --test" for ending in COPIES}


def test_a_run_of_format_1_keeps_its_verdict_on_labelled_images(tmp_path):
    """Format 1 took images with the same centre for copies, and its finished stages were trained without them."""
    job = toy_job(tmp_path, unlabeled=[])
    for seed, role in enumerate(("labeled", "test")):
        strip(np.random.default_rng(seed)).save(job[role] / "red/strip.png")
    sst_ray.train(**job)
    assert not causes(job)
    (job["out"] / "run.json").unlink()
    for _ in range(2):  # before and after it is marked as such
        sst_ray.train(**job)
        assert list(causes(job)) == ["red/strip.png"]


def test_copies_stay_out_of_the_tasks_and_the_probe(tmp_path):
    job = continual_job(tmp_path)
    names = plant(job["data"] / "red", job["probe_test"], 0)
    sst_ray.continual(**job)
    assert causes(job) == {f"red/{name}": "a copy of an image in the test set of probe" for name in names}


def saved_again(source, folder):
    for file in source.glob("*/*"):
        (folder / file.parent.name).mkdir(parents=True, exist_ok=True)
        Image.open(file).save(folder / file.parent.name / f"other-{file.stem}.bmp")
    return folder


@pytest.mark.parametrize("command", ["train", "continual"])
def test_validation_images_are_no_independent_test(tmp_path, command):
    job, prefix = (toy_job(tmp_path), "") if command == "train" else (continual_job(tmp_path), "probe_")
    test = job[f"{prefix}test"]
    val = saved_again(test, tmp_path / "val") if command == "train" else test
    summary = getattr(sst_ray, command)(**job, **{f"{prefix}val": val})
    assert summary["judged_on"] == "val"
    assert any("no independent test" in note for note in summary["notes"])


def test_images_in_both_leave_the_set_that_can_spare_them(tmp_path):
    job = toy_job(tmp_path, val=class_folders(tmp_path / "val", (1, 1, 1), 7), unlabeled=[])
    shutil.copy(job["test"] / "red/0.png", job["val"] / "red/shared.png")
    summary = sst_ray.train(**job)
    assert causes(job) == {"red/shared.png": "a copy of an image in --test"}
    assert (summary["judged_on"], summary["final"]["metrics"]["images"]) == ("test", 11)

    for file in job["val"].glob("*/0.png"):
        file.unlink()
    summary = sst_ray.train(**job)
    assert causes(job) == {"red/0.png": "a copy of an image in --val"}
    assert (summary["judged_on"], summary["final"]["metrics"]["images"]) == ("test", 10)
    assert any("left out of the test" in note for note in summary["notes"])
