"""Segmentation and normals: labels as people have them, augmentation, metrics and whole runs."""

import io
import shutil

import numpy as np
import pytest
import torch
from PIL import Image
from sklearn.metrics import jaccard_score
from toy_masks import FACING, MASKS, description_of, labelled, pixel_job, scene
from toys import stages

import sst_ray
from sst_ray.cli import main
from sst_ray.config.resolve import train_settings
from sst_ray.config.schedule import Augment, Schedule
from sst_ray.data.images.encoding import IGNORED, Encoding, normals_as_bytes
from sst_ray.data.images.load import Canvas, load
from sst_ray.data.streaming.batches import Batch
from sst_ray.methods.frozen_pixelwise import FrozenPixelwise
from sst_ray.methods.objective import Setup
from sst_ray.methods.pixelwise import Pixelwise
from sst_ray.models.origins import Origin
from sst_ray.models.store import model_folder, save_model
from sst_ray.recipes.pixels.run import read_inputs
from sst_ray.run.inputs import Sources
from sst_ray.tasks.normals import Normals
from sst_ray.tasks.pixelwise import PixelStatistics
from sst_ray.tasks.segment import Segment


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
    save_model(Origin.of("test_resnet", "scratch").build(description, 0), str(run / "model"))
    (run / "config.yaml").write_text("task: segment")
    (run / "summary.json").write_text('{"format": 1}')
    inputs = inputs_of(root)
    assert inputs.encoding == encoding and len(inputs.labeled) == 4
    assert inputs_of(root, ignore_label=38).classes == ["0", "19"]


def objective_for(task, augment, pixels):
    model = Origin.of("test_resnet", "scratch").build(description_of(task), 0)
    objective = Pixelwise(Setup(model, [], [len(pixels)], Schedule(augment=augment), {}, 0, "", ""))
    objective.labelled = [True]
    return objective, [Batch(pixels, None, np.ones(len(pixels), bool))]


def test_augmentation_moves_image_and_target_together_and_turns_the_normals():
    # A ball, whose normals point away from a bright centre, however it is mirrored or turned.
    down, across = np.mgrid[-19.5:20, -29.5:30] / 40
    normals = np.stack([across, -down, np.sqrt(1 - across**2 - down**2)], 2)
    image = np.repeat(255 * normals[..., 2:] ** 2, 3, 2)
    pixels = np.repeat(np.dstack([image.round().astype(np.uint8), normals_as_bytes(normals)])[None], 16, 0)
    objective, batches = objective_for("normals", Augment(least_area=1, turn=True, rotate=40), pixels)
    views, points, targets = objective._examples(batches, 0, np.random.default_rng(0))
    valid = targets.any(2)
    seen = torch.nn.functional.grid_sample(views, points[:, None], padding_mode="border", align_corners=False)[:, 0, 0]
    assert valid.float().mean() > 0.6
    assert (seen - 255 * targets[..., 2] ** 2)[valid].abs().mean() < 3
    assert (targets[..., :2] - points * torch.tensor([30, -20]) / 40)[valid].abs().max() < 0.03


def test_a_mask_that_is_all_ignored_gives_no_nan():
    objective, batches = objective_for("segment", Augment(), np.full((2, 40, 60, 4), IGNORED, np.uint8))
    loss = objective(batches, np.random.default_rng(0))
    loss.backward()
    assert loss == 0 and all(p.grad.isfinite().all() for p in objective.parameters() if p.grad is not None)


def test_pixelnet_has_the_papers_hypercolumn():
    with torch.device("meta"):
        model = Origin.of("pixelnet", "scratch").build(description_of("normals", "pixelnet"), 0).to("meta")
        maps = model.maps(torch.zeros(5, 3, 224, 224))
        assert [part.shape[1:3] for part in maps] == [(64, 224), (128, 112), (256, 56), (512, 28), (512, 14), (4096, 7)]
        assert model.at(maps, torch.zeros(5, model.points, 2)).shape == (5, 2000, 3)


