"""FixMatch's loss and weight average, and the run that `--preset fixmatch` makes of them."""

import copy
import csv
import math

import numpy as np
import pytest
import torch
import torch.distributed as dist
from PIL import Image
from toys import class_folders, stages, toy_job, weights

import sst_ray
from sst_ray import distributed
from sst_ray.config.schedule import Augment, Schedule
from sst_ray.data.rows import make_rows
from sst_ray.data.streaming.batches import Batch
from sst_ray.engine.loop import Loop
from sst_ray.engine.predictor import Predictor
from sst_ray.methods import fixmatch
from sst_ray.methods.fixmatch import FixMatch
from sst_ray.methods.objective import Setup
from sst_ray.methods.registry import OBJECTIVES
from sst_ray.models.spec import ModelSpec
from sst_ray.tasks.targets import with_hard_targets

CLASSES, SIZES = ["a", "b"], [5, 3]  # odd, so that two workers' shares differ
SCHEDULE = Schedule(optimizer="sgd", lr=0.01, weight_decay=0, augment=Augment(least_area=1, flip=False))


def new_setup(sizes=SIZES, options=None):
    spec = ModelSpec.of("test_resnet", "scratch")
    model = spec.build(spec.describe(CLASSES, 16), 0)
    labeled = with_hard_targets(make_rows(["0", "1", "2"], label=["a", "b", "b"]), CLASSES)
    return Setup(model, [make_rows(list("01234")), labeled], sizes, SCHEDULE, options or {}, 0, "", "")


def new_objective():
    return FixMatch(new_setup())


@pytest.mark.parametrize(("options", "kept"), [({"mix": [0.9, 0.1]}, True), ({}, False)])
def test_adaptive_match_evens_out_only_a_stream_that_is_taken_as_even(options, kept):
    setup = new_setup(sizes=[100, 3], options=options)
    common = torch.cat([torch.linspace(0.7, 1, 90), torch.full([10], 0.1)])
    objective, scores = OBJECTIVES["adaptive_match"](setup), torch.stack([common, 1 - common], 1)
    for _ in range(200):
        guesses, _ = objective._pseudo_labels(scores)
    assert torch.equal(guesses, scores.argmax(1)) == kept


def my_batches():
    pixels = np.random.default_rng(0).integers(256, size=(8, 16, 16, 3), dtype=np.uint8)
    stream, labeled = (np.arange(size)[distributed.share(size)] for size in SIZES)
    return [Batch(pixels[stream], stream, stream != 4), Batch(pixels[5 + labeled], labeled, labeled >= 0)]


def test_the_loss_is_the_one_computed_by_hand():
    labelled = [[0.5, 0.5], [0.2, 0.8], [0.9, 0.1]]  # of the classes a, b, b
    weak = [[0.96, 0.04], [0.01, 0.99], [0.94, 0.06], [0.5, 0.5], [0.99, 0.01]]  # the last image is unreadable
    strong = [[0.25, 0.75], [0.4, 0.6], [0.1, 0.9], [0.3, 0.7], [0.2, 0.8]]
    logits = torch.tensor(labelled + weak + strong).log().requires_grad_()
    objective = new_objective()
    objective.model.forward = lambda inputs: logits
    losses = objective(my_batches(), np.random.default_rng(0))
    assert {name: loss.item() for name, loss in losses.items()} == pytest.approx(
        {"supervised": -math.log(0.5 * 0.8 * 0.1) / 3, "consistency": -math.log(0.25 * 0.6) / 5}
    )
    sum(losses.values()).backward()
    assert logits.grad.any(1).tolist() == [True] * 3 + [False] * 5 + [True, True, False, False, False]


def test_the_loop_reports_each_loss_by_name_however_the_batch_is_split(tmp_path):
    reported = []
    for micro_batches in (1, 2):
        objective = new_objective()
        objective.micro_batches = micro_batches
        objective.model.forward = lambda inputs, bias=objective.model.head.bias: bias.expand(len(inputs), 2)
        loop = Loop(objective, SCHEDULE, 1, 0, f"{tmp_path}/none", math.inf, "fp32")
        loop.run(lambda _: iter(my_batches, None), lambda log: reported.append(log.losses))
    assert reported[0] == pytest.approx({"supervised": math.log(2), "consistency": 0})
    assert reported[1] == pytest.approx(reported[0], rel=0.3)  # a micro-batch has the two tables in other shares


def test_only_the_second_view_of_an_unlabelled_image_is_strong():
    objective, batches, seen = new_objective(), my_batches(), []
    objective.model.register_forward_pre_hook(lambda _, inputs: seen.extend(inputs))
    objective(batches, np.random.default_rng(0))
    (inputs,) = seen
    plain = objective.model.prepare(torch.from_numpy(np.concatenate([batches[part].pixels for part in (1, 0, 0)])))
    assert ((inputs - plain).abs().amax((1, 2, 3)) > 0.01).tolist() == [False] * 8 + [True] * 5


