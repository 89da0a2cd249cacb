"""What all recipes for Streaming Self-Training share: their rounds, and how a network is trained and checked."""

from collections.abc import Callable, Iterator
from typing import Any

import pyarrow as pa

from sst_ray.engine.fit import Fit
from sst_ray.engine.predict import Predict
from sst_ray.evaluation.base import Evaluation
from sst_ray.planning.job import Findings, Job
from sst_ray.planning.plan import Network, RoundPlan
from sst_ray.recipes.candidates import Candidate, Candidates
from sst_ray.recipes.task import TaskStages, job_of
from sst_ray.run.rounds import planned_rounds, set_deadlines

_NOTHING_HELPED = "Nothing learned from the stream did better, so the model is the one trained on the labels alone."


class BaseRecipe:
    holds_out = True  # whether some labels may be kept from a fit to check it

    def __init__(self, task: TaskStages) -> None:
        self.task, self.run, self.candidates, self.findings = task, task.run, Candidates(task), Findings()

    def rounds(self) -> Iterator[RoundPlan]:
        def job() -> Job:
            held_out = self.task.held_out if self.run.settings.plans_itself and self.holds_out else None
            return job_of(self.run.settings, self.run.inputs, 0 if held_out is None else len(held_out[1]))

        return planned_rounds(self.run, job, self.findings, self.inspect)

    def inspect(self, draft: RoundPlan) -> None:
        """Finds out what the planner must know to finish this plan."""

    def better(self, best: Candidate, student: Candidate) -> Candidate:
        raise NotImplementedError

    def margin(self, on_held_out: float) -> float:
        """The standard errors by which a model must lead. On --val, any lead will do."""
        return on_held_out if self.run.inputs.val is None else 0

    def next_teacher(self, teacher: Candidate, student: Candidate) -> Candidate:
        return self.better(teacher, student)

    def deliver(self, best: Candidate) -> None:
        self.candidates.publish(final=best)

    def conclude(self, best: Candidate) -> None:
        """Called once, after the last round."""
        roles = self.candidates.roles
        if self.run.inputs.stream and best in (roles["baseline"], roles.get("own_finetune")):
            self.run.monitor.note(_NOTHING_HELPED)

    def untrained(self, network: Network) -> str:
        description = self.run.inputs.describe(network.spec, network.size, self.run.settings.crop)
        return self.run.models.create(network.spec, description, network.seed)

    def train(
        self,
        plan: RoundPlan,
        start: str,
        stream: pa.Table | None = None,
        options: Callable[[str], dict[str, Any]] = lambda start: {},
    ) -> Candidate:
        """Runs the round's fits one after another, and scores the result. `options` are added to a fit on the stream.

        Without --val, the first fit is checked on held-out labels: the later ones have seen them all.
        """
        stages, inputs, fits = self.run.stages, self.run.inputs, list[Fit]()
        held_out = self.held_out(plan)
        sets = {
            "stream": stream,
            "labeled": inputs.labeled,
            "not held out": held_out[0] if held_out else inputs.labeled,
        }
        for each in plan.fits:
            given = each.options | (options(start) if "stream" in each.sets else {})
            tables = [sets[name] for name in each.sets]
            fits.append(
                stages.fit(
                    each.name, start, tables, each.schedule, objective=each.objective, options=given, shares=each.shares
                )
            )
            start = fits[-1].key
        set_deadlines(self.run, fits, plan.fits, plan.reserve)

        check, checked = (held_out[1], fits[0].key) if held_out else (inputs.val, start)
        validating = self.candidates.scoring(f"{plan.name}/validate", checked, check)
        testing = self.candidates.scoring(f"{plan.name}/evaluate", start, inputs.test)
        stages.on_workers(*fits, *validating, *testing)
        scores = self.held_out_scores(plan, validating[0]) if held_out else self.candidates.scored(validating, check)
        return self.candidates.enter(
            Candidate(plan.name, start, scores, self.candidates.scored(testing, inputs.test), checked)
        )

    def held_out(self, plan: RoundPlan) -> tuple[pa.Table, pa.Table] | None:
        """The labels that the round's first fit may train on, and those that check it, if some do."""
        return self.task.held_out if self.holds_out else None

    def held_out_scores(self, plan: RoundPlan, stage: Predict) -> Evaluation:
        return self.task.evaluate_held_out(stage)


class ContinuingRecipe(BaseRecipe):
    """Each student goes on from the model before it, and learns from all slices so far."""

    def __init__(self, task: TaskStages) -> None:
        super().__init__(task)
        self.slices: list[pa.Table] = []
        self.latest = ""  # the last model, as it was before it saw the held-out labels

    def baseline(self, plan: RoundPlan) -> Candidate:
        self.latest = self.untrained(plan.network)
        return self.train_further(plan)

    def train_further(
        self,
        plan: RoundPlan,
        stream: pa.Table | None = None,
        options: Callable[[str], dict[str, Any]] = lambda start: {},
    ) -> Candidate:
        trained = self.train(plan, self.latest, stream, options)
        self.latest = trained.checked
        return trained
