"""The losses against their formulas and against lightly, and what the objectives promise."""

import copy
import os

import numpy as np
import pydantic
import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F

from sst_ray import distributed
from sst_ray.config.schedule import Augment, Schedule
from sst_ray.data.streaming.batches import Batch
from sst_ray.evaluation.representations import forgetting, has_collapsed
from sst_ray.methods.augmentation.augment import RANDOMS_PER_IMAGE, augment
from sst_ray.methods.continual.regularizer import Step
from sst_ray.methods.embeddings.linear_evaluation import Examples, linear_probe, nearest_neighbours
from sst_ray.methods.objective import Setup
from sst_ray.methods.self_supervised.barlow_twins import BarlowTwins
from sst_ray.methods.self_supervised.objective import SelfSupervised
from sst_ray.methods.self_supervised.simclr import SimCLR
from sst_ray.methods.self_supervised.simsiam import SimSiam
from sst_ray.models.spec import ModelSpec

os.environ["LIGHTLY_DID_VERSION_CHECK"] = "True"  # or importing it asks its makers' server
OBJECTIVES = ["barlow", "simclr", "simsiam"]
REGULARIZERS = ["fd", "ewc", "pfr", "cassle"]
IMAGES = 7  # odd, so that two workers' shares differ


def pair(seed, images=12, width=20):
    first, noise = torch.randn(2, images, width, generator=torch.Generator().manual_seed(seed), dtype=torch.float64)
    return first * 3 + 1, first + noise


@pytest.mark.parametrize("seed", range(3))
def test_losses_equal_their_formulas(seed):
    a, b = pair(seed)
    za, zb = ((z - z.mean(0)) / (z.var(0, correction=0) + 1e-5).sqrt() for z in (a, b))
    c = za.T @ zb / len(a)
    terms = [(1 - c[i, j]) ** 2 if i == j else 0.0051 * c[i, j] ** 2 for i in range(20) for j in range(20)]
    assert BarlowTwins.loss(a, b) == pytest.approx(0.025 * sum(terms))

    z = torch.cat([a, b])
    alike = [[(x @ y / x.norm() / y.norm() / 0.2).exp() for y in z] for x in z]
    picks = [-(row[(i + 12) % 24] / (sum(row) - row[i])).log() for i, row in enumerate(alike)]
    assert SimCLR.loss(a, b) == pytest.approx(sum(picks) / 24)
    assert SimSiam.loss(a, b) == pytest.approx(-((a * b).sum(1) / a.norm(dim=1) / b.norm(dim=1)).mean())


def test_losses_equal_lightlys():
    from lightly import loss

    a, b = (z.float() for z in pair(5))
    assert BarlowTwins.loss(a, b) == pytest.approx(0.025 * loss.BarlowTwinsLoss(0.0051)(a, b).item(), rel=1e-4)
    assert SimCLR.loss(a, b) == pytest.approx(loss.NTXentLoss(0.2)(a, b).item(), rel=1e-4)
    assert SimSiam.loss(a, b) == pytest.approx(loss.NegativeCosineSimilarity()(a, b).item(), rel=1e-4)


def objective_for(name, regularizer, frozen=False, **changes):
    spec = ModelSpec.of("test_resnet", "scratch")
    model = spec.build(spec.describe([], 16), 0)
    options = {"objective": name, "width": 16, "regularizer": regularizer, "strength": 2.0, "weigh": True}
    options |= {"freeze_norms": frozen, "backbone_rate": 1, "projector_rate": 1, **changes}
    objective = SelfSupervised(Setup(model, [], [IMAGES], Schedule(), options, 0, "/nowhere", ""))
    objective.importance = {name: value.detach().abs() for name, value in model.backbone.named_parameters()}
    objective.on_train_start(torch.device("cpu"), torch.float32)
    with torch.no_grad(), torch.random.fork_rng():  # so that the model is no longer the remembered one
        torch.manual_seed(1)
        for parameter in model.backbone.parameters():
            parameter += 0.02 * torch.randn(parameter.shape)
    return objective


def loss_of(objective):
    pixels = np.random.default_rng(0).integers(256, size=(IMAGES, 16, 16, 3), dtype=np.uint8)
    return sum(objective([Batch(pixels[distributed.share(IMAGES)], None, None)], np.random.default_rng(1)).values())


def test_regularizers_equal_their_formulas():
    inputs = torch.randn(2 * IMAGES, 3, 16, 16, generator=torch.Generator().manual_seed(0))
    for name in REGULARIZERS:
        objective, spec = objective_for("barlow", name), ModelSpec.of("test_resnet", "scratch")
        old, model, regularizer = (
            spec.build(spec.describe([], 16), 0).train(),
            objective.model,
            objective.regularizer,
        )
        features, projector = model.embed(inputs), objective.pretext.projector
        found = regularizer.loss(Step(inputs, features, projector(features), model, objective.pretext))
        if name == "fd":
            expected = (features - old.embed(inputs)).norm(dim=1).mean()
        elif name == "pfr":
            expected = -F.cosine_similarity(regularizer.predictor(features), old.embed(inputs)).mean()
        elif name == "cassle":
            new, before = regularizer.predictor(projector(features)).chunk(2), projector(old.embed(inputs)).chunk(2)
            expected = (BarlowTwins.loss(new[0], before[0]) + BarlowTwins.loss(new[1], before[1])) / 2
        else:
            pairs = zip(model.backbone.parameters(), old.backbone.parameters(), strict=True)
            expected = sum((was.abs() * (now - was) ** 2).sum() for now, was in pairs)
        assert found.item() == pytest.approx(expected.item(), rel=1e-4), name


