"""What a recipe needs from the place where its stages run."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Generator, Iterator, Sequence
from dataclasses import dataclass
from typing import TypeVar

import pyarrow as pa

from sst_ray.data.images.load import Frame, Loaded
from sst_ray.data.large import compact
from sst_ray.engine.predictor import Outputs, Predictor
from sst_ray.engine.stage import WorkerStage

T = TypeVar("T")
RAY_START_SECONDS, TRAINER_START_SECONDS, POOL_START_SECONDS, CALL_START_SECONDS = 10, 15, 10, 8  # rough, for planning


@dataclass
class PredictRequest:
    """One piece of a table of images, to run a model over.

    With `write`, the result is given to that and only its keys come back.
    """

    tag: int  # the caller's own, which comes back with the result
    rows: pa.Table
    outputs: Outputs
    write: Callable[[pa.Table], None] | None = None

    def run(self, predictor: Predictor, loaded: Loaded) -> pa.Table:
        table = predictor(compact(self.rows), loaded, self.outputs)
        if self.write is None:
            return table
        self.write(table)
        return table.select(["key"])


class Runtime(ABC):
    workers: int = 1
    gpus: bool = False
    train_start_seconds: float = 0  # rough fixed costs of the next `train`, `predict` and `call`, for planning
    pool_start_seconds: float = 0
    call_start_seconds: float = 0
    waited_seconds: float = 0  # for the cluster's nodes to join

    @property
    @abstractmethod
    def cpus(self) -> int:
        """The cores that can decode images, on all nodes together."""

    @property
    def has_idle_workers(self) -> bool:
        """Whether the training workers are running, so that `train` need not start them."""
        return False

    @abstractmethod
    def train(self, stages: Sequence[WorkerStage]) -> None:
        """Runs the stages in order on all training workers."""

    @abstractmethod
    def predict(
        self, predictor: Callable[[], Predictor], frame: Frame, pieces: list[PredictRequest]
    ) -> Generator[tuple[int, pa.Table]]:
        """Each piece's tag and table as it is finished, roughly in order."""

    def nodes(self) -> list[tuple[str | None, bool]]:
        """Each living node's group, and whether it has a GPU."""
        return [(None, self.gpus)]

    def on_each_node(self, function: Callable[[], T]) -> list[T]:
        """The function's result on each living node."""
        return [function()]

    @abstractmethod
    def call(self, function: Callable[[], T]) -> T:
        """Runs a function in one process, which has the device of one worker."""

    def map(self, functions: Sequence[Callable[[], T]]) -> Iterator[T]:
        """The results, in order, of functions that need only CPUs. They may run side by side, on any node."""
        return (self.call(function) for function in functions)
