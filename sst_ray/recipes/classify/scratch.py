"""`auto` without outside weights. There is no better teacher than the student, so it teaches itself as it trains."""

import pyarrow as pa
import torch

from sst_ray.engine.predictor import Outputs
from sst_ray.methods.embeddings.class_mix import estimate_mix
from sst_ray.planning.plan import RoundPlan
from sst_ray.recipes.base import ContinuingRecipe
from sst_ray.recipes.candidates import Candidate
from sst_ray.recipes.classify import advice
from sst_ray.recipes.classify.symmetry import safe_augment
from sst_ray.recipes.classify.task import Classification
from sst_ray.recipes.classify.unknown import add_detector
from sst_ray.run.labelling import pseudo_labels
from sst_ray.tasks.targets import class_numbers

_MARGIN_ON_HELD_OUT = 0.5  # standard errors. A tie is likely, and the model that saw more data is the better bet


class ScratchRecipe(ContinuingRecipe):
    task: Classification

    def inspect(self, draft: RoundPlan) -> None:
        self.findings.symmetry = safe_augment(self.task, None)

    def label(self, teacher: Candidate, plan: RoundPlan) -> pa.Table:
        name, outputs = f"{plan.name}/label", Outputs(top=2, signature=True)
        stages = [
            self.task.pass_over(plan, name, teacher.model, self.run.plan.rows(part), outputs) for part in plan.slices
        ]
        self.run.stages.on_pool(*stages)
        self.slices += [pseudo_labels(self.run, stage) for stage in stages]
        return pa.concat_tables(self.slices)

    def learn(self, teacher: Candidate, pseudo_labels: pa.Table, plan: RoundPlan) -> Candidate:
        mix = self._class_mix(teacher, pseudo_labels)
        self.candidates.mix = mix.numpy()
        options = {} if plan.evens_out_classes else {"mix": [round(share, 4) for share in mix.tolist()]}
        return self.train_further(plan, pseudo_labels, lambda _: options)

    def better(self, best: Candidate, student: Candidate) -> Candidate:
        margin = self.margin(_MARGIN_ON_HELD_OUT)
        return best if self.candidates.prefers(best, student, margin) else student

    def conclude(self, best: Candidate) -> None:
        stream = pa.concat_tables(self.slices) if self.slices else None
        add_detector(self.task, best, stream, None)
        self.deliver(best)
        if stream:
            advice.write_least_sure(self.run, stream)
        if best.check and self.run.inputs.val is None:
            advice.write_doubtful_labels(self.run, best.check)
        super().conclude(best)

    def _class_mix(self, teacher: Candidate, stream: pa.Table) -> torch.Tensor:
        labels, check = self.task.labels, teacher.check
        counts = torch.from_numpy(class_numbers(stream, self.run.inputs.classes)).bincount(minlength=labels.classes)
        # A few held-out labels may all be right by chance.
        error_rate = (len(check) * (1 - check.value) + 1) / (len(check) + 2) if check else 0.5
        return estimate_mix(counts.float(), error_rate, labels.targets.sum(0))
