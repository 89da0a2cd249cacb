"""`auto` for pixel tasks: a baseline on the labels, then a student that goes on from it with the stream.

On a frozen backbone the baseline teaches, from two views of each crop. Otherwise the teacher is the student's own
running average: it labels a plain crop, and the student must agree on a changed one.
"""

from typing import Any

import pyarrow as pa

from sst_ray.planning import dense
from sst_ray.planning.plan import RoundPlan
from sst_ray.recipes.base import ContinuingRecipe
from sst_ray.recipes.candidates import Candidate

# In standard errors. A few images cannot tell close models apart, and the student is the better bet.
_MARGIN_ON_HELD_OUT = 1


class DenseRecipe(ContinuingRecipe):
    def label(self, teacher: Candidate, plan: RoundPlan) -> pa.Table:
        model = self.untrained(plan.network)
        self.slices += [self.task.label(plan, model, self.run.plan.rows(part)) for part in plan.slices]
        return pa.concat_tables(self.slices)

    def learn(self, teacher: Candidate, pseudo_labels: pa.Table, plan: RoundPlan) -> Candidate:
        def options(start: str) -> dict[str, Any]:
            """The first fit's teacher must not have seen the labels that check it."""
            is_frozen = plan.fits[0].objective == dense.FROZEN_OBJECTIVE
            return {"teacher": teacher.model if is_frozen and start != self.latest else start}

        return self.train_further(plan, pseudo_labels, options)

    def better(self, best: Candidate, student: Candidate) -> Candidate:
        return best if best.beats(student, self.margin(_MARGIN_ON_HELD_OUT)) else student
