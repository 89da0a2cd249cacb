"""Segmentation and normals: labels as people have them, and whole runs."""

import io
import math
import shutil

import numpy as np
import pytest
from PIL import Image
from toy_masks import FACING, MASKS, description_of, labelled, pixel_job, scene
from toys import stages

import sst_ray
from sst_ray.cli import main
from sst_ray.config.resolve import train_settings
from sst_ray.data.images.encoding import IGNORED, Encoding, normals_as_bytes
from sst_ray.data.images.load import Canvas, load
from sst_ray.engine.loop import Loop
from sst_ray.models.spec import ModelSpec
from sst_ray.models.store import save_model
from sst_ray.recipes.pixels.task import read_inputs
from sst_ray.run.inputs import Sources


def inputs_of(root, **changes):
    settings = train_settings(
        {"labeled": root, "unlabeled": root, "out": root.parent / "run", "task": "segment", **changes}
    )
    return read_inputs(settings, Sources(settings, None))


def labels_of(inputs):
    pixels = load(inputs.labeled, Canvas(*inputs.shape, inputs.encoding)).pixels
    return dict(zip(inputs.labeled["key"].to_pylist(), pixels[..., 3:].squeeze(), strict=True))


@pytest.mark.parametrize("kind", MASKS)
def test_masks_read_alike_however_they_are_saved_and_are_written_back_so(tmp_path, kind):
    truths = labelled(tmp_path / "set", 4, 0, MASKS[kind])
    inputs = inputs_of(tmp_path / "set")
    np.testing.assert_equal(labels_of(inputs), truths)
    assert sum(len(segment.rows) for segment in inputs.stream) == 4  # masks are no part of a stream
    classes = truths["images/scan 2.1.jpg"]
    shown = "RGB" if kind != "16 bits" else "I"
    np.testing.assert_equal(
        *(np.asarray(image.convert(shown)) for image in (inputs.encoding.picture(classes), MASKS[kind](classes, 1)))
    )


def as_jpeg(image):
    image.save(encoded := io.BytesIO(), "JPEG")
    return Image.open(encoded)


@pytest.mark.parametrize(
    "resave", [lambda image: image, lambda image: image.convert("1"), lambda image: as_jpeg(image.rotate(1))]
)
def test_a_mask_of_0_and_255_has_a_foreground(tmp_path, resave):
    truths = labelled(
        tmp_path / "set", 3, 0, lambda classes, _: resave(Image.fromarray((classes == 1) * np.uint8(255)))
    )
    inputs = inputs_of(tmp_path / "set")
    assert inputs.classes == ["0", "255"]
    assert all((labels == (truths[key] == 1)).mean() > 0.95 for key, labels in labels_of(inputs).items())


def test_255_beside_numbered_classes_is_ignored_and_resizing_makes_no_new_values(tmp_path):
    labelled(tmp_path / "set", 2, 0, lambda classes, _: Image.fromarray(np.array([0, 2, 255], np.uint8)[classes]))
    inputs = inputs_of(tmp_path / "set")
    assert set(np.unique(load(inputs.labeled, Canvas(21, 77, inputs.encoding)).pixels[..., 3])) == {0, 2, IGNORED}
    assert inputs_of(tmp_path / "set", ignore_label=2).classes == ["0", "255"]


def test_voc_gives_its_listed_images_and_keeps_val_out_of_the_stream(tmp_path):
    root = tmp_path / "VOC2012"
    labelled(root, 6, 0, MASKS["palette"], "SegmentationClass")
    (root / "images").rename(root / "JPEGImages")
    for path in list(root.rglob("scan*")):
        path.rename(path.with_name(path.name.replace("scan 2.", "2007_")))
    (root / "SegmentationClass/2007_5.png").unlink()
    shutil.copytree(root / "SegmentationClass", root / "SegmentationObject")
    (root / "ImageSets/Segmentation").mkdir(parents=True)
    (root / "ImageSets/Segmentation/train.txt").write_text("2007_0\r\n2007_1\r\n2007_2\r\n")
    (root / "ImageSets/Segmentation/val.txt").write_text("2007_3\n2007_4\n")
    inputs = inputs_of(root)
    assert [len(rows) for rows in (inputs.labeled, inputs.val, inputs.stream[0].rows)] == [3, 2, 4]
    assert inputs_of(root, test=root).val is None


