"""A stage writes under a key made from all that decides its result, and writes its record last."""

import math
import time
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, ClassVar

from sst_ray import storage
from sst_ray.data.streaming.batches import LoadPieces

Record = dict[str, Any]


@dataclass(kw_only=True)
class Stage(ABC):
    """A step of a run, such as training or labelling, which is computed once and then found in its folder."""

    kind: ClassVar[str]  # part of the key, and so of the stored format: it stays when the class is renamed
    name: str
    store: str  # the folder of all stages
    deadline: float = math.inf  # as `time.time()`; it may cut the stage short, and is no part of the key
    _reported: float = field(default=0.0, init=False)

    @abstractmethod
    def identity(self) -> Any:
        """Everything that decides the result, as JSON."""

    @cached_property
    def key(self) -> str:
        return storage.digest([self.kind, self.identity()])

    @property
    def folder(self) -> str:
        return f"{self.store}/{self.key}"

    def record(self) -> Record | None:
        """What the stage did, once it has finished."""
        return storage.read_json(f"{self.folder}/record.json")

    def recover(self) -> bool:
        """Whether the stage is finished, once it has taken what it can from work that was stored elsewhere."""
        return self.record() is not None

    def finish(self, images: int, seconds: float, workers: int = 1, **details: Any) -> None:
        """Writes the record, which marks the stage as finished."""
        record = {"images": images, "seconds": seconds, "workers": workers, **details}
        storage.write_json(f"{self.folder}/record.json", record)
        storage.remove(f"{self.folder}/progress.json")

    def progress(self) -> Record | None:
        return storage.read_json(f"{self.folder}/progress.json")

    def report(self, done: float, images: int, **details: Any) -> None:
        """Writes the progress to the stage's folder for the driver and `sst-ray report`, at most once a second."""
        if time.time() - self._reported > 1:
            self._reported = time.time()
            storage.write_json(f"{self.folder}/progress.json", {"done": done, "images": images, **details})


def _no_callback(metrics: Record, saved: str | None) -> None:
    pass


@dataclass(kw_only=True)
class WorkerStage(Stage):
    """A stage that the training workers can run.

    All workers call `callback` equally often, with the metrics of training. The first also gives the URL of what it
    has saved since the last call, if anything: a checkpoint, or at the end the model.
    """

    callback: Callable[[Record, str | None], None] = _no_callback

    @abstractmethod
    def work(self, load: LoadPieces) -> None:
        """Runs on every worker."""
