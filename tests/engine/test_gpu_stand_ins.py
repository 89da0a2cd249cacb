"""GPU code without a GPU: fake CUDA tensors, SyncBatchNorm on a CPU, fp16's scaler, and memory that runs out."""

import contextlib
import copy
import json
from unittest import mock

import numpy as np
import pytest
import torch
import torch.distributed as dist
from torch._subclasses.fake_tensor import FakeTensorMode
from toy_masks import description_of
from toys import COLOURS, continual_job, stage_folder, toy_job, weights, with_room_for

import sst_ray
from sst_ray import devices, distributed
from sst_ray.config.schedule import Augment, Schedule
from sst_ray.data.images.load import shape_in
from sst_ray.data.rows import make_rows, with_targets
from sst_ray.data.streaming.batches import Batch
from sst_ray.engine.loop import Loop, make_optimizer
from sst_ray.methods.continual.regularizer import TaskStart
from sst_ray.methods.objective import Setup
from sst_ray.methods.registry import OBJECTIVES
from sst_ray.models.network import for_inference
from sst_ray.models.spec import ModelSpec
from sst_ray.models.store import model_folder, save_model
from sst_ray.tasks.image_predictor import ImagePredictor
from sst_ray.tasks.targets import with_hard_targets

CUDA = torch.device("cuda", 0)
EVERY_AUGMENTATION = Augment(turn=True, rotate=10, shear=0.1, colour=0.2, hue=0.1, grey=0.2, solarize=0.2, erase=0.5)
CONTINUAL = {
    "width": 16,
    "strength": 1.0,
    "weigh": False,
    "freeze_norms": False,
    "backbone_rate": 1,
    "projector_rate": 1,
}
CASES = {
    **{name: (name, "classify", {}) for name in ("supervised", "fixmatch_ra", "adaptive_match")},
    **{
        task: ("pixelwise", task, {"teacher": "teacher", "mix": True, "follow": 0.1}) for task in ("segment", "normals")
    },
    **{
        f"{pretext}-{regularizer}": (
            "self_supervised",
            "classify",
            {"objective": pretext, "regularizer": regularizer, **CONTINUAL},
        )
        for pretext, regularizer in [("barlow", "fd"), ("simclr", "ewc"), ("simsiam", "pfr"), ("barlow", "cassle")]
    },
}


def made(case, store, architecture="test_resnet", micro_batches=1, schedule=None):
    """An objective, and this worker's share of a batch for it."""
    name, task, options = CASES[case]
    spec, rows = ModelSpec.of(architecture, "scratch"), make_rows(list("012"), label=list(COLOURS))
    if task == "classify":
        description, tables = spec.describe(list(COLOURS), 32, 32), [with_hard_targets(rows, list(COLOURS))] * 2
    else:
        description, tables = description_of(task), [rows, with_targets(rows, rows)]
        save_model(spec.build(description, 1), model_folder(str(store), "teacher"))
    model, sizes, random = spec.build(description, 0), [12, 12], np.random.default_rng(0)
    schedule = schedule or Schedule(augment=EVERY_AUGMENTATION)
    objective = OBJECTIVES[name](Setup(model, tables, sizes, schedule, options, 0, str(store), "", micro_batches))
    objective.importance = {name: value.detach().abs() for name, value in model.backbone.named_parameters()}
    shapes, own = [shape_in(description.frame, table) for table in tables], distributed.share(12)
    pixels = [random.integers(3 if shape[2] == 4 else 256, size=(12, *shape), dtype=np.uint8) for shape in shapes]
    return objective, [Batch(some[own], (np.arange(12) % 3)[own], np.ones(12, bool)[own]) for some in pixels]


