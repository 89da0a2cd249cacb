"""Training on sampled pixels, with and without a teacher."""

import copy
import math

import numpy as np
import torch
from toy_masks import FACING, description_of, scene

from sst_ray.config.schedule import Augment, Schedule
from sst_ray.data.images.encoding import IGNORED, normals_as_bytes
from sst_ray.data.rows import make_rows, with_targets
from sst_ray.data.streaming.batches import Batch
from sst_ray.engine.loop import Loop
from sst_ray.methods.dense.cutmix import cutmix
from sst_ray.methods.dense.data_distillation import DataDistillation
from sst_ray.methods.dense.objective import DenseObjective
from sst_ray.methods.objective import Setup
from sst_ray.models.spec import ModelSpec
from sst_ray.models.store import model_folder, save_model


def objective_for(task, augment, pixels):
    model = ModelSpec.of("test_resnet", "scratch").build(description_of(task), 0)
    objective = DenseObjective(Setup(model, [], [len(pixels)], Schedule(augment=augment), {}, 0, "", ""))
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
    loss = objective(batches, np.random.default_rng(0))["supervised"]
    loss.backward()
    assert loss == 0 and all(p.grad.isfinite().all() for p in objective.parameters() if p.grad is not None)


def test_cutmix_takes_a_points_target_from_the_image_that_it_shows():
    views, random = torch.arange(4.0)[:, None, None, None].expand(4, 3, 50, 70), torch.Generator().manual_seed(0)
    points, outputs = 2 * torch.rand(4, 500, 2, generator=random) - 1, views[:, :1, 0, :1].expand(4, 500, 1)
    mixed, targets = cutmix(views, points, outputs, outputs.roll(1, 0), torch.rand(4, 3, generator=random))
    shown = torch.nn.functional.grid_sample(mixed, points[:, None], "nearest", align_corners=False)[:, 0, 0]
    assert (shown == targets[..., 0]).float().mean() > 0.97 and (targets != outputs).float().mean() > 0.1


def on_a_frozen_transformer(store, task, augment):
    """An objective whose teacher is the untrained model, and a batch of the stream and of the labels."""
    description = description_of(task, "test_vit").model_copy(update={"size": 32})
    model, rows = ModelSpec.of("test_vit", "scratch").build(description, 0), make_rows(["0"])
    save_model(model, model_folder(str(store), "teacher"))
    schedule, tables = Schedule(lr=0.01, augment=augment), [rows, with_targets(rows, rows)]
    objective = DataDistillation(Setup(model, tables, [2, 2], schedule, {"teacher": "teacher"}, 0, str(store), ""))
    image, classes = scene(np.random.default_rng(0), (40, 60))
    labels = classes if task == "segment" else normals_as_bytes(FACING[classes])
    both = np.array(image), np.dstack([image, labels])
    return objective, [Batch(np.stack([pixels] * 2), np.arange(2), np.ones(2, bool)) for pixels in both]


def test_the_teachers_mirrored_view_is_turned_back(tmp_path):
    """Each half of a scene faces its own edge, so a mirrored view that was not turned back would teach the opposite."""
    sideways = np.array([[0, 0, 1], [0.8, 0, 0.6], [-0.8, 0, 0.6]], np.float32)
    objective, batches = on_a_frozen_transformer(tmp_path, "normals", Augment(least_area=1, flip=False))
    objective.on_train_start(torch.device("cpu"), torch.float32)

    def facing_outwards(images, levels):
        return [torch.from_numpy(sideways[[2, 2, 1, 1]]).T[None, :, None].expand(len(images), -1, -1, -1)]

    objective.teacher.decode = facing_outwards
    _, _, points, targets = objective._new_examples(batches, 0, np.random.default_rng(0))[0]
    outer = points[:, 0].abs() > 0.3
    torch.testing.assert_close(targets[outer, 0], 0.8 * points[outer, 0].sign())


def test_on_a_frozen_backbone_the_decoder_learns_and_crops_are_replayed(tmp_path):
    objective, batches = on_a_frozen_transformer(tmp_path, "segment", Augment())
    before, reported = copy.deepcopy(dict(objective.model.named_parameters())), []
    loop = Loop(objective, objective.schedule, 8, 0, f"{tmp_path}/none", math.inf, "fp32")
    loop.run(lambda _: iter([batches] * 8), lambda log: reported.append(log.losses))
    assert set(reported[0]) == {"pseudo_labels", "supervised"}
    assert reported[-1]["supervised"] < 0.8 * reported[0]["supervised"]
    assert [len(buffer) for buffer in objective._replay_buffers] == [16, 16]
    for name, parameter in objective.model.named_parameters():
        assert torch.equal(parameter.cpu(), before[name]) == name.startswith("backbone."), name
