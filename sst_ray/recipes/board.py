"""The models that a run has made, their scores, and the one that it delivers."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from sst_ray import storage
from sst_ray.errors import InputError
from sst_ray.models.store import DESCRIPTION, WEIGHTS, load_description
from sst_ray.recipes.run import Run
from sst_ray.stages.predict import Outputs, Predict
from sst_ray.stages.stage import model_folder
from sst_ray.tasks import metrics
from sst_ray.tasks.targets import class_numbers, dense_scores

_SCORES_KEPT = 100


@dataclass
class Scored:
    """A model's scores for labelled images that it was not trained on."""

    scores: np.ndarray
    truth: np.ndarray
    places: np.ndarray | None = None  # which images of the set these are, if not all

    def like(self, other: "Scored") -> "Scored":
        """Only the images that both have scores for."""
        if other.places is None or self.places is not None:
            return self
        return Scored(self.scores[other.places], self.truth[other.places], other.places)

    def beats(self, other: "Scored", by_errors: float = 0) -> bool:
        """Whether these scores are nearer the truth, by that many standard errors."""
        mine, theirs = self.like(other), other.like(self)
        lead = metrics.brier_scores(theirs.scores, theirs.truth) - metrics.brier_scores(mine.scores, mine.truth)
        return bool(lead.mean() > by_errors * lead.std() / len(lead) ** 0.5)

    @property
    def right(self) -> np.ndarray:
        return self.scores.argmax(1) == self.truth

    def figures(self, temperature: float) -> dict[str, Any]:
        confidence = metrics.tempered(self.scores, temperature).max(1)
        return metrics.classification_metrics(self.scores.argmax(1), confidence, self.truth)


@dataclass(eq=False)
class Candidate:
    name: str
    model: str
    check: Scored | None = None  # on --val or held-out labels: this chooses and calibrates
    test: Scored | None = None  # this is only reported
    temperature: float = field(init=False, default=1.0)

    def __post_init__(self) -> None:
        if self.check:
            self.temperature = metrics.best_temperature(self.check.scores, self.check.truth)

    def beats(self, other: "Candidate", by_errors: float = 0) -> bool:
        assert self.check and other.check
        return self.check.beats(other.check, by_errors)


def in_order_of(rows: pa.Table, table: pa.Table) -> pa.Table:
    places = pc.index_in(rows["key"], table["key"].combine_chunks())
    if places.null_count:
        key = rows["key"].filter(places.is_null())[0]
        raise InputError(
            f"{key} in {rows['source'][0]} could be read at the start of the run, but not now. Restore it."
        )
    return table.take(places)


class Board:
    def __init__(self, run: Run) -> None:
        self.run = run
        self.roles: dict[str, Candidate] = {}
        self._entered: dict[str, tuple[Candidate, float]] = {}
        self._delivered: tuple[str, float] | None = None

    def scoring(self, name: str, model: str, rows: pa.Table | None) -> list[Predict]:
        """The stage that scores labelled rows, if there are any."""
        return [] if rows is None else [self.run.prediction(name, model, rows, Outputs(top=_SCORES_KEPT))]

    def scored(self, stages: list[Predict], rows: pa.Table | None) -> Scored | None:
        if rows is None:
            return None
        classes = self.run.inputs.classes
        table = in_order_of(rows, stages[0].result(["key", "top", "top_scores"]))
        return Scored(dense_scores(table, len(classes)), class_numbers(rows, classes))

    def enter(self, candidate: Candidate) -> Candidate:
        spent = sum(stage["seconds"] for stage in self.run.summary.content["stages"])
        self._entered[candidate.name] = candidate, spent
        return candidate

    def publish(self, **roles: Candidate) -> None:
        """Writes the `final` model to the run's model folder, and the figures to its summary."""
        self.roles.update(roles)
        run, final, baseline = self.run, self.roles["final"], self.roles["baseline"]
        self._deliver(final)
        on_test = final.test is not None and baseline.test is not None
        before, after = (baseline.test, final.test) if on_test else (baseline.check, final.check)
        judged_on = "test" if on_test else "val" if run.inputs.val is not None else "held-out"
        if after:
            pairs = metrics.confusions(after.scores.argmax(1), after.truth)
            storage.write_json(f"{run.settings.out}/confusions.json", {"classes": run.inputs.classes, "pairs": pairs})
        run.summary.write(
            **{role: self._entry(candidate, on_test) for role, candidate in self.roles.items()},
            judged_on=judged_on if after else None,
            gain=metrics.paired_gain(before.like(after).right, after.like(before).right) if before and after else None,
            models=[
                {**self._entry(candidate, on_test), "seconds": round(spent, 1), "cost_usd": run.summary.cost(spent)}
                for candidate, spent in self._entered.values()
            ],
        )

    def _entry(self, candidate: Candidate, on_test: bool) -> dict[str, Any]:
        description = load_description(model_folder(self.run.store, candidate.model))
        scored = candidate.test if on_test else candidate.check
        return {
            "name": candidate.name,
            "key": candidate.model,
            "architecture": description.architecture,
            "size": description.size,
            "metrics": scored.figures(candidate.temperature) if scored else {"accuracy": None},
            "check_accuracy": float(candidate.check.right.mean()) if candidate.check else None,
        }

    def _deliver(self, candidate: Candidate) -> None:
        if self._delivered == (candidate.model, candidate.temperature):
            return
        source, target = model_folder(self.run.store, candidate.model), f"{self.run.settings.out}/model"
        description = load_description(source).model_copy(update={"temperature": candidate.temperature})
        weights = storage.read_bytes(f"{source}/{WEIGHTS}")
        storage.remove(f"{target}/{DESCRIPTION}")  # so that a kill cannot leave it beside another model's weights
        storage.write_bytes(f"{target}/{WEIGHTS}", weights)
        storage.write_json(f"{target}/{DESCRIPTION}", description.model_dump())
        self._delivered = candidate.model, candidate.temperature
