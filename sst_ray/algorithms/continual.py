"""Continual self-supervised learning, as in Gomez-Villa et al. 2022 (Projected Functional Regularization)."""

from collections.abc import Iterator
from typing import Protocol, TypeVar

import pyarrow as pa

from sst_ray.planning.plan import RoundPlan

Backbone = TypeVar("Backbone")


def continual_learning(recipe: "Recipe[Backbone]") -> Backbone:
    """For each task, the backbone learns from its images alone, while a regularizer holds on to what it knew."""
    tasks = recipe.tasks()
    start = next(tasks)
    backbone = recipe.initial(start)
    recipe.probe(backbone, start)
    for task in tasks:
        backbone = recipe.learn(backbone, recipe.images(task), task)
        recipe.probe(backbone, task)
    return backbone


class Recipe(Protocol[Backbone]):
    def tasks(self) -> Iterator[RoundPlan]:
        """The plan of the start, then each task's."""

    def initial(self, plan: RoundPlan) -> Backbone: ...

    def images(self, plan: RoundPlan) -> pa.Table:
        """The task's unlabelled images."""

    def learn(self, previous: Backbone, images: pa.Table, plan: RoundPlan) -> Backbone:
        """Minimises the self-supervised loss plus `strength` times the regularizer's, against a frozen `previous`."""

    def probe(self, backbone: Backbone, plan: RoundPlan) -> None:
        """Scores the frozen backbone with a linear probe, and delivers it. Labels never train the backbone."""
