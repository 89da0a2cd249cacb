"""The models that a run has made, their scores, and the one that it delivers."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pyarrow as pa

from sst_ray.data.images.near_copies import near_copy_groups
from sst_ray.data.rows import fingerprint
from sst_ray.engine.predict import Predict
from sst_ray.evaluation.metrics import after_choosing
from sst_ray.recipes.label_next import retire_stale_lists
from sst_ray.recipes.task import TaskStages
from sst_ray.tasks.registry import scale_of


@dataclass(eq=False)
class Candidate:
    name: str
    model: str
    check: Any = None  # `Evaluation` on --val or held-out labels: this chooses and calibrates
    test: Any = None  # this is only reported
    checked: str = ""  # the model as it was before it saw the held-out labels
    temperature: float = field(init=False, default=1.0)

    def __post_init__(self) -> None:
        if self.check:
            self.temperature = self.check.best_temperature()

    def beats(self, other: "Candidate", by_errors: float = 0) -> bool:
        return bool(self.check and other.check and self.check.beats(other.check, by_errors))


class Candidates:
    def __init__(self, task: TaskStages) -> None:
        self.task, self.run = task, task.run
        self.roles: dict[str, Candidate] = {}
        self.mix: np.ndarray | None = None  # the share of the stream that each class is estimated to have
        self._groups: dict[str, np.ndarray] = {}
        self._entered: dict[str, tuple[Candidate, float]] = {}

    def scoring(self, name: str, model: str, rows: pa.Table | None) -> list[Predict]:
        """The stage that scores labelled rows, if there are any."""
        return [] if rows is None else [self.run.stages.prediction(name, model, rows, self.task.scoring_outputs)]

    def scored(self, stages: list[Predict], rows: pa.Table | None) -> Any:
        """A test set is taken as it is given. In any other, near-copies count once."""
        if rows is None:
            return None
        results = self.task.evaluate(stages[0], rows)
        if rows is self.run.inputs.test:
            return results
        if (mark := fingerprint(rows)) not in self._groups:
            self._groups[mark] = near_copy_groups(rows)
        return results.grouped(self._groups[mark])

    def prefers(self, one: Candidate, other: Candidate, by_errors: float = 0) -> bool:
        """Whether a model is better with the classes mixed as in the stream, and also on --val as it is given."""
        if self.mix is None or not (one.check and other.check):
            return one.beats(other, by_errors)
        on_stream = one.check.mixed(self.mix).beats(other.check.mixed(self.mix), by_errors)
        return bool(on_stream) and (self.run.inputs.val is None or one.beats(other, by_errors))

    def enter(self, candidate: Candidate) -> Candidate:
        self._entered[candidate.name] = candidate, self.run.summary.worked
        return candidate

    def publish(self, final: Candidate) -> None:
        """Writes the model to the run's model folder, and the figures to its summary. The first is the baseline."""
        run, baseline = self.run, self.roles.setdefault("baseline", final)
        self.roles["final"] = final
        run.summary.offer(run.models.folder(final.model), temperature=final.temperature)
        retire_stale_lists(run)
        on_test = final.test is not None and baseline.test is not None
        entries = {role: self._entry(candidate, on_test) for role, candidate in self.roles.items()}
        metric, has_stream = run.summary.content["metric"], bool(run.inputs.stream)
        before, after = (
            None if entries[role]["metrics"][metric] is None else self._results(self.roles[role], on_test)
            for role in ("baseline", "final")
        )
        if shown := self._results(final, on_test):
            self.task.illustrate({role: candidate.model for role, candidate in self.roles.items()}, shown)
        judged_on = "test" if on_test else "val" if run.inputs.val is not None else "held-out"
        run.summary.write(
            **entries,
            judged_on=judged_on if after else None,
            gain=after.gain_over(before) if before and after and has_stream else None,
            has_stream=has_stream,
            class_mix=None if self.mix is None else dict(zip(run.inputs.classes, self.mix.tolist(), strict=True)),
            models=[
                {**self._entry(candidate, on_test), "seconds": round(spent, 1), "cost_usd": run.summary.cost(spent)}
                for candidate, spent in self._entered.values()
            ],
        )

    def _results(self, candidate: Candidate, on_test: bool) -> Any:
        """What a model's figures are taken from. Held-out labels stand in for the stream."""
        if on_test:
            return candidate.test
        as_given = self.mix is None or self.run.inputs.val is not None or not candidate.check
        return candidate.check if as_given else candidate.check.mixed(self.mix)

    def _entry(self, candidate: Candidate, on_test: bool) -> dict[str, Any]:
        description, results = self.run.models.description(candidate.model), self._results(candidate, on_test)
        metric = self.run.summary.content["metric"]
        if results is None:
            metrics = {metric: None}
        elif on_test:
            metrics = results.figures(candidate.temperature)
        else:
            metrics = after_choosing(results.estimate(candidate.temperature), scale_of(metric), len(self._entered))
        return {
            "name": candidate.name,
            "key": candidate.model,
            "architecture": description.architecture,
            "size": description.size,
            "metrics": metrics,
            "labels": fingerprint(self.run.inputs.labeled),
            "check": candidate.check.value if candidate.check else None,
        }
