"""Heads that learn from a stream, on generated embeddings."""

import numpy as np
import pytest
import torch
from toy_embeddings import accuracy, clusters

from benchmarks.streams.ours import InMemory, in_this_process
from sst_ray.evaluation.validation import Labels
from sst_ray.methods.embeddings import stream as stream_module
from sst_ray.methods.embeddings import stream_head
from sst_ray.methods.embeddings.case_control import Fold, likeliest_shares
from sst_ray.methods.embeddings.label_propagation import LabelPropagation
from sst_ray.methods.embeddings.linear import Head
from sst_ray.methods.embeddings.probe import ProbeChoice, fit_probes
from sst_ray.methods.embeddings.stream import EmbeddedStream
from sst_ray.methods.embeddings.stream_head import fit_to_stream
from sst_ray.methods.embeddings.unknown import fit_detector


@pytest.fixture
def heads(tmp_path):
    """The probe's head, and what the stream gives."""

    def fit(points, truth, unlabelled):
        labels, every = Labels(truth, int(truth.max()) + 1), [slice(None)]
        probe = fit_probes(points, labels, blocks=0)[0]
        stream = EmbeddedStream(list(map(InMemory, unlabelled.split(256))), in_this_process, str(tmp_path))
        return probe.head, fit_to_stream(
            points, labels, ProbeChoice(every, every), labels.scored(probe.held_out), stream
        )

    return fit


def unrelated(count, width=48):
    """Many clusters of their own, away from the task's."""
    return 2 * torch.randn(width) + torch.randn(50, width)[torch.arange(count) % 50] + torch.randn(count, width)


