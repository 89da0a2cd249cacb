"""The models that a run has made, their scores, and the one that it delivers."""

from dataclasses import dataclass, field
from typing import Any

import pyarrow as pa

from sst_ray.recipes.self_training import SelfTraining
from sst_ray.stages.predict import Predict


@dataclass(eq=False)
class Candidate:
    name: str
    model: str
    check: Any = None  # `Judged` on --val or held-out labels: this chooses and calibrates
    test: Any = None  # this is only reported
    temperature: float = field(init=False, default=1.0)

    def __post_init__(self) -> None:
        if self.check:
            self.temperature = self.check.best_temperature()

    def beats(self, other: "Candidate", by_errors: float = 0) -> bool:
        assert self.check and other.check
        return bool(self.check.beats(other.check, by_errors))


class Board:
    def __init__(self, run: SelfTraining) -> None:
        self.run = run
        self.roles: dict[str, Candidate] = {}
        self._entered: dict[str, tuple[Candidate, float]] = {}

    def scoring(self, name: str, model: str, rows: pa.Table | None) -> list[Predict]:
        """The stage that scores labelled rows, if there are any."""
        return [] if rows is None else [self.run.prediction(name, model, rows, self.run.scoring_outputs)]

    def scored(self, stages: list[Predict], rows: pa.Table | None) -> Any:
        return None if rows is None else self.run.judged(stages[0], rows)

    def enter(self, candidate: Candidate) -> Candidate:
        self._entered[candidate.name] = candidate, self.run.summary.worked
        return candidate

    def publish(self, **roles: Candidate) -> None:
        """Writes the `final` model to the run's model folder, and the figures to its summary."""
        self.roles.update(roles)
        run, final, baseline = self.run, self.roles["final"], self.roles["baseline"]
        run.deliver(final.model, final.temperature)
        on_test = final.test is not None and baseline.test is not None
        before, after = (baseline.test, final.test) if on_test else (baseline.check, final.check)
        judged_on = "test" if on_test else "val" if run.inputs.val is not None else "held-out"
        if after:
            run.illustrate({role: candidate.model for role, candidate in self.roles.items()}, after)
        run.summary.write(
            **{role: self._entry(candidate, on_test) for role, candidate in self.roles.items()},
            judged_on=judged_on if after else None,
            gain=after.gain_over(before) if before and after else None,
            models=[
                {**self._entry(candidate, on_test), "seconds": round(spent, 1), "cost_usd": run.summary.cost(spent)}
                for candidate, spent in self._entered.values()
            ],
        )

    def _entry(self, candidate: Candidate, on_test: bool) -> dict[str, Any]:
        description = self.run.description(candidate.model)
        scored = candidate.test if on_test else candidate.check
        return {
            "name": candidate.name,
            "key": candidate.model,
            "architecture": description.architecture,
            "size": description.size,
            "metrics": scored.figures(candidate.temperature) if scored else {self.run.summary.content["metric"]: None},
            "check": candidate.check.value if candidate.check else None,
        }
