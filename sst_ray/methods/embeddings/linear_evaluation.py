"""How good frozen features are: the PFR paper's linear probe, and nearest neighbours."""

from typing import NamedTuple

import torch
import torch.nn.functional as F

from sst_ray.evaluation.validation import folds
from sst_ray.methods.embeddings.linear import Head, fit_discriminant

_BATCH = 256
_PATIENCE, _DROP, _DROPS = 3, 0.3, 3
_LEAST_STEPS = 20  # between validations
_MOST_VALIDATIONS = 100
_NEIGHBOURS, _NEIGHBOUR_TEMPERATURE = 20, 0.07


class Examples(NamedTuple):
    features: torch.Tensor
    labels: torch.Tensor

    def where(self, chosen: torch.Tensor) -> "Examples":
        return Examples(self.features[chosen], self.labels[chosen])

    def split(self, groups: torch.Tensor | None = None) -> tuple["Examples", "Examples"]:
        """Most for training, and some of each class for validation. With one label a class, both are all of them."""
        masks = [held for held in folds(self.labels, 10 if len(self.labels) > 5000 else 5, groups) if held.any()]
        if not masks:
            return self, self
        firsts = masks[-1] if groups is None else groups == torch.arange(len(groups))  # near-copies count once
        return self.where(~masks[-1]), self.where(masks[-1] & firsts)


def linear_probe(train: Examples, val: Examples, classes: int, rate: float) -> Head:
    """Adam, whose rate drops each time that the validation loss has stopped falling. The best head is kept.

    It starts from the closed-form discriminant, and so needs a fraction of the usual epochs.
    """
    std, centre = torch.std_mean(train.features.float(), 0, correction=0)
    std = std + 0.05 * std.mean() + 1e-9
    points, held = ((part.features.float() - centre) / std for part in (train, val))
    start = fit_discriminant(points, F.one_hot(train.labels, classes).float(), 0.3)
    factor = min(torch.logspace(-3, 0, 10), key=lambda factor: F.cross_entropy(start(held) * factor, val.labels).item())
    head = best = start.scaled(float(factor))
    least = F.cross_entropy(head(held), val.labels)
    head = Head(head.weight.contiguous().clone().requires_grad_(), head.bias.clone().requires_grad_())
    optimizer = torch.optim.Adam([head.weight, head.bias], rate, fused=True)
    random, stale, drops = torch.Generator().manual_seed(0), 0, 0
    for _ in range(_MOST_VALIDATIONS):
        passes = -(-_LEAST_STEPS // -(-len(points) // _BATCH))
        for batch in (
            part for _ in range(passes) for part in torch.randperm(len(points), generator=random).split(_BATCH)
        ):
            F.cross_entropy(head(points[batch]), train.labels[batch]).backward()
            optimizer.step()
            optimizer.zero_grad()
        with torch.no_grad():
            loss = F.cross_entropy(head(held), val.labels)
            stale = 0 if loss < least - 1e-3 else stale + 1
            if loss < least:
                least, best = loss, Head(head.weight.detach().clone(), head.bias.detach().clone())
            if stale == _PATIENCE:
                if drops == _DROPS:
                    break
                stale, drops = 0, drops + 1
                optimizer.param_groups[0]["lr"] *= _DROP
                head.weight.copy_(best.weight)
                head.bias.copy_(best.bias)
    weight = best.weight / std[:, None]
    return Head(weight, best.bias - centre @ weight)


def nearest_neighbours(train: Examples, features: torch.Tensor, classes: int) -> torch.Tensor:
    """The class that each image's neighbours vote for, weighted by their cosine (Wu et al. 2018)."""
    known, predicted = F.normalize(train.features.float()), []
    for part in features.split(1 + (1 << 24) // len(known)):
        near = (F.normalize(part.float()) @ known.T).topk(min(_NEIGHBOURS, len(known)))
        weights = (near.values / _NEIGHBOUR_TEMPERATURE).exp()
        predicted.append(torch.zeros(len(part), classes).scatter_add_(1, train.labels[near.indices], weights).argmax(1))
    return torch.cat(predicted)
