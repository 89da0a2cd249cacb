"""`auto` from pretrained weights. The first students are new heads on a frozen backbone, and the later ones networks.

Models are compared on --val or on held-out labels, with the classes weighted as in the stream.
"""

from dataclasses import replace

import numpy as np
import pyarrow as pa

from sst_ray.data.rows import SCHEMA
from sst_ray.data.streaming.slices import shuffled
from sst_ray.engine.predict import Predict
from sst_ray.engine.predictor import Outputs
from sst_ray.evaluation.base import Evaluation
from sst_ray.evaluation.metrics import tempered
from sst_ray.planning.plan import HeadPlan, ProbePlan, RoundPlan, StudentPlan
from sst_ray.planning.pretrained import backbone_spec, smallest_backbone, wanted_spec
from sst_ray.recipes.base import BaseRecipe
from sst_ray.recipes.candidates import Candidate
from sst_ray.recipes.classify import advice
from sst_ray.recipes.classify.backbone import FrozenBackbone
from sst_ray.recipes.classify.refit import Refit, refit
from sst_ray.recipes.classify.symmetry import safe_augment
from sst_ray.recipes.classify.task import Classification
from sst_ray.recipes.label_next import write_label_next
from sst_ray.recipes.task import job_of
from sst_ray.run.labelling import SOFT_TOP, pseudo_labels

# In standard errors, on held-out labels.
_COSTLY_SIZE_MARGIN = 3  # for an input size at which not all of the stream can be embedded
_NETWORK_MARGIN = 2  # a network's check is a rough one
_FINETUNE_MARGIN = 1  # few labels check the fine-tune, and a taught network is the better bet when they cannot tell
_COMPARED_IMAGES = 256


