"""What depends on the device. They run on the best one that there is; `scripts/gpu` runs them where that is a GPU."""

import copy
import time

import numpy as np
import pytest
import torch
from toys import COLOURS, class_folders, continual_job, toy_job, with_room_for

import sst_ray
from sst_ray import devices
from sst_ray.engine import int8
from sst_ray.methods.supervised import Supervised
from sst_ray.models.small_convolutions import multiply_small_maps
from sst_ray.models.store import load_model
from sst_ray.tasks.image_predictor import Approximation, BatchOutputs, ImagePredictor

DEVICE = devices.best_device()
on_cuda = pytest.mark.skipif(DEVICE.type != "cuda", reason="needs a GPU")
on_cpu = pytest.mark.skipif(DEVICE.type != "cpu", reason="8 bits are for CPUs")


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    job = toy_job(tmp_path_factory.mktemp("toy"), precision="auto", size=32)
    assert sst_ray.train(**job)["final"]["metrics"]["accuracy"] > 0.9
    return job["out"]


def squares(count):
    random = np.random.default_rng(0)
    colours = np.array(list(COLOURS.values()))[np.arange(count) % 3, None, None]
    return random.normal(colours, 20, (count, 32, 32, 3)).clip(0, 255).astype(np.uint8)


def test_the_devices_own_precision_agrees_with_fp32(run):
    fast, exact = (ImagePredictor(load_model(f"{run}/model"), precision)(squares(90)) for precision in ("auto", "fp32"))
    np.testing.assert_allclose(fast.scores, exact.scores, atol=0.05)


def test_a_copy_is_whole_before_it_is_used():
    arrays = [np.full(1 << 20, number, np.uint8) for number in range(40)]
    assert [int(total) for total in [devices.moved(array, DEVICE).sum() >> 20 for array in arrays]] == list(range(40))


def test_prediction_goes_on_in_smaller_batches_when_memory_runs_out(run, monkeypatch):
    expected = ImagePredictor(load_model(f"{run}/model"), "fp32")(squares(50))
    with_room_for(monkeypatch, 7)
    np.testing.assert_allclose(
        ImagePredictor(load_model(f"{run}/model"), "fp32")(squares(50)).scores, expected.scores, atol=1e-3
    )


@on_cuda
@pytest.mark.parametrize("compiled", [False, True])
def test_a_step_never_waits_for_the_gpu(tmp_path, monkeypatch, compiled):
    forward, calls = Supervised.forward, []

    def strictly(self, *arguments):
        calls.append(self)
        torch.cuda.set_sync_debug_mode("error" if calls.count(self) > 5 else "default")
        try:
            return forward(self, *arguments)
        finally:
            torch.cuda.set_sync_debug_mode("default")

    monkeypatch.setattr(Supervised, "forward", strictly)
    summary = sst_ray.train(**toy_job(tmp_path, precision="auto", compile=compiled))
    assert summary["final"]["metrics"]["accuracy"] > 0.9 and len(calls) > 40


@on_cuda
def test_a_batch_that_is_too_large_for_the_gpu_is_split(tmp_path):
    torch.cuda.set_per_process_memory_fraction(2**30 / torch.cuda.get_device_properties(DEVICE).total_memory)
    try:
        job = toy_job(tmp_path, model="resnet18", size=224, supervised={"steps": 2, "batch": 512})
        assert any("to fit the device's memory" in note for note in sst_ray.train(**job)["notes"])
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)


@on_cuda
@pytest.mark.parametrize("method", ["pfr", "ewc", "cassle"])
def test_continual_methods_run_in_mixed_precision(tmp_path, method):
    summary = sst_ray.continual(**continual_job(tmp_path, method=method, precision="auto"))
    assert summary["final"]["metrics"]["accuracy"] > 0.6


@pytest.mark.parametrize("stride", [1, 2])
@pytest.mark.parametrize("shape", [(1, 1), (2, 2), (3, 2), (4, 5), (8, 8)])
def test_small_maps_give_a_convolutions_outputs_and_gradients(shape, stride):
    torch.manual_seed(0)
    plain, maps = torch.nn.Conv2d(4, 6, 3, stride, 1), torch.randn(3, 4, *shape, requires_grad=True)
    multiply_small_maps(multiplied := copy.deepcopy(plain))

    def results(layer):
        return layer(maps), torch.autograd.grad(layer(maps).square().sum(), [maps, *layer.parameters()])

    assert type(multiplied) is not type(plain)
    torch.testing.assert_close(results(multiplied), results(plain))


def test_kernels_are_rounded_to_8_bits_with_their_sums_kept():
    weight = torch.randn(8, 16, 3, 3, generator=torch.Generator().manual_seed(0))
    step = weight.abs().amax((1, 2, 3), keepdim=True) / 127
    levels, exact = int8.rounded_kernels(weight) / step, weight / step
    assert (levels - levels.round()).abs().max() < 1e-3 and (levels - exact).abs().max() < 1
    assert (levels - exact).sum((2, 3)).abs().max() < 0.501


def test_labels_count_as_the_same_only_if_few_and_unsure_ones_change():
    own = np.tile([[0.9, 0.1], [0.51, 0.49]], (100, 1))

    def with_changed(*places):
        scores = own.copy()
        scores[list(places)] = scores[list(places), ::-1]
        return int8.same_labels(BatchOutputs(own, own), BatchOutputs(scores, scores))

    assert with_changed(1, 3, 5)
    assert not with_changed(0)
    assert not with_changed(*range(1, 200, 2))


@on_cpu
@pytest.mark.parametrize("for_labels", [True, False])
@pytest.mark.parametrize("faithful", [True, False])
def test_8_bits_are_used_only_if_they_are_faithful(run, monkeypatch, faithful, for_labels):
    engine, sample = ImagePredictor(load_model(f"{run}/model")), squares(60)
    expected, embed = engine(sample), engine.embed

    def slowly(inputs):
        end = time.thread_time() + 0.1
        while time.thread_time() < end:
            pass
        return embed(inputs)

    engine.embed = slowly
    if not faithful:
        monkeypatch.setattr(int8, "_quantised", lambda *_: lambda inputs: embed(inputs.flip(1)))
    assert int8.try_int8(engine, sample, for_labels) == faithful
    scores = engine(sample).scores
    assert np.array_equal(scores, expected.scores) != faithful
    assert (scores.argmax(1) == expected.scores.argmax(1)).all()


def test_images_that_an_approximation_is_unsure_of_are_done_again(run):
    engine, sample = ImagePredictor(load_model(f"{run}/model"), "fp32"), squares(30)
    expected, seen = engine(sample), []
    engine.approximation = Approximation(
        lambda inputs: seen.append(len(inputs)) or 0 * engine.embed(inputs), least_margin=0.5
    )
    np.testing.assert_allclose(engine(sample).scores, expected.scores, atol=1e-3)
    assert sum(seen) == 30


@on_cpu
def test_a_long_prediction_tries_8_bits_on_a_sample_of_all_its_classes(run, tmp_path, monkeypatch):
    source, tried = class_folders(tmp_path / "many", (400, 400, 400), 9), []
    monkeypatch.setattr(int8, "is_worth_trying", lambda engine, pixels, images: images == 1200)
    monkeypatch.setattr(int8, "try_int8", lambda engine, sample, **_: tried.append(engine(sample).scores.argmax(1)))
    sst_ray.predict(run, source, tmp_path / "exact.csv", precision="fp32")
    assert not tried
    sst_ray.predict(run, source, tmp_path / "fast.csv")
    assert len(tried) == 1 and np.bincount(tried[0]).min() > 70