@pytest.mark.parametrize(
    "save",
    [
        lambda n: Image.fromarray(normals_as_bytes(n)),
        lambda n: n,
        lambda n: np.moveaxis(np.where(n.any(2, keepdims=True), 2 * n, np.nan), 2, 0),
    ],
)
def test_normals_read_alike_as_pictures_and_arrays(tmp_path, save):
    facing = FACING * [[0], [1], [1]]
    truths = labelled(tmp_path / "set", 2, 0, lambda classes, _: save(facing[classes]), "normals")
    for key, labels in labels_of(inputs_of(tmp_path / "set", task="normals")).items():
        np.testing.assert_allclose(labels, normals_as_bytes(facing[truths[key]]), atol=1)


def test_bad_labels_exit_2_and_name_the_file(tmp_path, capsys):
    def strange(path):
        Image.fromarray(np.where(np.eye(32, 48), 99, Image.open(path)).astype(np.uint8)).save(path)

    faults = {
        "no file of the same name": lambda path: path.unlink(),
        "20 x 10 pixels": lambda path: Image.new("L", (20, 10)).save(path),
        "the value 99": strange,
        "cannot be used": lambda path: path.write_bytes(b"nothing"),
    }
    for number, (cause, spoil) in enumerate(faults.items()):
        for spoiled in ("labeled", "test"):
            root = tmp_path / f"{number}-{spoiled}"
            for seed, part in enumerate(("labeled", "test")):
                labelled(root / part, 3, seed)
            spoil(root / spoiled / "masks/scan 2.1.png")
            flags = ["--labeled", root / "labeled", "--unlabeled", root / "labeled", "--test", root / "test"]
            assert main(["train", "--task", "segment", "--out", str(root / "run"), *map(str, flags)]) == 2
            message = capsys.readouterr().err
            assert cause in message and "scan 2.1." in message and spoiled in message


def test_several_sources_and_no_stream_train_score_and_predict_in_the_masks_own_values(tmp_path):
    """One source is divided by a list and has NaN, and the other has folders of its own and names the classes."""
    labelled(tmp_path / "a", 6, 0, lambda classes, _: np.where(np.eye(32, 48), np.nan, classes * 38.0), "gt")
    (tmp_path / "a/Validation.txt").write_text("scan 2.0\nscan 2.1\n")
    truths = labelled(tmp_path / "b", 4, 1, lambda classes, _: Image.fromarray(classes * 38), "ann_dir")
    (tmp_path / "b/_classes.csv").write_text("Pixel Value, Class\n0, wall\n38, crack\n76, rust\n")
    job = {"labeled": [tmp_path / "a", tmp_path / "b"], "out": tmp_path / "run", "task": "segment", "preset": "soft"}
    inputs = inputs_of(tmp_path / "a", labeled=job["labeled"], unlabeled=[])
    assert (len(inputs.labeled), len(inputs.val), inputs.classes) == (8, 2, ["wall", "crack", "rust"])
    small = {"init": "scratch", "model": "test_resnet", "precision": "fp32", "inline": True}
    sst_ray.train(**job, **small, supervised={"steps": 40, "batch": 4, "lr": 0.01})
    assert sst_ray.evaluate(job["out"], tmp_path / "a")["iou"]["crack"] > 0.6
    assert sst_ray.predict(job["out"], tmp_path / "b", tmp_path / "maps")["images"] == 4
    written = np.asarray(Image.open(tmp_path / "maps/images/scan 2.1.png"))
    assert (written == 38 * truths["images/scan 2.1.jpg"]).mean() > 0.8
    (tmp_path / "b/_classes.csv").write_text("0, wall\n38, rust\n76, crack\n")
    with pytest.raises(sst_ray.InputError, match="gives rust the value 38"):
        sst_ray.evaluate(job["out"], tmp_path / "b")