class PretrainedRecipe(BaseRecipe):
    task: Classification
    _backbone: FrozenBackbone  # embeds the stream
    _quickest: FrozenBackbone
    _first_head: Candidate
    _best_head: Candidate
    _compared: Predict

    def __init__(self, task: Classification) -> None:
        super().__init__(task)
        settings, job = self.run.settings, job_of(self.run.settings, self.run.inputs)
        self._wanted = wanted_spec(settings)
        # So that missing weights are refused before Ray starts.
        FrozenBackbone(task, smallest_backbone(job, backbone_spec(settings)))
        if self._wanted:
            self.untrained(job.network(self._wanted, settings.size))
        self._embedded: list[Predict] = []
        self._refit: Refit | None = None
        self._networks: list[Candidate] = []

    def inspect(self, draft: RoundPlan) -> None:
        if draft.fits:
            self.findings.symmetry = safe_augment(self.task, self._quickest)

    def baseline(self, plan: RoundPlan) -> Candidate:
        assert isinstance(plan, ProbePlan)
        best = self._backbone = self._quickest = FrozenBackbone(self.task, plan.network)
        if plan.larger:
            small, large = best, FrozenBackbone(self.task, plan.larger)
            margins = 0, 0 if plan.larger_is_cheap else _COSTLY_SIZE_MARGIN
            best, self._backbone = (small if not large.probes_better(small, margin) else large for margin in margins)
        self.findings.backbone, self.findings.related = self._backbone.network, 0
        self._first_head = self._best_head = self._backbone.candidate("probe", self._backbone.probe.key)
        baseline = self.candidates.enter(best.candidate("baseline", best.probe.key))
        self.candidates.roles["baseline"] = baseline
        return baseline

    def label(self, teacher: Candidate, plan: RoundPlan) -> pa.Table | None:
        if isinstance(plan, HeadPlan):
            self._embed(plan)  # the new head makes its own labels from the embeddings
        if not (isinstance(plan, StudentPlan) and self._refit and self._refit.related):
            return None
        labels = self.run.stages.locations.current(self._refit.labels())
        if not plan.teacher:
            return labels
        outputs = Outputs(top=SOFT_TOP, signature=True)
        stage = self.task.pass_over(plan, f"{plan.name}/relabel", teacher.model, labels.select(SCHEMA.names), outputs)
        self.run.stages.on_pool(stage)
        return pseudo_labels(self.run, stage)

    def learn(self, teacher: Candidate, pseudo_labels: pa.Table | None, plan: RoundPlan) -> Candidate | None:
        if isinstance(plan, HeadPlan):
            return self._new_head(plan)
        if isinstance(plan, StudentPlan) and pseudo_labels is None:  # another test set has left nothing related
            return None
        tunes_backbone = isinstance(plan, StudentPlan) and plan.tunes_backbone
        network = self.train(
            plan, self._best_head.model if tunes_backbone else self.untrained(plan.network), pseudo_labels
        )
        self._networks.append(network)
        if not isinstance(plan, StudentPlan):
            roles = self.candidates.roles
            roles["baseline"] = (
                network if network.beats(roles["baseline"], self.margin(_NETWORK_MARGIN)) else roles["baseline"]
            )
            roles |= {"own_finetune": network} if self._wanted else {}
        return network

    def next_teacher(self, teacher: Candidate, student: Candidate) -> Candidate:
        """A network teaches once it is better than the best head."""
        if student not in self._networks:
            self._best_head = self._preferred(self._first_head, student)
            student = self._best_head
            teacher = teacher if teacher in self._networks else student
        teacher = self._preferred(teacher, student)
        self.findings.teaching_round = teacher.name if teacher in self._networks else None
        return teacher

    def better(self, best: Candidate, student: Candidate) -> Candidate:
        if not self._wanted:
            return self._preferred(best, student)
        if student not in self._networks or best not in self._networks:  # only that architecture will do
            return student if student in self._networks else best
        margin = self.margin(_FINETUNE_MARGIN) if best is self.candidates.roles["own_finetune"] else 0
        return best if self.candidates.prefers(best, student, margin) else student

    def deliver(self, best: Candidate) -> None:
        if best in self._networks or not self._wanted:
            super().deliver(best)

    def conclude(self, best: Candidate) -> None:
        run, stream = self.run, self._refit
        advice.write_doubtful_labels(run, self._backbone.held_out(self._best_head.model))
        if stream and stream.related:
            write_label_next(run, run.stages.locations.current(stream.worth_labelling()))
            run.summary.content["pseudo_labels"] = f"stages/{stream.key}/labels.parquet"
        if stream and (unused := stream.seen - stream.related):
            run.monitor.note(f"{unused:,} of {stream.seen:,} stream images look unrelated, and were not used.")
        super().conclude(best)

    def held_out(self, plan: RoundPlan) -> tuple[pa.Table, pa.Table] | None:
        """A student's first fit sees no true label, so all of them check it."""
        labeled, held_out = self.run.inputs.labeled, self.task.held_out
        return (labeled, labeled) if held_out and isinstance(plan, StudentPlan) else held_out

    def held_out_scores(self, plan: RoundPlan, stage: Predict) -> Evaluation:
        """A student's teacher has seen the labels, so the student's scores on them are too good.

        A linear head taught in the same way has the same advantage, and cross-validation shows how large that is.
        """
        if not (isinstance(plan, StudentPlan) and self._refit):
            return super().held_out_scores(plan, stage)
        stored = self._backbone.stored_head(self._refit.key)
        student = self.task.class_scores(stage, self.run.inputs.labeled)
        found = list(map(self.task.labels.scored, (student, stored["held_out"], stored["imitation"])))
        own, fair, flattered = (tempered(each.scores, each.best_temperature()) for each in found)
        scores = np.clip(own + fair - flattered, 0.1 * own, None)
        return replace(found[0], scores=tempered(scores, 1 / found[0].best_temperature()))  # on its own scale again

    def _embed(self, plan: HeadPlan) -> None:
        run, model, outputs = self.run, self._first_head.model, Outputs(signature=True, embedding=True)
        if not plan.slices:
            return run.monitor.note("The budget left no time for the stream. Give more with --time.")
        stages = [
            self.task.pass_over(plan, f"round-{number}/label", model, run.plan.rows(part), outputs, int8=plan.int8)
            for number, part in enumerate(plan.slices, plan.number - len(plan.slices) + 1)
        ]
        # Eight bits shift embeddings a little, which must not pass for a difference between the sets.
        sample = shuffled(run.inputs.labeled, 0).slice(0, _COMPARED_IMAGES)
        labelled = run.stages.prediction(f"{plan.name}/compare", model, sample, Outputs(embedding=True), int8=plan.int8)
        run.stages.on_pool(*stages, labelled)
        self._embedded += stages
        self._compared = labelled

    def _new_head(self, plan: HeadPlan) -> Candidate | None:
        if not plan.slices:
            return None
        self._refit = refit(f"{plan.name}/refit", self._backbone, self._embedded, self._compared)
        self.findings.related = self._refit.related
        if not self._refit.related:
            return None
        self.candidates.mix = self._refit.mix
        return self.candidates.enter(self._backbone.candidate(plan.name, self._refit.key))

    def _preferred(self, old: Candidate, new: Candidate) -> Candidate:
        if new in self._networks:
            return new if self.candidates.prefers(new, old, self.margin(_NETWORK_MARGIN)) else old
        # With no label to spare, a stream that has passed the filter is the better bet.
        return new if not new.check or self.candidates.prefers(new, old) else old
