"""`soft` and `paper`, with the rounds that the settings give; and FixMatch, which the paper compares them with."""

import pyarrow as pa

from sst_ray.engine.predictor import SCREENING
from sst_ray.planning.fixed import network_of
from sst_ray.planning.plan import RoundPlan
from sst_ray.planning.slices import slices
from sst_ray.recipes.base import BaseRecipe
from sst_ray.recipes.candidates import Candidate
from sst_ray.recipes.task import TaskStages, job_of
from sst_ray.run.labelling import pseudo_labels


class FixedRecipe(BaseRecipe):
    def __init__(self, task: TaskStages) -> None:
        super().__init__(task)
        self._rounds = list(slices(self.run.settings, self.run.plan.segment_sizes))
        self._images_so_far = 0

    def baseline(self, plan: RoundPlan) -> Candidate:
        start, job = self.untrained(plan.network), job_of(self.run.settings, self.run.inputs)
        for number, (_, entry, _) in enumerate(self._rounds, 1):  # so that bad settings are refused before any training
            self.untrained(network_of(job, entry.model, entry.size, number))
        return self.train(plan, start)

    def label(self, teacher: Candidate, plan: RoundPlan) -> pa.Table:
        self._images_so_far += plan.images
        return self.task.label(plan, teacher.model, self.run.plan.rows(plan.slices[0]))

    def learn(self, teacher: Candidate, pseudo_labels: pa.Table, plan: RoundPlan) -> Candidate:
        return self.train(
            plan, self.untrained(plan.network), pseudo_labels, lambda _: self.task.teacher_options(teacher.model)
        )

    def next_teacher(self, teacher: Candidate, student: Candidate) -> Candidate:
        return student

    def better(self, best: Candidate, student: Candidate) -> Candidate:
        """Only `soft` may keep an earlier round, and only on the evidence of --val."""
        return student if self.run.settings.preset != "soft" or student.check is None or student.beats(best) else best

    def deliver(self, best: Candidate) -> None:
        super().deliver(best)
        if best.check and self._images_so_far:
            progress = self._images_so_far / sum(part.images for _, _, part in self._rounds)
            self.run.context.milestone(progress, best.check.value, best.check.error)

    def conclude(self, best: Candidate) -> None:
        pass

    def held_out(self, plan: RoundPlan) -> None:
        return None


class FixMatchRecipe(FixedRecipe):
    """It labels as it trains, so a slice is only screened. A round goes on from the one before, if it can."""

    def label(self, teacher: Candidate, plan: RoundPlan) -> pa.Table:
        self._images_so_far += plan.images
        rows = self.run.plan.rows(plan.slices[0])
        screen = self.task.pass_over(plan, f"{plan.name}/screen", self.untrained(plan.network), rows, SCREENING)
        self.run.stages.on_pool(screen)
        return pseudo_labels(self.run, screen)

    def learn(self, teacher: Candidate, pseudo_labels: pa.Table, plan: RoundPlan) -> Candidate:
        start, description = self.untrained(plan.network), self.run.models.description
        goes_on = plan.number > 1 and description(teacher.model) == description(start)
        return self.train(plan, teacher.model if goes_on else start, pseudo_labels)