@contextlib.contextmanager
def fake_cuda():
    """Tensors have a device and a type but no values, and mixing devices raises. Copies use no pinned memory."""

    def moved(array, device):
        return torch.empty(array.shape, dtype=torch.from_numpy(array[:0].copy()).dtype, device=device)

    with (
        mock.patch.object(devices, "moved", moved),
        mock.patch("torch.cuda.amp.common.amp_definitely_not_available", lambda: False),
        mock.patch("torch.cuda.is_bf16_supported", lambda *_, **__: True),
        FakeTensorMode(allow_non_fake_inputs=True) as mode,
        torch.no_grad(),
    ):
        yield mode


def on_fake_cuda(module):
    """`to` cannot turn real parameters into fake ones."""
    for part in module.modules():
        for tensors in (part._parameters, part._buffers):
            for name, tensor in tensors.items():
                if tensor is not None:
                    tensors[name] = torch.empty(tensor.shape, dtype=tensor.dtype, device=CUDA)
    return module


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("case", CASES)
def test_a_forward_pass_stays_on_the_gpu_under_autocast(tmp_path, case, dtype):
    objective, batches = made(case, tmp_path)
    objective.on_train_start(torch.device("cpu"), torch.float32)
    regularizer, seen = getattr(objective, "regularizer", None), set()
    first_layer = next(part for part in objective.model.modules() if isinstance(part, torch.nn.Conv2d))
    first_layer.register_forward_hook(lambda _, inputs, output: seen.add(output.dtype))
    with fake_cuda():
        on_fake_cuda(objective)
        if regularizer:
            regularizer.on_task_start(TaskStart(objective.model, objective.pretext, objective.importance, dtype))
        with torch.autocast("cuda", dtype):
            loss = sum(objective(batches, np.random.default_rng(0)).values())
    assert (loss.device, loss.dtype, loss.shape, seen) == (CUDA, torch.float32, (), {dtype})


def test_fake_cuda_notices_a_tensor_that_was_left_on_the_cpu(tmp_path):
    objective, batches = made("supervised", tmp_path)
    with fake_cuda(), pytest.raises(RuntimeError, match="device"):
        on_fake_cuda(objective).model.std = torch.ones(1, 3, 1, 1)
        objective(batches, np.random.default_rng(0))


@pytest.mark.parametrize("architecture", ["test_resnet", "test_vit"])
def test_labelling_stays_on_the_gpu(architecture):
    spec, copies = ModelSpec.of(architecture, "scratch"), []
    with mock.patch(
        "sst_ray.tasks.image_predictor.for_inference", lambda *given: copies.append(for_inference(*given)) or copies[0]
    ):
        engine = ImagePredictor(spec.build(spec.describe(list(COLOURS), 32, 32), 0), "bf16")
    with fake_cuda():
        engine.device = CUDA
        on_fake_cuda(torch.nn.ModuleList([engine.model, *copies]))
        scores, embeddings = engine._run(engine.embed, np.zeros((5, 32, 32, 3), np.uint8))
    assert (scores.device, scores.shape, scores.dtype, embeddings.dtype) == (CUDA, (5, 3), torch.float32, torch.float32)


def trained(objective, batches, folder, steps=2, precision="fp32"):
    loop = Loop(objective, objective.schedule, steps, 0, f"{folder}/none", 1e9, precision)
    loop.run(lambda step: iter([batches] * 99), lambda *_: None)
    return loop.objective.model.state_dict()


@pytest.mark.parametrize("case", CASES)
def test_training_with_sync_batch_norm_gives_what_batch_norm_gives(tmp_path, monkeypatch, case):
    plain = trained(*made(case, tmp_path), tmp_path)
    monkeypatch.setattr(distributed, "has_sync_batch_norm", lambda device: True)
    objective, batches = made(case, tmp_path)
    torch.testing.assert_close(trained(objective, batches, tmp_path), plain)
    assert any(isinstance(part, torch.nn.SyncBatchNorm) for part in objective.modules())


