"""A task says what its targets, loss, outputs and metrics are. Training, prediction and evaluation know no more of it.

A new one subclasses `ImageTask` or `DenseTask`, and gets an entry in `registry.TASKS`.
"""

import pkgutil
from abc import ABC, abstractmethod
from typing import Any, ClassVar, Self

import pyarrow as pa
import torch

from sst_ray.errors import InputError
from sst_ray.evaluation.base import Evaluation
from sst_ray.models.description import Description
from sst_ray.tasks.registry import TASKS


class Task(ABC):
    """The last axis of outputs and of targets has one entry for each of the network's outputs."""

    evaluation_columns: ClassVar[list[str]]  # those of the predictions that `evaluation` and `metrics` read

    def __init__(self, name: str, classes: list[str], as_in_paper: bool = False) -> None:
        """With `as_in_paper`, the loss is the one of the Streaming Self-Training paper."""
        self.classes, self.as_in_paper = classes, as_in_paper
        self.scale, self.single_label = TASKS[name].scale, TASKS[name].single_label

    @classmethod
    def named(cls, name: str, classes: list[str], as_in_paper: bool = False) -> Self:
        task = pkgutil.resolve_name(TASKS[name].implementation)(name, classes, as_in_paper)
        assert isinstance(task, cls)
        return task

    @classmethod
    def of(cls, description: Description, as_in_paper: bool = False) -> Self:
        """The task that a model was made for."""
        if description.task not in TASKS:
            raise InputError(f"The model is for --task {description.task}, from a later version. Upgrade sst-ray.")
        return cls.named(description.task, description.classes, as_in_paper)

    @abstractmethod
    def losses(self, outputs: torch.Tensor, targets: torch.Tensor) -> torch.Tensor:
        """One for each image or point."""

    @abstractmethod
    def evaluation(self, predictions: pa.Table, rows: pa.Table) -> Evaluation:
        """A model's results, from its predictions for these labelled rows, in the same order."""

    def metrics(self, predictions: pa.Table, rows: pa.Table) -> dict[str, Any]:
        """What `sst-ray eval` gives."""
        return self.evaluation(predictions, rows).figures(temperature=1.0)
