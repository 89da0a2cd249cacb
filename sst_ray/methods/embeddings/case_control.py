"""What held-out labels say about a stream, by the likelihood of case-control sampling (Prentice and Pyke 1979).

People label about as many images of each class, so a labelled image of class c is a draw from that class's part of the
stream. Its likelihood is P(c | image) / P(c): a class should cover its held-out labels, and no more of the stream than
that takes. This gives the classes' shares, and shows which part of the stream has no class at all.
"""

from typing import NamedTuple

import torch
import torch.nn.functional as F

_STRAY_LABELS = 0.04  # the share that may be wrong or unusual, so that no single label decides
_SHARE_SPREAD = 1.5  # the prior's standard deviation of a share's logarithm
_MOST_STREAM_SCORES = 1500  # of each fold
# The chance that an image has a class is a sigmoid of -log(the share of the stream that scores higher).
_CUTS, _WIDTHS = torch.linspace(0.15, 2.4, 60).square(), torch.tensor([0.03, 0.1, 0.25, 0.5])
_LEAST_CHANCE = 0.4
_LEAST_EVIDENCE = 4  # in nats, that part of the stream has no class


class Fold(NamedTuple):
    """Scores from a model that has not seen the fold's labels."""

    held: torch.Tensor  # of the held-out images
    stream: torch.Tensor
    classes: torch.Tensor  # of the held-out images


def likeliest_shares(folds: list[Fold], prior: torch.Tensor) -> torch.Tensor:
    """The scores are logits (images, classes, models), to which it fits each model's weight and each class's bias."""
    streams = torch.stack([fold.stream[:: 1 + len(fold.stream) // _MOST_STREAM_SCORES] for fold in folds])
    bias, log_weights = (torch.zeros(size, requires_grad=True) for size in streams.shape[2:])
    optimizer = torch.optim.LBFGS([bias, log_weights], max_iter=25, line_search_fn="strong_wolfe")

    def posterior(logits: torch.Tensor) -> torch.Tensor:
        return (logits @ log_weights.exp() + bias).softmax(-1)

    def loss() -> torch.Tensor:
        optimizer.zero_grad()
        shares = posterior(streams).mean(1) + 1e-4
        ratios = [
            (posterior(fold.held) / own).gather(1, fold.classes[:, None])
            for fold, own in zip(folds, shares, strict=True)
        ]
        penalty = ((shares.mean(0) / prior).log() / _SHARE_SPREAD).square().sum() + log_weights.square().sum()
        value = penalty / 2 - (torch.cat(ratios) + _STRAY_LABELS).log().sum()
        value.backward()
        return value

    optimizer.step(loss)
    return posterior(streams).detach().mean((0, 1)).clamp(min=1e-6)


def unknown_share(folds: list[tuple[Fold, torch.Tensor]], class_count: int) -> float:
    """The share of the stream, from its lowest score up, that is best taken to have no class.

    The scores say how typical of the labelled classes an image is. Each fold comes with its stream's predicted classes,
    and its own `classes` are predicted too. Each class is judged by itself, or a common one would look unknown.
    """
    cuts, widths = torch.cartesian_prod(_CUTS, _WIDTHS).T
    evidence, of_labels = torch.zeros(len(cuts)), []
    for fold, predicted in folds:
        ordered = fold.stream.sort().values
        shares_above = (1 - torch.searchsorted(ordered, each.contiguous()) / (len(ordered) + 1) for each in fold[:2])
        held, stream = (((-above.log()[:, None] - cuts) / widths).sigmoid() for above in shares_above)
        members = F.one_hot(predicted, class_count).float()
        kept = (members.T @ stream + 1) / (members.sum(0)[:, None] + 1)
        evidence += ((1 - _STRAY_LABELS) * held / kept[fold.classes] + _STRAY_LABELS).log().sum(0)
        of_labels.append(held)
    if evidence.max() < _LEAST_EVIDENCE:
        return 0.0
    # The likelihood fixes the chances only up to a factor, so they are taken relative to a typical label's.
    best = evidence.argmax()
    least = _LEAST_CHANCE * torch.cat(of_labels)[:, best].median()
    return max(0.0, 1 - float((-cuts[best] - widths[best] * least.logit()).exp()))