@pytest.mark.parametrize(
    ("labels", "stream", "noise"),
    [
        ([3] * 10, [200] * 10, 1.8),
        ([1] * 10, [200] * 10, 1.2),
        ([4, 4], [500, 500], 2.2),
        ([2, 2, 3, 3, 20, 30], [200] * 6, 1.8),
        ([3] * 6, [1500, 700, 300, 150, 80, 40], 1.8),
        ([2] * 300, [8] * 300, 0.9),
    ],
    ids=["even", "one label", "two classes", "uneven labels", "uneven stream", "many classes"],
)
def test_the_stream_improves_on_the_labels_alone(heads, labels, stream, noise):
    draw = clusters(len(labels), noise=noise)
    labelled, (unlabelled, _), test = draw(labels), draw(stream), draw([3000 // len(labels)] * len(labels))
    baseline, fitted = heads(*labelled, unlabelled)
    assert 1 - accuracy(fitted.head, *test) < 0.8 * (1 - accuracy(baseline, *test))


@pytest.mark.parametrize("stream", [[200, 20], [300, 15, 15, 15], [150, 150, 150, 0], [1000, 100, 10]], ids=str)
def test_an_uneven_stream_is_recognised_and_does_no_harm(heads, stream):
    draw = clusters(len(stream), noise=1.8)
    labelled, (unlabelled, hidden) = draw([10] * len(stream)), draw(stream)
    baseline, fitted = heads(*labelled, unlabelled)
    assert fitted.mix.tolist() == pytest.approx([each / sum(stream) for each in stream], abs=0.08)
    assert accuracy(fitted.head, unlabelled, hidden) >= accuracy(baseline, unlabelled, hidden) - 0.01


def test_held_out_labels_show_shares_that_the_counts_do_not():
    torch.manual_seed(0)

    def logits(classes):
        return (2 * torch.eye(2)[classes] + 1.4 * torch.randn(len(classes), 2))[..., None]

    held, stream = torch.arange(400) % 2, logits((torch.arange(1400) % 20 == 0).long())
    assert stream.argmax(1).float().mean() > 0.15
    assert likeliest_shares([Fold(logits(held), stream, held)], torch.tensor([0.8, 0.2]))[1] == pytest.approx(
        0.05, abs=0.04
    )


@pytest.mark.parametrize("spoilt", ["blended", "refined"])
def test_cross_validation_keeps_the_better_of_the_plain_and_the_refined_head(heads, monkeypatch, spoilt):
    draw = clusters(6, noise=1.5)
    labelled, (unlabelled, _), test = draw([40] * 6), draw([200] * 6), draw([200] * 6)
    original, spoilt_accuracies = getattr(LabelPropagation, spoilt), []

    def with_a_noisy_head(*given, **named):
        head, *rest = result if isinstance(result := original(*given, **named), tuple) else [result]
        noisy = Head(head.weight + 2 * head.weight.std() * torch.randn_like(head.weight), head.bias)
        spoilt_accuracies.append(accuracy(noisy, given[0].labelled, labelled[1]))
        return result._replace(head=noisy) if rest else noisy

    monkeypatch.setattr(LabelPropagation, spoilt, with_a_noisy_head)
    assert accuracy(heads(*labelled, unlabelled)[1].head, *test) > max(spoilt_accuracies) + 0.05


def test_classes_that_nobody_labelled_are_left_out(heads):
    draw = clusters(8, noise=1.2)
    labelled, (unlabelled, hidden) = draw([15] * 4 + [0] * 4), draw([200] * 8)
    related = heads(*labelled, unlabelled)[1].related
    assert related[hidden < 4].mean() > 0.9 and related[hidden >= 4].mean() < 0.2


@pytest.mark.parametrize("labels", [1, 4])
def test_needles_are_found_and_give_their_gain(heads, labels):
    draw = clusters(5, noise=1.4)
    labelled, (needles, _), test = draw([labels] * 5), draw([60] * 5), draw([400] * 5)
    baseline, fitted = heads(*labelled, torch.cat([needles, 3 + unrelated(20_000)]))
    assert fitted.related[:300].mean() > 0.8 and fitted.related[300:].mean() < 0.04
    assert accuracy(fitted.head, *test) > accuracy(baseline, *test)


def test_an_unrelated_stream_gives_no_pseudo_label(heads):
    fitted = heads(*clusters(5)([10] * 5), unrelated(3000))[1]
    assert fitted is None or not fitted.related.any()


def test_relatives_of_the_classes_help_although_they_look_different(heads):
    draw = clusters(30, noise=1.5)
    labelled, (relatives, _), test = draw([3] * 30 + []), draw([100] * 30), draw([100] * 30)
    others = 1.8 * torch.randn(20_000, 48)
    baseline, fitted = heads(*labelled, torch.cat([relatives, others]) + 3 * torch.randn(48))
    assert fitted.retrieved and accuracy(fitted.head, *test) > accuracy(baseline, *test) + 0.02


def test_blocks_of_a_stream_stored_class_by_class_give_the_head_of_one(heads, monkeypatch):
    draw = clusters(6, noise=1.8)
    labelled, (unlabelled, _), test = draw([4] * 6), draw([1500, 1000, 800, 400, 200, 100]), draw([300] * 6)
    whole = heads(*labelled, unlabelled)[1]
    monkeypatch.setattr(stream_head, "BLOCK_IMAGES", 1000)
    monkeypatch.setattr(stream_module, "PART_IMAGES", 700)
    parts = heads(*labelled, unlabelled)[1]
    assert accuracy(parts.head, *test) > accuracy(whole.head, *test) - 0.025
    assert parts.related.mean() > 0.9 and np.abs(parts.mix - whole.mix).max() < 0.03


@pytest.mark.parametrize("related", [0, 1000])
def test_the_detector_flags_other_images_and_few_of_the_tasks_own(related):
    draw, mixing = clusters(6, width=12, noise=0.6), torch.randn(12, 200)

    def embedded(counts):
        points, truth = draw(counts)
        return points @ mixing + torch.randn(len(points), 200), truth

    (labelled, truth), forgotten = embedded([20] * 5 + [0]), embedded([0] * 5 + [400])[0]
    stream, own = embedded([related // 5] * 5 + [0])[0], embedded([200] * 5 + [0])[0]
    detector = fit_detector(labelled, Labels(truth, 5), stream, forgotten[:200], [slice(None)])
    assert detector(own).float().mean() < 0.05
    assert detector(2 * torch.randn(200, 200)).all()
    assert not related or detector(forgotten[200:]).float().mean() > 0.9
