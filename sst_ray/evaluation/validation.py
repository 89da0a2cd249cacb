"""Cross-validation on a few labels."""

from dataclasses import dataclass
from functools import cached_property

import torch
import torch.nn.functional as F

from sst_ray.evaluation.class_scores import ClassScores

FOLDS = 5


def folds(labels: torch.Tensor, count: int, groups: torch.Tensor | None = None) -> list[torch.Tensor]:
    """Masks that each hold out a share of every class. `groups` gives each image the first of its near-copies.

    A group stays in one fold. No fold takes all of a class, so a class with one group is never held out.
    """
    firsts, groups = (torch.arange(len(labels)) if groups is None else groups).unique(return_inverse=True)
    shuffled = torch.randperm(len(firsts), generator=torch.Generator().manual_seed(0))
    fold = torch.empty_like(firsts)
    fold[shuffled[labels[firsts][shuffled].argsort(stable=True)]] = torch.arange(len(firsts)) % count
    masks = [fold[groups] == number for number in range(min(count, len(firsts)))]
    return [mask & torch.isin(labels, labels[~mask]) for mask in masks]


@dataclass
class Labels:
    """The labelled images' classes, and their folds."""

    truth: torch.Tensor
    classes: int
    groups: torch.Tensor | None = None  # for each image, the first of its near-copies

    @property
    def targets(self) -> torch.Tensor:
        return F.one_hot(self.truth, self.classes).float()

    @cached_property
    def folds(self) -> list[torch.Tensor]:
        """None at all with one label a class."""
        return [held for held in folds(self.truth, FOLDS, self.groups) if held.any()]

    @cached_property
    def validated(self) -> torch.Tensor:
        """Marks the images that some fold holds out."""
        return torch.stack([torch.zeros(len(self.truth), dtype=torch.bool), *self.folds]).any(0)

    @property
    def holdout(self) -> torch.Tensor:
        """Marks one fold, to validate a model that is too slow to cross-validate."""
        return self.folds[-1] if self.folds else self.validated

    @property
    def are_independent(self) -> bool:
        """Whether no image has a near-copy, and each can be held out."""
        return bool(self.validated.all()) and (self.groups is None or len(self.groups.unique()) == len(self.truth))

    def scored(self, scores: torch.Tensor, held: torch.Tensor | None = None) -> ClassScores:
        """`scores` are of the `held` images. Or else they are of all, and those that no fold holds out are ignored."""
        if held is None:
            held, scores = self.validated, scores[self.validated]
        return ClassScores(
            scores.numpy(),
            self.truth[held].numpy(),
            places=held.nonzero()[:, 0].numpy(),
            groups=None if self.groups is None else self.groups[held].numpy(),
            unvalidated_classes=self.classes - len(self.truth[self.validated].unique()),
            trained_share=self._trained_share,
        )

    @cached_property
    def _trained_share(self) -> float:
        sizes = self.truth.bincount()
        left = [(1 - self.truth[held].bincount(minlength=len(sizes)) / sizes)[self.truth[held]] for held in self.folds]
        return float(torch.cat(left).mean()) if left else 1.0