@pytest.mark.parametrize("name", ["pfr", "cassle"])
def test_the_predictor_is_stored_under_the_name_that_format_1_gave_it(name):
    objective = objective_for("barlow", name)
    carried = objective.carried_state()
    assert {key.split(".")[1] for key in carried if key.startswith("regularizer.")} == {"back"}
    ones = torch.ones_like(carried["regularizer.back.0.weight"])
    objective.load_state_dict(objective.state_dict() | {"regularizer.back.0.weight": ones})
    assert torch.equal(objective.regularizer.predictor[0].weight, ones)


@pytest.mark.parametrize("wrong", [{"strenght": 1}, {"strength": -1}, {"objective": "byol"}])
def test_options_are_checked(wrong):
    with pytest.raises(pydantic.ValidationError, match=next(iter(wrong))):
        objective_for("barlow", "pfr", **wrong)


@pytest.mark.parametrize("frozen", [False, True])
def test_the_frozen_model_never_changes(frozen):
    objective = objective_for("simsiam", "cassle", frozen)
    old = [objective.regularizer.previous.model, objective.regularizer.previous.projector]
    before, trained = [copy.deepcopy(part.state_dict()) for part in old], copy.deepcopy(objective.state_dict())
    optimizer = torch.optim.SGD([p for p in objective.parameters() if p.requires_grad], 0.1, weight_decay=0.1)
    for _ in range(2):
        loss_of(objective).backward()
        optimizer.step()
    torch.testing.assert_close([part.state_dict() for part in old], before, rtol=0, atol=0)
    for name, changes in (("conv1.weight", True), ("bn1.running_mean", not frozen)):
        name = f"model.backbone.{name}"
        assert torch.equal(objective.state_dict()[name], trained[name]) != changes


def gradients():
    found = {}
    for name in OBJECTIVES:
        for regularizer in REGULARIZERS:
            objective = objective_for(name, regularizer)
            together = torch.nn.parallel.DistributedDataParallel(objective) if distributed.world() > 1 else objective
            with distributed.GlobalBatchNorm():
                loss_of(together).backward()
            found[name, regularizer] = torch.cat([p.grad.flatten() for p in objective.parameters() if p.requires_grad])
    return found


def one_of_two(rank, folder):
    torch.set_num_threads(1)
    dist.init_process_group("gloo", f"file://{folder}/meeting", rank=rank, world_size=2)
    torch.save(gradients(), folder / f"{rank}.pt")
    dist.destroy_process_group()


def test_gradients_on_two_workers_equal_those_on_one(tmp_path):
    torch.multiprocessing.spawn(one_of_two, [tmp_path], 2)
    two = torch.load(tmp_path / "1.pt")
    for case, one in gradients().items():
        assert (two[case] - one).norm() < 2e-3 * one.norm(), case


def test_hue_keeps_greys_and_brightness_and_grey_removes_colour():
    random = np.random.default_rng(0)
    pixels = torch.tensor([[150, 100, 110], [90, 90, 90]], dtype=torch.uint8)[:, None, None].expand(2, 8, 8, 3)
    turned = augment(pixels, random.random((2, RANDOMS_PER_IMAGE)), 8, Augment(hue=0.5))[:, :, 0, 0]
    assert turned[1].tolist() == pytest.approx([90] * 3, abs=0.01)
    assert turned[0].mean() == pytest.approx(120, abs=0.01) and abs(turned[0, 0] - 150) > 1
    grey = augment(pixels, random.random((2, RANDOMS_PER_IMAGE)), 8, Augment(grey=1))
    assert grey[0, :, 0, 0].tolist() == pytest.approx([120] * 3, abs=0.01)


def test_the_probe_is_as_good_as_logistic_regression_whatever_the_features_scale():
    from sklearn.linear_model import LogisticRegression

    random = torch.Generator().manual_seed(0)
    labels = torch.arange(3000) % 6
    features = (torch.randn(6, 24, generator=random)[labels] + 2.5 * torch.randn(3000, 24, generator=random)).relu()
    train, test = Examples(features[:1500], labels[:1500]), Examples(features[1500:], labels[1500:])
    reference = LogisticRegression().fit(*train).score(*test)
    for scale in (1e-3, 100):
        head = linear_probe(*Examples(scale * train.features, train.labels).split(), 6, 5e-3)
        assert (head(scale * test.features).argmax(1) == test.labels).float().mean() > reference - 0.02
    assert (nearest_neighbours(train, test.features, 6) == test.labels).float().mean() > reference - 0.2


def test_forgetting_is_the_mean_drop_from_each_earlier_tasks_best():
    assert forgetting([[0.8, 0.5, 0.1], [0.7, 0.9, 0.2], [0.6, 0.8, 0.9]]) == pytest.approx(0.15)
    assert forgetting([[0.8]]) is None


def test_collapse_is_a_point_or_a_line_but_not_a_change_of_scale():
    healthy = torch.randn(200, 64, generator=torch.Generator().manual_seed(0))
    assert not has_collapsed(1e-3 * healthy.roll(1, 1).relu(), healthy)
    assert has_collapsed(1 + 1e-3 * healthy, healthy)
    assert has_collapsed(healthy[:, :1] * healthy[0], healthy)