def test_a_step_that_fp16_skips_leaves_no_trace_in_the_momentum(tmp_path):
    objective, _ = made("supervised", tmp_path, schedule=Schedule(optimizer="sgd", weight_decay=0))
    before, parameters = copy.deepcopy(objective.state_dict()), list(objective.parameters())
    optimizer, scaler = make_optimizer(objective, objective.schedule), torch.amp.GradScaler("cpu")
    # Memory that was never written is whatever was there, so it is made to show.
    with mock.patch("torch.empty_like", lambda tensor: torch.full_like(tensor, 7)):
        for gradient in (torch.inf, 0.0):
            scaler.scale(sum(parameter.sum() for parameter in parameters) * gradient).backward()
            scaler.step(optimizer)
            scaler.update()
            optimizer.zero_grad()
    assert scaler.get_scale() < 65536
    torch.testing.assert_close(objective.state_dict(), before)


def without_norms(case, folder, micro_batches):
    schedule = Schedule(optimizer="sgd", lr=0.05, warmup=0, augment=EVERY_AUGMENTATION)
    return trained(*made(case, folder, "test_vit", micro_batches, schedule), folder)


def one_of_two_workers(rank, folder, cases):
    torch.set_num_threads(1)
    dist.init_process_group("gloo", f"file://{folder}/meeting", rank=rank, world_size=2)
    torch.save({case: without_norms(case, folder, 3) for case in cases}, folder / f"{rank}.pt")
    trained(*made("barlow-cassle", folder, micro_batches=2), folder)  # BatchNorm, computed again in the backward pass
    dist.destroy_process_group()


def test_micro_batches_give_the_whole_batchs_step_on_one_worker_and_on_two(tmp_path):
    cases = ["supervised", "fixmatch_ra", "barlow-fd"]
    whole = {case: without_norms(case, tmp_path, 1) for case in cases}
    torch.multiprocessing.spawn(one_of_two_workers, (tmp_path, cases), 2)
    for split in ({case: without_norms(case, tmp_path, 4) for case in cases}, torch.load(tmp_path / "1.pt")):
        torch.testing.assert_close(split, whole, rtol=1e-3, atol=1e-5)
    start = made("supervised", tmp_path, "test_vit")[0].model.state_dict()
    assert (whole["supervised"]["head.weight"] - start["head.weight"]).abs().max() > 1e-3


def micro_batches_of(job, summary, name):
    return json.loads((stage_folder(job["out"], summary, name) / "record.json").read_text())["micro_batches"]


@pytest.mark.parametrize("is_tried_first", [True, False])
def test_a_batch_that_does_not_fit_is_split_and_that_is_found_once(tmp_path, monkeypatch, is_tried_first):
    monkeypatch.setattr(devices, "has_gpu", lambda: is_tried_first)
    job = toy_job(tmp_path, supervised={"steps": 16, "batch": 16, "lr": 0.01})
    refused = with_room_for(monkeypatch, 11)
    summary = sst_ray.train(**job)
    assert [micro_batches_of(job, summary, name) for name in ("baseline/fit", "round-1/pretrain")] == [2, 2]
    assert refused == [16]
    assert next(stage for stage in summary["stages"] if stage["name"] == "round-1/pretrain")["images"] == 24 * 16
    assert summary["final"]["metrics"]["accuracy"] > 0.9


def test_continual_learning_keeps_its_whole_batch_in_little_memory(tmp_path, monkeypatch):
    monkeypatch.setattr(devices, "has_gpu", lambda: True)
    with_room_for(monkeypatch, 8)
    summary = sst_ray.continual(**(job := continual_job(tmp_path, method="pfr")))
    assert sum("in 2 parts" in note for note in summary["notes"]) >= 2 and weights(job["out"])


def test_a_network_that_never_fits_is_refused_before_it_trains(tmp_path, monkeypatch):
    monkeypatch.setattr(devices, "has_gpu", lambda: True)
    with_room_for(monkeypatch, 1)
    with pytest.raises(sst_ray.InputError, match="does not fit the device's memory, even 2 images at a time"):
        sst_ray.train(**toy_job(tmp_path))
