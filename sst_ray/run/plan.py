"""Decisions that depend on the hardware or the clock. Each is made once and stored, so a resumed run repeats it."""

import math
import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, TypeVar

from sst_ray import storage
from sst_ray.config.run import RunSettings
from sst_ray.data.streaming.stream import Segment
from sst_ray.keys import keyed
from sst_ray.run.inputs import Inputs

T = TypeVar("T")


@dataclass
class Phase:
    """What one command set out to do: the segments that were new to it, and its budget."""

    segments: list[Segment]
    budget: float | None
    started: float
    _decisions: dict[str, Any]
    save: Callable[[], None]
    reused_seconds: float = 0.0  # of its stages that an earlier command finished

    def decide(self, name: str, choose: Callable[[], T]) -> T:
        if name not in self._decisions:
            self._decisions[name] = choose()
            self.save()
        return self._decisions[name]  # type: ignore[no-any-return]

    def left(self) -> float:
        return (self.budget or math.inf) - self.reused_seconds - (time.time() - self.started)


def plan_phases(settings: RunSettings, inputs: Inputs, started: float) -> list[Phase]:
    """The stored phases that still hold, then one for the segments that they do not cover."""
    url, budget = _plan_url(settings, inputs), settings.budget
    entries: list[dict[str, Any]] = []
    covered: list[list[Segment]] = []
    left = list(inputs.stream)
    for entry in storage.read_json(url) or []:
        rest = list(left)
        try:
            found = [rest.pop([segment.fingerprint for segment in rest].index(mark)) for mark in entry["segments"]]
        except ValueError:
            break
        entries.append(entry)
        covered.append(found)
        left = rest
    if entries and not left and budget not in (None, entries[-1]["budget"]):
        entries.pop()
        left = covered.pop()
    if left or not entries:
        if budget is None and settings.plans_itself:
            budget = default_budget(inputs.labelled_count, sum(len(segment.rows) for segment in left))
        entries.append({"segments": [segment.fingerprint for segment in left], "budget": budget, "decisions": {}})
        covered.append(left)
    save = partial(storage.write_json, url, entries)
    return [
        Phase(segments, entry["budget"], started, entry["decisions"], save)
        for segments, entry in zip(covered, entries, strict=True)
    ]


def default_budget(labelled: int, unlabelled: int) -> float:
    """Five minutes, and one more for each 2,000 images; the stream adds an hour at most."""
    return 60.0 * round(5 + (labelled + min(120_000, unlabelled)) / 2000)


def _plan_url(settings: RunSettings, inputs: Inputs) -> str:
    """Other settings or labels get another plan. Where the run happens, and its test set, make no difference."""
    elsewhere = {*settings.source_keys, "out", "time", "max_cost", "price", "node_prices", "address", "inline"}
    elsewhere |= {"backend"}
    tuning = {"workers", "label_actors_per_gpu", "checkpoint_every", "feed_memory_mb", "estimate", "index", "compile"}
    name = storage.digest([keyed(settings, mode="json", exclude=elsewhere | tuning), inputs.identity])
    return f"{settings.out}/plans/{name}.json"
