"""A run's plan as it is stored. Each round is planned once, so that a resumed run repeats it."""

from dataclasses import dataclass, field
from typing import Any

import pyarrow as pa

from sst_ray import storage
from sst_ray.config.run import RunSettings
from sst_ray.data.streaming.stream import Segment
from sst_ray.keys import keyed
from sst_ray.planning.plan import PLAN_KINDS, RoundPlan, Slice
from sst_ray.planning.planner import budget_of
from sst_ray.run.inputs import Inputs


@dataclass
class Phase:
    """What one command set out to do: the segments that were new to it, its budget, and its rounds so far."""

    segments: list[Segment]
    budget: float | None
    rounds: list[RoundPlan] = field(default_factory=list)
    is_complete: bool = False  # no further round is to be planned
    decisions: dict[str, Any] = field(default_factory=dict)  # what format 1 stored instead of rounds

    @classmethod
    def from_json(cls, segments: list[Segment], entry: dict[str, Any]) -> "Phase":
        rounds = [PLAN_KINDS[plan.pop("kind")].model_validate(plan) for plan in entry.get("rounds", [])]
        return cls(segments, entry["budget"], rounds, entry.get("is_complete", False), entry["decisions"])

    def to_json(self) -> dict[str, Any]:
        return {
            "segments": [segment.fingerprint for segment in self.segments],
            "budget": self.budget,
            "rounds": [{"kind": plan.kind, **plan.model_dump(mode="json")} for plan in self.rounds],
            "is_complete": self.is_complete,
            "decisions": self.decisions,
        }


class StoredPlan:
    """The stored phases that still hold, then one for the segments that they do not cover."""

    def __init__(self, settings: RunSettings, inputs: Inputs) -> None:
        self._url, self.phases = _url(settings, inputs), list[Phase]()
        left = list(inputs.stream)
        for entry in storage.read_json(self._url) or []:
            rest = list(left)
            try:
                found = [rest.pop([each.fingerprint for each in rest].index(mark)) for mark in entry["segments"]]
            except ValueError:
                break
            self.phases.append(Phase.from_json(found, entry))
            left = rest
        if self.phases and not left and settings.budget not in (None, self.phases[-1].budget):
            left = self.phases.pop().segments
        if left or not self.phases:
            images = sum(len(segment.rows) for segment in left)
            self.phases.append(Phase(left, budget_of(settings, inputs.labelled_count, images)))
        self.current = self.phases[0]

    def save(self) -> None:
        storage.write_json(self._url, [phase.to_json() for phase in self.phases])

    def rows(self, part: Slice) -> pa.Table:
        """Of a slice of the current phase."""
        return self.current.segments[part.segment].rows.slice(part.start, part.images)

    @property
    def segment_sizes(self) -> list[list[int]]:
        return [[len(segment.rows) for segment in phase.segments] for phase in self.phases]


def _url(settings: RunSettings, inputs: Inputs) -> str:
    """Other settings or labels get another plan. Where the run happens, and its test set, make no difference."""
    elsewhere = {*settings.source_keys, "out", "time", "max_cost", "price", "node_prices", "address", "inline"}
    elsewhere |= {"backend"}
    tuning = {"workers", "label_actors_per_gpu", "checkpoint_every", "feed_memory_mb", "estimate", "index", "compile"}
    name = storage.digest([keyed(settings, mode="json", exclude=elsewhere | tuning), inputs.identity])
    return f"{settings.out}/plans/{name}.json"
