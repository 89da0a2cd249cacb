"""What a run says of its model without --test, and its list of images to label."""

import io
import shutil

import numpy as np
import pytest
import torch
from PIL import Image, ImageDraw
from scipy import ndimage
from toy_embeddings import accuracy, clusters
from toys import class_folders, class_tars, toy_job

import sst_ray
from sst_ray.cli import main
from sst_ray.data.images.near_copies import groups_of
from sst_ray.evaluation import metrics
from sst_ray.evaluation.bootstrap import BootstrapEvaluation
from sst_ray.evaluation.class_scores import ClassScores
from sst_ray.evaluation.validation import Labels
from sst_ray.methods.embeddings.probe import fit_probes
from sst_ray.tasks.normals import Normals
from sst_ray.tasks.registry import scale_of


def frames(random, count):
    """Of one scene, with a shaking camera, changing light, noise and JPEG."""
    scene = 128 + 500 * ndimage.gaussian_filter(random.normal(size=(110, 110, 3)), (2.5, 2.5, 1))
    for top, left in random.integers(0, 10, (count, 2)):
        pixels = scene[top : top + 96, left : left + 96] * random.uniform(0.9, 1.1) + random.normal(0, 3, (96, 96, 3))
        Image.fromarray(pixels.clip(0, 255).astype(np.uint8)).save(file := io.BytesIO(), "JPEG", quality=75)
        yield Image.open(file)


def squares(images):
    return np.stack([image.convert("RGB").resize((32, 32)) for image in images])


@pytest.fixture(scope="module")
def start(tmp_path_factory):
    """A tiny teacher."""
    job = toy_job(tmp_path_factory.mktemp("start"), unlabeled=[], test=None)
    sst_ray.train(**job)
    return job["out"]


@pytest.fixture
def job(tmp_path, start):
    labeled, stream = class_folders(tmp_path / "labeled", (5, 5, 5), 1), class_tars(tmp_path / "stream", 21, 2)
    options = {"init": start, "inline": True, "precision": "fp32", "auto": {"student": "none"}}
    return {"labeled": labeled, "unlabeled": [stream], "out": tmp_path / "run", **options}


def test_frames_of_one_video_form_a_group():
    random = np.random.default_rng(0)
    lengths = [1, 30, 1, 4, 2, 1]
    groups = groups_of(squares(image for length in lengths for image in frames(random, length)))
    assert groups.tolist() == np.repeat(np.cumsum([0, *lengths[:-1]]), lengths).tolist()


def test_images_of_a_fixed_camera_and_simple_shapes_stay_apart():
    random = np.random.default_rng(0)
    backdrop = np.array(next(frames(random, 1)), float)
    parts = [
        Image.fromarray((0.7 * backdrop + 0.3 * np.array(next(frames(random, 1)))).astype(np.uint8)) for _ in range(20)
    ]
    rings = [Image.new("L", (32, 32)) for _ in range(12)]
    for ring in rings:
        ImageDraw.Draw(ring).ellipse([*random.integers(2, 12, 2), *random.integers(20, 30, 2)], outline=255, width=3)
    assert len(set(groups_of(squares(parts)))) == 20
    assert len(set(groups_of(squares(rings)))) >= 10


def test_a_group_stays_in_one_fold_and_no_fold_takes_a_whole_class():
    truth, groups = torch.tensor([0] * 12 + [1] * 12 + [2] * 3), torch.arange(27) // 3 * 3
    labels = Labels(truth, 3, groups)
    assert all((held == held[groups]).all() for held in labels.folds)
    assert labels.validated.tolist() == [True] * 24 + [False] * 3


def test_the_interval_covers_the_true_accuracy():
    covered = []
    for classes, noise in ((4, 2.5), (10, 2.2), (6, 4)):
        draw = clusters(classes, noise=noise)
        test = draw([400] * classes)
        for each in (3, 5, 10, 20) * 8:
            points, truth = draw([each] * classes)
            labels = Labels(truth, classes)
            probe = fit_probes(points, labels, blocks=0)[0]
            low, high = labels.scored(probe.held_out).estimate(1)["accuracy_interval"]
            covered.append(low <= accuracy(probe.head, *test) <= high)
    assert np.mean(covered) >= 0.93


def test_the_best_of_many_equal_models_is_still_covered():
    random, truth = np.random.default_rng(0), np.arange(60) % 2
    best = [max(random.random((20, 60)) < 0.7, key=np.sum) for _ in range(100)]
    found = [ClassScores(np.eye(2)[np.where(right, truth, 1 - truth)], truth).estimate(1) for right in best]
    plain, allowed = (
        np.mean(
            [metrics.after_choosing(each, scale_of("accuracy"), models)["accuracy_interval"][0] < 0.7 for each in found]
        )
        for models in (1, 20)
    )
    assert plain < 0.9 < 0.94 < allowed


def test_a_sample_without_mistakes_does_not_give_certainty():
    truth = np.arange(60) % 6
    logits = np.eye(6)[truth] * np.linspace(0.2, 4, 60)[:, None]
    scores = torch.tensor(logits).softmax(1).numpy()
    assert 0.9 < metrics.tempered(scores, metrics.best_temperature(scores, truth)).max(1).mean() <= 61 / 62


