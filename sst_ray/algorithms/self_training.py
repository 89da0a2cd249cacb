"""Streaming Self-Training: Algorithm 1 of Lin, Ramanan and Bansal 2021."""

from collections.abc import Iterator
from typing import Protocol, TypeVar

from sst_ray.planning.plan import RoundPlan

Model = TypeVar("Model")
PseudoLabels = TypeVar("PseudoLabels")


def streaming_self_training(recipe: "Recipe[Model, PseudoLabels]") -> Model:
    """For each slice of the stream, the teacher labels it, a student learns, and the better model teaches next."""
    rounds = recipe.rounds()
    best = teacher = recipe.baseline(next(rounds))
    recipe.deliver(best)
    for round_ in rounds:
        pseudo_labels = recipe.label(teacher, round_)
        if student := recipe.learn(teacher, pseudo_labels, round_):
            teacher = recipe.next_teacher(teacher, student)
            best = recipe.better(best, student)
            recipe.deliver(best)
    return best


class Recipe(Protocol[Model, PseudoLabels]):
    def rounds(self) -> Iterator[RoundPlan]:
        """The baseline's plan, then each round's: its slice, its student's capacity and its schedules."""

    def baseline(self, plan: RoundPlan) -> Model:
        """A model trained on the labelled images alone."""

    def label(self, teacher: Model, plan: RoundPlan) -> PseudoLabels:
        """The round's slice, with the teacher's predictions as its labels."""

    def learn(self, teacher: Model, pseudo_labels: PseudoLabels, plan: RoundPlan) -> Model | None:
        """A student that is pretrained on the pseudo-labels and fine-tuned on the true ones, if any were usable."""

    def next_teacher(self, teacher: Model, student: Model) -> Model:
        """In the paper, always the student."""

    def better(self, best: Model, student: Model) -> Model:
        """The one to deliver. Test images have no part in this choice."""

    def deliver(self, best: Model) -> None: ...