def test_metrics_agree_with_independent_ones():
    random = np.random.default_rng(0)
    truth, outputs = (
        random.choice([0, 1, 3, IGNORED], (5, 20, 30)),
        random.normal(size=(5, 20, 30, 5)) - [0, 0, 0, 0, 99],
    )
    task, valid = Segment(list("abcde")), truth != IGNORED
    found = PixelStatistics(task, np.stack(list(map(task.tally, torch.tensor(outputs), truth)))).figures()
    assert found["miou"] == pytest.approx(jaccard_score(truth[valid], outputs.argmax(3)[valid], average="macro"))
    assert found["pixel_accuracy"] == pytest.approx((truth == outputs.argmax(3))[valid].mean())
    assert found["iou"]["e"] is None and found["miou_interval"][0] < found["miou"] < found["miou_interval"][1]

    normals = FACING[truth % 3] * valid[..., None]
    guesses, task = 3 * normals + outputs[..., :3], Normals([])
    found = PixelStatistics(task, np.stack(list(map(task.tally, torch.tensor(guesses), normals)))).figures()
    angles = np.degrees(np.arctan2(np.linalg.norm(np.cross(guesses, normals), axis=3), (guesses * normals).sum(3)))[
        valid
    ]
    expected = {"mean_angle": angles.mean(), "rmse_angle": (angles**2).mean() ** 0.5}
    expected |= {f"within_{limit}": (angles < limit).mean() for limit in (11.25, 22.5, 30)}
    assert {key: found[key] for key in expected} == pytest.approx(expected, rel=1e-3)
    assert found["median_angle"] == pytest.approx(np.median(angles), abs=0.1)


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


def test_auto_segments_from_a_normals_run_and_predicts_at_any_size(normals_run, tmp_path):
    job = pixel_job(tmp_path, "segment", init=normals_run[0]["out"], time="40s", classes=["<i>sky", "b", "c"])
    summary = sst_ray.train(**job)
    assert summary["final"]["metrics"]["miou"] > 0.7 and summary["seconds"] < 45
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


def test_the_teachers_mirrored_view_is_turned_back_and_only_the_decoder_learns(tmp_path):
    """Each half of a scene faces its own edge, so a mirrored view that was not turned back would teach the opposite."""
    sideways = np.array([[0, 0, 1], [0.8, 0, 0.6], [-0.8, 0, 0.6]], np.float32)
    job = pixel_job(tmp_path, "normals")
    job = train_settings(job | {"model": "vit_tiny_patch16_224", "size": 32, "out": tmp_path / "run"})
    inputs = read_inputs(job, Sources(job, None))
    origin = Origin.of(job.model, "scratch")
    model = origin.build(inputs.describe(origin, 32), 0)
    save_model(model, model_folder(str(tmp_path), "teacher"))
    stream, schedule = inputs.stream[0].rows, Schedule(augment=Augment(least_area=1, flip=False))
    setup = Setup(model, [stream, inputs.labeled], [2, 2], schedule, {"teacher": "teacher"}, 0, str(tmp_path), "")
    objective = FrozenPixelwise(setup)
    objective.begin(torch.device("cpu"), torch.float32)

    def facing_outwards(images, levels):
        return [torch.from_numpy(sideways[[2, 2, 1, 1]]).T[None, :, None].expand(len(images), -1, -1, -1)]

    objective.teacher.decode = facing_outwards
    frame, random = model.description.frame, np.random.default_rng(0)
    batches = [Batch(load(rows.slice(0, 2), frame).pixels, np.arange(2), np.ones(2, bool)) for rows in setup.tables]
    _, _, points, targets = objective._new_examples(batches, 0, random)[0]
    outer = points[:, 0].abs() > 0.3
    torch.testing.assert_close(targets[outer, 0], 0.8 * points[outer, 0].sign())

    for _ in range(3):
        objective(batches, random).backward()
    assert [len(earlier) for earlier in objective._earlier] == [6, 6]
    assert {name.partition(".")[0] for name, p in model.named_parameters() if p.grad is None} == {"backbone"}
