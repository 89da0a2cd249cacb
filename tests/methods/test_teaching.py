"""The linear algebra of `auto`, on generated embeddings, and the statistics that it reports."""

import numpy as np
import pytest
import torch
from scipy import stats
from toy_embeddings import accuracy, clusters

from sst_ray.evaluation import metrics
from sst_ray.evaluation.class_scores import ClassScores
from sst_ray.evaluation.validation import Labels, folds
from sst_ray.methods.embeddings.active_learning import worth_labelling
from sst_ray.methods.embeddings.class_mix import estimate_mix
from sst_ray.methods.embeddings.linear import Head, Projection
from sst_ray.methods.embeddings.outlier_exposure import with_outlier_exposure
from sst_ray.methods.embeddings.probe import accuracy_kept, fit_probes


def test_shares_that_few_labels_explain_are_taken_as_even():
    counts, labels = torch.tensor([130.0, 80, 110, 80]), torch.full([4], 4.0)
    assert estimate_mix(counts, 0.2, labels).tolist() == [0.25] * 4
    assert estimate_mix(10 * counts, 0.01, 10 * labels).tolist() == pytest.approx((counts / 400).tolist(), abs=0.005)


def test_a_head_is_made_unsure_of_outliers_and_keeps_its_other_answers():
    draw = clusters(4, width=200, noise=1)
    points, truth = draw([10] * 4)
    head = fit_probes(points, Labels(truth, 4), blocks=0)[0].head.scaled(2)
    seen, unseen = (2 * points[0] + 4 * torch.randn(200) + 0.2 * torch.randn(64, 200)).split(32)
    changed = with_outlier_exposure(head, seen, points)
    assert head(unseen).softmax(1).amax(1).min() > 0.95 and changed(unseen).softmax(1).amax(1).max() < 0.5
    assert accuracy(changed, *draw([100] * 4)) > 0.99


def test_one_label_a_class_gives_a_working_head():
    draw = clusters(5, noise=0.5)
    points, truth = draw([1] * 5)
    probe = fit_probes(points, Labels(truth, 5), blocks=0)[0]
    assert accuracy(probe.head, *draw([50] * 5)) > 0.9
    assert Labels(truth, 5).scored(probe.held_out).estimate(1)["accuracy"] is None


def test_a_head_in_a_subspace_is_the_same_head_on_whole_embeddings():
    torch.manual_seed(0)
    embeddings = torch.randn(30, 2000) + 3
    projection = Projection.of(embeddings, [slice(100, 700), slice(1000, 2000)])
    head = Head(torch.randn(projection.basis.shape[1], 4), torch.randn(4))
    torch.testing.assert_close(
        projection.absorbed(head, 2000)(embeddings), head(projection(embeddings)), atol=1e-4, rtol=0
    )


def test_folds_hold_out_each_image_once_and_share_out_each_class():
    labels = torch.arange(4).repeat(10)
    masks = torch.stack(folds(labels, 5))
    assert (masks.sum(0) == 1).all()
    assert all(labels[mask].bincount().tolist() == [2] * 4 for mask in masks)


def test_a_change_that_swaps_classes_is_noticed():
    points, truth = clusters(4, noise=0.5)([20] * 4)
    labels = Labels(truth, 4)
    assert accuracy_kept(points, points + 0.1 * torch.randn_like(points), labels) > 0.95
    assert accuracy_kept(points, points.flip(0), labels) < 0.2


def test_suggestions_are_uncertain_and_varied():
    points = torch.eye(4).repeat_interleave(25, 0)
    scores = torch.tensor([[0.5, 0.5], [0.55, 0.45], [0.99, 0.01], [0.99, 0.01]]).repeat_interleave(25, 0)
    chosen = worth_labelling(points.repeat(2, 1), torch.cat([scores, torch.tensor([[1.0, 0]] * 100)]), 3)
    assert len(set(chosen)) == 3
    assert all(at < 50 for at in chosen)


@pytest.mark.parametrize(("won", "lost", "count"), [(0, 0, 10), (5, 0, 40), (30, 12, 200), (900, 1000, 50_000)])
def test_statistics_agree_with_scipy(won, lost, count):
    before, after = np.zeros((2, count), bool)
    after[:won], before[won : won + lost] = True, True
    gain = metrics.paired_gain(before, after)
    assert gain["p_value"] == pytest.approx(stats.binomtest(won, won + lost).pvalue if won else 1)
    assert gain["interval"][0] <= gain["accuracy"] == (won - lost) / count <= gain["interval"][1]
    expected = stats.binomtest(won, count).proportion_ci(method="wilson")
    assert metrics.wilson_interval(won, count) == pytest.approx(list(expected), abs=1e-6)


def test_calibration_undoes_overconfidence():
    random = np.random.default_rng(0)
    honest = random.dirichlet([0.3] * 5, 4000)
    truth = (honest.cumsum(1) < random.random((4000, 1))).sum(1)
    assert metrics.best_temperature(metrics.tempered(honest, 0.25), truth) == pytest.approx(4, rel=0.15)


def test_two_images_cannot_show_a_clear_lead():
    def scored(count, right):
        return ClassScores(np.tile([[right, 1 - right], [1 - right, right]], (count // 2, 1)), np.arange(count) % 2)

    assert scored(2, 0.9).beats(scored(2, 0.5))
    assert not scored(2, 0.9).beats(scored(2, 0.5), by_errors=2)
    assert scored(40, 0.9).beats(scored(40, 0.5), by_errors=2)
