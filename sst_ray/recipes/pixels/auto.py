"""`auto` for pixel tasks: a baseline on the labels, then a student that goes on from it with the stream.

On a frozen backbone the baseline teaches, from two views of each crop. Otherwise the teacher is the student's own
running average: it labels a plain crop, and the student must agree on a changed one.
"""

from typing import Any

import pyarrow as pa

from sst_ray.planning import dense
from sst_ray.planning.plan import RoundPlan
from sst_ray.recipes.base import BaseRecipe
from sst_ray.recipes.candidates import Candidate
from sst_ray.recipes.task import TaskStages

_MARGIN_ON_HELD_OUT = (
    1  # standard errors. A few images cannot tell close models apart, and the student is the better bet
)


class DenseRecipe(BaseRecipe):
    def __init__(self, task: TaskStages) -> None:
        super().__init__(task)
        self._slices: list[pa.Table] = []
        self._latest = ""  # the last model, as it was before it saw the held-out labels

    def baseline(self, plan: RoundPlan) -> Candidate:
        baseline = self.train(plan, self.untrained(plan.network))
        self._latest = baseline.checked
        return baseline

    def label(self, teacher: Candidate, plan: RoundPlan) -> pa.Table:
        model = self.untrained(plan.network)
        self._slices += [self.task.label(plan, model, self.run.plan.rows(part)) for part in plan.slices]
        return pa.concat_tables(self._slices)

    def learn(self, teacher: Candidate, pseudo_labels: pa.Table, plan: RoundPlan) -> Candidate:
        def options(start: str) -> dict[str, Any]:
            """The first fit's teacher must not have seen the labels that check it."""
            is_frozen = plan.fits[0].objective == dense.FROZEN_OBJECTIVE
            return {"teacher": teacher.model if is_frozen and start != self._latest else start}

        student = self.train(plan, self._latest, pseudo_labels, options)
        self._latest = student.checked
        return student

    def better(self, best: Candidate, student: Candidate) -> Candidate:
        return best if best.beats(student, _MARGIN_ON_HELD_OUT if self.run.inputs.val is None else 0) else student