def test_models_are_compared_with_the_classes_mixed_as_in_the_stream():
    truth = np.repeat([0, 1], 10)

    def wrong_on(places):
        return ClassScores(0.1 + 0.8 * np.eye(2)[np.where(np.isin(np.arange(20), places), 1 - truth, truth)], truth)

    on_common, on_rare, mix = wrong_on([0, 1]), wrong_on([10, 11, 12]), np.array([0.9, 0.1])
    assert on_common.beats(on_rare) and on_rare.mixed(mix).beats(on_common.mixed(mix))
    figures = on_common.mixed(mix).estimate(1)
    assert [figures[key] for key in ("accuracy", "balanced_accuracy", "commonest_class_accuracy")] == pytest.approx(
        [0.82, 0.9, 0.9]
    )


def test_a_few_images_give_no_figure_for_a_pixel_task():
    statistics = np.zeros((12, Normals.statistics_length))
    statistics[:, 0], statistics[:, 2] = np.arange(12) + 20, 1
    evaluation = BootstrapEvaluation(Normals("normals", []), statistics)
    low, high = evaluation.estimate()["mean_angle_interval"]
    assert (low, high) == pytest.approx((23.2, 27.8), abs=0.15)  # Student's
    assert evaluation.grouped(np.arange(12) // 2).estimate() == {"mean_angle": None, "images": 6}


@pytest.mark.parametrize("copies", [1, 5])
def test_one_image_a_class_gives_no_figure(job, tmp_path, copies):
    job["labeled"] = class_folders(tmp_path / "few", (1, 1, 1), 1)
    for file in list(job["labeled"].glob("*/*")):
        for number in range(1, copies):
            shutil.copy(file, file.with_stem(str(number)))
    summary = sst_ray.train(**job)
    assert [summary["final"]["metrics"]["accuracy"], summary["final"]["check"], summary["gain"]] == [None] * 3
    assert (
        "Accuracy is unknown" in sst_ray.report(job["out"])
        and ">100.0%" not in (job["out"] / "report.html").read_text()
    )
    assert sst_ray.evaluate(job["out"], job["labeled"])["accuracy"] == 1


def test_copies_count_once_and_a_run_without_a_stream_says_so(job):
    for file in list(job["labeled"].glob("*/*")):
        shutil.copy(file, file.with_stem(f"copy-{file.stem}"))
    summary = sst_ray.train(**job | {"unlabeled": []})
    assert (summary["final"]["metrics"]["images"], summary["gain"]) == (15, None)
    assert "trained on the labelled images alone" in sst_ray.report(job["out"])


def test_uneven_classes_are_shown_with_balanced_accuracy(job, tmp_path, capsys):
    stream = class_folders(tmp_path / "uneven", (80, 10, 10), 5)
    summary = sst_ray.train(**job | {"unlabeled": [stream]})
    assert summary["class_mix"]["blue"] == pytest.approx(0.8, abs=0.05)
    assert summary["final"]["metrics"]["commonest_class_accuracy"] == pytest.approx(summary["class_mix"]["blue"])
    assert main(["eval", str(job["out"]), str(stream)]) == 0
    assert "commonest class scores 80.0%" in capsys.readouterr().out
    for text in (sst_ray.report(job["out"]), (job["out"] / "report.html").read_text()):
        assert "balanced accuracy" in text and "Commonest class" in text


def test_what_is_typed_into_the_list_is_kept_and_a_stale_list_is_not(job, tmp_path):
    sst_ray.train(**job)
    listed = job["out"] / "label_next.csv"
    listed.write_text(typed := listed.read_text().replace("score\n", "score,mine\n", 1) + "typed\n")
    sst_ray.train(**job)
    assert listed.read_text() == typed and len(list(job["out"].glob("label_next*.csv"))) == 1
    job["unlabeled"].append(class_tars(tmp_path / "later", 10, 7))
    sst_ray.train(**job)
    assert listed.read_text() == typed and "later" in (job["out"] / "label_next.new.csv").read_text()
    (job["labeled"] / "red").rename(job["labeled"] / "crimson")
    sst_ray.train(**job | {"unlabeled": []})
    assert [(file.name, file.read_text()) for file in job["out"].glob("label_next*")] == [
        ("label_next.edited-1.csv", typed)
    ]


def test_noise_gets_no_confident_class(sample_data, tmp_path):
    neu = sample_data / "neu"
    sst_ray.train(
        labeled=neu / "labeled", out=tmp_path / "run", inline=True, auto={"teacher_size": 84, "student": "none"}
    )
    model, random = sst_ray.load(tmp_path / "run"), np.random.default_rng(1)
    noise = [random.integers(0, 256, shape, dtype=np.uint8) for shape in [(200, 200), (200, 200, 3), (64, 64, 3)] * 2]
    assert max(each["score"] for each in model.predict(noise)) < 0.75
    assert np.mean([each["score"] for each in model.predict(sorted(neu.glob("test/*/*"))[::30])]) > 0.85
