"""A stage writes under a key made from all that decides its result, and writes its record last."""

import math
import time
from abc import ABC, abstractmethod
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, ClassVar

from sst_ray import storage
from sst_ray.data.streaming.batches import LoadPieces

Record = dict[str, Any]


@dataclass(kw_only=True)
class Stage(ABC):
    kind: ClassVar[str]  # part of the key, and so of the stored format: it stays when the class is renamed
    name: str
    store: str  # the folder of all stages
    deadline: float = math.inf  # as `time.time()`; it hurries a stage and is no part of the key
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

    def finish(self, images: int, seconds: float, workers: int = 1, **details: Any) -> None:
        record = {"images": images, "seconds": seconds, "workers": workers, **details}
        storage.write_json(f"{self.folder}/record.json", record)
        storage.remove(f"{self.folder}/progress.json")

    def progress(self) -> Record | None:
        return storage.read_json(f"{self.folder}/progress.json")

    def report(self, done: float, images: int, **details: Any) -> None:
        """Progress goes through the run folder, where the driver and `sst-ray report` can both see it."""
        if time.time() - self._reported > 1:
            self._reported = time.time()
            storage.write_json(f"{self.folder}/progress.json", {"done": done, "images": images, **details})


class WorkerStage(Stage):
    """One that the training workers can run."""

    @abstractmethod
    def work(self, load: LoadPieces) -> None:
        """Runs on every worker."""
