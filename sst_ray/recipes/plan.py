"""Decisions that depend on the hardware or the clock. Each is made once and stored, so a resumed run repeats it."""

import math
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeVar

from sst_ray import storage
from sst_ray.config.train import TrainSettings
from sst_ray.data.rows import fingerprint
from sst_ray.data.stream import Segment
from sst_ray.recipes.inputs import Inputs

T = TypeVar("T")


@dataclass
class Phase:
    """What one command set out to do: the segments that were new to it, and its budget."""

    number: int
    segments: list[Segment]
    budget: float | None
    started: float
    _decisions: dict[str, Any]
    _save: Callable[[], None]
    reused_seconds: float = 0.0  # of its stages that an earlier command finished

    def decide(self, name: str, choose: Callable[[], T]) -> T:
        if name not in self._decisions:
            self._decisions[name] = choose()
            self._save()
        return self._decisions[name]  # type: ignore[no-any-return]

    def left(self) -> float:
        return (self.budget or math.inf) - self.reused_seconds - (time.time() - self.started)


def plan_phases(url: str, stream: list[Segment], budget: float | None, started: float) -> list[Phase]:
    """The stored phases that still hold, then one for the segments that they do not cover."""
    position = {segment.url: at for at, segment in enumerate(stream)}
    entries: list[dict[str, Any]] = []
    left = dict.fromkeys(position)
    for entry in storage.read_json(url) or []:
        found = [
            next((name for name in left if stream[position[name]].fingerprint == mark), None)
            for mark in entry["segments"]
        ]
        if None in found or len(set(found)) < len(found):
            break
        entries.append({**entry, "urls": found})
        left = {name: None for name in left if name not in found}
    if not left and budget is not None and entries[-1]["budget"] != budget:
        left = dict.fromkeys(entries.pop()["urls"])
    if left:
        marks = [stream[position[name]].fingerprint for name in left]
        entries.append({"segments": marks, "budget": budget, "decisions": {}, "urls": list(left)})

    def save() -> None:
        storage.write_json(url, [{key: v for key, v in entry.items() if key != "urls"} for entry in entries])

    return [
        Phase(number, [stream[position[name]] for name in entry["urls"]], entry["budget"], started, entry["decisions"], save)
        for number, entry in enumerate(entries)
    ]


def plan_url(settings: TrainSettings, inputs: Inputs) -> str:
    """Other settings or labels get another plan. Where the run happens, and its test set, make no difference."""
    elsewhere = {"labeled", "unlabeled", "val", "test", "out", "time", "max_cost", "price", "address", "inline"}
    tuning = {"workers", "label_actors_per_gpu", "checkpoint_every", "feed_memory_mb"}
    labels = [fingerprint(rows) for rows in (inputs.labeled, inputs.val) if rows is not None]
    name = storage.digest([settings.model_dump(mode="json", exclude=elsewhere | tuning), labels])
    return f"{settings.out}/plans/{name}.json"