def test_the_average_starts_at_the_trained_weights_and_ends_with_the_papers_decay():
    objective = new_objective()
    objective.model.head.bias.data.fill_(1)
    objective.on_step_end(1)
    assert objective.average.module.head.bias.tolist() == [1, 1]
    objective.model.head.bias.data.fill_(1001)
    objective.on_step_end(80_000)
    assert objective.average.module.head.bias.tolist() == pytest.approx([2, 2])


def test_no_stage_can_have_the_key_of_one_stored_without_randaugment():
    assert "fixmatch" not in OBJECTIVES


def test_a_run_delivers_the_average(tmp_path, monkeypatch):
    history, on_step_end = [], FixMatch.on_step_end

    def recording(self, step):
        history.append(copy.deepcopy(self.model.state_dict()))
        on_step_end(self, step)

    monkeypatch.setattr(FixMatch, "on_step_end", recording)
    job = toy_job(tmp_path, preset="fixmatch", supervised={"steps": 1, "batch": 8})
    assert sst_ray.train(**job)["final"]["metrics"]["accuracy"] > 0.9
    assert len(history) == 24
    for name in ("head.weight", "backbone.bn1.running_mean"):
        expected = history[0][name]
        for step, state in enumerate(history, 1):
            expected = expected + (state[name] - expected) / step ** (2 / 3)
        torch.testing.assert_close(weights(job["out"])[name], expected.cpu())
        assert not torch.allclose(expected, history[-1][name])


def trained(folder):
    objective = new_objective()
    loop = Loop(objective, SCHEDULE, 3, 0, f"{folder}/none", math.inf, "fp32")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(fixmatch, "_THRESHOLD", 0)  # so that the strong views count from the first step
        loop.run(lambda _: iter(my_batches, None), lambda *_: None)
    return {name: value for name, value in objective.model.state_dict().items() if value.is_floating_point()}


def one_of_two(rank, folder):
    torch.set_num_threads(1)
    dist.init_process_group("gloo", f"file://{folder}/meeting", rank=rank, world_size=2)
    torch.save(trained(folder), folder / f"{rank}.pt")
    dist.destroy_process_group()


@pytest.mark.skipif(torch.cuda.is_available(), reason="two workers would share one GPU")
def test_two_workers_deliver_what_one_does(tmp_path):
    torch.multiprocessing.spawn(one_of_two, [tmp_path], 2)
    torch.testing.assert_close(torch.load(tmp_path / "0.pt"), trained(tmp_path), rtol=1e-3, atol=1e-4)


@pytest.mark.parametrize("budget", [None, "10m"])
def test_the_stream_is_screened_and_no_model_labels_it(tmp_path, monkeypatch, budget):
    loose, short = class_folders(tmp_path / "loose", (5, 5, 5), 9), {"steps": 2, "batch": 8}
    job = toy_job(tmp_path, preset="fixmatch", unlabeled=[loose], time=budget, supervised=short, pretrain=short)
    (loose / "broken.png").write_bytes(b"not a picture")
    for path in (job["test"] / "red" / "0.png", loose / "leak.png"):
        Image.linear_gradient("L").save(path)
    scored, predict = [], Predictor.__call__

    def counting(self, rows, loaded, outputs):
        scored.append(len(rows) * bool(outputs.top or outputs.embedding))
        return predict(self, rows, loaded, outputs)

    monkeypatch.setattr(Predictor, "__call__", counting)
    summary = sst_ray.train(**job)
    assert stages(summary, reused=False)[2:] == ["round-1/screen", "round-1/fixmatch", "round-1/evaluate"]
    assert sum(scored) == 2 * 11  # the test images, by the baseline and by the final model
    with open(job["out"] / "skipped.csv", newline="") as file:
        assert {row["key"] for row in csv.DictReader(file)} == {"broken.png", "leak.png"}
    assert stages(sst_ray.train(**job), reused=False) == []


def test_a_dry_run_prices_the_stages_of_a_real_one(tmp_path):
    job = toy_job(tmp_path, preset="fixmatch", pretrain={"epochs": 2, "steps": None, "batch": 8})
    planned, done = (sst_ray.train(**job, dry_run=dry)["stages"][-3:] for dry in (True, False))
    assert [(s["name"], s["images"]) for s in planned] == [(s["name"], s["images"]) for s in done]


def test_a_further_source_goes_on_from_the_model_of_the_first(tmp_path, monkeypatch):
    short = {"steps": 2, "batch": 8}
    job, starts, begin = (
        toy_job(tmp_path, preset="fixmatch", supervised=short, pretrain=short),
        [],
        FixMatch.on_train_start,
    )
    sst_ray.train(**job)
    first = weights(job["out"])

    def recording(self, device, dtype):
        starts.append(copy.deepcopy(self.model.state_dict()))
        begin(self, device, dtype)

    monkeypatch.setattr(FixMatch, "on_train_start", recording)
    job["unlabeled"].append(class_folders(tmp_path / "more", (5, 5, 5), 9))
    assert stages(sst_ray.train(**job), reused=False) == ["round-2/screen", "round-2/fixmatch", "round-2/evaluate"]
    torch.testing.assert_close(dict(starts[0]), first)