def test_copies_of_an_image_are_held_out_together(tmp_path):
    for number in range(20):
        pixels = np.random.default_rng(number // 2).integers(0, 256, (4, 6, 3), np.uint8)
        for folder, array in (("images", pixels), ("masks", pixels[..., 0] // 128)):
            (tmp_path / "set" / folder).mkdir(parents=True, exist_ok=True)
            Image.fromarray(array).resize((48, 32), 0).save(tmp_path / f"set/{folder}/{number // 2}-{number % 2}.png")
    inputs = inputs_of(tmp_path / "set", hold_out=True, preset="soft")
    trained, held = (
        {key.partition("-")[0] for key in rows["key"].to_pylist()} for rows in (inputs.labeled, inputs.val)
    )
    assert held and not trained & held


def test_a_run_of_format_1_keeps_its_classes_and_parts(tmp_path):
    root, run = tmp_path / "set", tmp_path / "run"
    labelled(root, 4, 0, lambda classes, _: Image.fromarray(classes * 19))
    (root / "val.txt").write_text("scan 2.0")
    assert [len(inputs_of(root).classes), len(inputs_of(root).labeled)] == [3, 3]
    encoding = Encoding(kind="grey", values=range(39), ignored=[255])
    description = description_of("segment").model_copy(update={"encoding": encoding, "classes": [*map(str, range(39))]})
    save_model(ModelSpec.of("test_resnet", "scratch").build(description, 0), str(run / "model"))
    (run / "config.yaml").write_text("task: segment")
    (run / "summary.json").write_text('{"format": 1}')
    inputs = inputs_of(root)
    assert inputs.encoding == encoding and len(inputs.labeled) == 4
    assert inputs_of(root, ignore_label=38).classes == ["0", "19"]


@pytest.fixture(scope="module")
def normals_run(tmp_path_factory):
    schedule = {"steps": 24, "batch": 4, "lr": 0.01}
    job = pixel_job(tmp_path_factory.mktemp("normals"), "normals", supervised=schedule, pretrain=schedule)
    return job, sst_ray.train(**job)


def test_normals_are_learned_from_a_teacher_and_written_as_pictures(normals_run, tmp_path):
    job, summary = normals_run
    assert {"round-1/screen", "round-1/pretrain", "round-1/finetune"} <= set(stages(summary, reused=False))
    assert summary["final"]["metrics"]["mean_angle"] < 20
    assert sst_ray.evaluate(job["out"], job["test"])["mean_angle"] == pytest.approx(
        summary["final"]["metrics"]["mean_angle"]
    )
    sst_ray.predict(job["out"], job["test"] / "images", tmp_path)
    written = np.asarray(Image.open(tmp_path / "scan 2.2.png")) / 127.5 - 1
    np.testing.assert_allclose(
        written, sst_ray.load(job["out"]).predict(job["test"] / "images/scan 2.2.jpg"), atol=0.02
    )
    assert written.shape == (50, 40, 3)


def test_auto_segments_from_a_normals_run_and_predicts_at_any_size(normals_run, tmp_path, monkeypatch):
    job = pixel_job(tmp_path, "segment", init=normals_run[0]["out"], time="40s", classes=["<i>sky", "b", "c"])
    allowed, run = [], Loop.run
    monkeypatch.setattr(Loop, "run", lambda self, *given: allowed.append(self.seconds) or run(self, *given))
    summary = sst_ray.train(**job)
    assert summary["final"]["metrics"]["miou"] > 0.7
    fits = [seconds for seconds in allowed if seconds < math.inf]  # the others only measure the speed
    assert len(fits) >= 2 and sum(fits) <= 40
    page = (job["out"] / "report.html").read_text()
    assert page.count('<img src="data:image/jpeg') == 20 and "&lt;i&gt;sky" in page

    image, classes = scene(np.random.default_rng(9))
    (tmp_path / "new").mkdir()
    image.resize((1500, 1000)).save(tmp_path / "new/large.jpg")
    Image.fromarray(np.tile(image, (1, 9, 1))).save(tmp_path / "new/long.png")
    Image.fromarray(np.tile(image, (5, 6, 1))).save(tmp_path / "new/mosaic.png")
    for tile, name, truth in (
        (False, "large", np.array(Image.fromarray(classes).resize((1500, 1000), 0))),
        (False, "long", np.tile(classes, (1, 9))),
        (True, "mosaic", np.tile(classes, (5, 6))),
    ):
        sst_ray.predict(job["out"], tmp_path / "new", tmp_path / "maps", tile=tile)
        mask = Image.open(tmp_path / f"maps/{name}.png")
        assert mask.mode == "P" and (np.array(mask) == truth).mean() > 0.8
    for target in (tmp_path / "new", job["test"] / "masks"):
        with pytest.raises(sst_ray.InputError, match="would be replaced"):
            sst_ray.predict(job["out"], tmp_path / "new" if target.name == "new" else job["test"] / "images", target)
