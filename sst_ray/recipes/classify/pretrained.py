"""`auto` from pretrained weights. The first students are new heads on a frozen backbone, and the later ones networks.

Models are compared on --val or on held-out labels, with the classes weighted as in the stream.
"""

from dataclasses import replace

import numpy as np
import pyarrow as pa
import torch

from sst_ray.data.rows import SCHEMA
from sst_ray.engine.embed import Embed
from sst_ray.engine.predict import Predict
from sst_ray.engine.predictor import Outputs
from sst_ray.evaluation.base import Evaluation
from sst_ray.evaluation.metrics import tempered
from sst_ray.methods.embeddings.search import Search
from sst_ray.methods.embeddings.stream_head import is_better_bet
from sst_ray.planning.plan import HeadPlan, ProbePlan, RoundPlan, StudentPlan
from sst_ray.planning.pretrained import backbone_spec, smallest_backbone, wanted_spec
from sst_ray.recipes.base import BaseRecipe
from sst_ray.recipes.candidates import Candidate
from sst_ray.recipes.classify import advice
from sst_ray.recipes.classify.backbone import FrozenBackbone
from sst_ray.recipes.classify.refit import Refit, describe_stream, refit
from sst_ray.recipes.classify.stored_embeddings import leave_note, stored_embeddings
from sst_ray.recipes.classify.symmetry import safe_augment
from sst_ray.recipes.classify.task import Classification
from sst_ray.recipes.classify.unknown import add_detector
from sst_ray.recipes.task import job_of
from sst_ray.run.labelling import SOFT_TOP, pseudo_labels
from sst_ray.tasks.targets import matrix

# In standard errors, on held-out labels.
_COSTLY_SIZE_MARGIN = 3  # for an input size at which not all of the stream can be embedded
_NETWORK_MARGIN = 2  # a network's check is a rough one
_FINETUNE_MARGIN = 1  # few labels check the fine-tune, and a taught network is the better bet when they cannot tell

_PILOT_IMAGES = 500  # of a stream that may be too long, to see how much of it is related


class PretrainedRecipe(BaseRecipe):
    task: Classification
    _backbone: FrozenBackbone  # embeds the stream
    _quickest: FrozenBackbone
    _first_head: Candidate
    _best_head: Candidate
    _probes: ProbePlan
    _latest: list[Embed]  # the last head round's slices
    _labelled: Embed  # the labelled images, embedded as those were

    def __init__(self, task: Classification) -> None:
        super().__init__(task)
        settings, job = self.run.settings, job_of(self.run.settings, self.run.inputs)
        self._wanted = wanted_spec(settings)
        # So that missing weights are refused before Ray starts.
        FrozenBackbone(task, smallest_backbone(job, backbone_spec(settings)))
        if self._wanted:
            self.untrained(job.network(self._wanted, settings.size))
        self._embedded: list[Embed] = []
        self._screening: Refit | None = None  # the latest refit on all slices
        self._refit: Refit | None = None  # that one, or the one on its candidates
        self._networks: list[Candidate] = []

    def inspect(self, draft: RoundPlan) -> None:
        run = self.run
        if isinstance(draft, ProbePlan):
            self.findings.stored = list(stored_embeddings(self.task))
        elif isinstance(draft, HeadPlan) and draft.slices:
            total = sum(len(segment.rows) for segment in run.plan.current.segments)
            if draft.images < total or not self._probes.larger_is_cheap:
                self.findings.related_share = self._related_share()
        elif draft.fits:
            self.findings.symmetry = safe_augment(self.task, self._quickest)

    def baseline(self, plan: RoundPlan) -> Candidate:
        assert isinstance(plan, ProbePlan)
        best = for_stream = self._quickest = FrozenBackbone(self.task, plan.network)
        if plan.larger:
            small, large = best, FrozenBackbone(self.task, plan.larger)
            margins = 0, 0 if plan.larger_is_cheap else _COSTLY_SIZE_MARGIN
            best, for_stream = (small if not large.probes_better(small, margin) else large for margin in margins)
        self._probes, self.findings.best_backbone, self.findings.related = plan, best.network, 0
        self._use(for_stream)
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
        if best in self._networks:
            samples = (stream.labels(), stream.left_out()) if stream else (None, None)
            add_detector(self.task, best, *samples)
            self.deliver(best)
        advice.write_doubtful_labels(run, self._backbone.held_out(self._best_head.model))
        if stream and self._screening:
            describe_stream(run, self._screening, stream)
        is_behind = bool(self._wanted and stream and stream.related) and self._best_head.beats(best)
        if not (is_behind and advice.note_time_limit(run, self.findings.related or 0)):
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

    def _use(self, backbone: FrozenBackbone) -> None:
        self._backbone, self.findings.backbone = backbone, backbone.network
        self._first_head = self._best_head = backbone.candidate("probe", backbone.probe.key)

    def _related_share(self) -> float:
        segments, backbone = self.run.plan.current.segments, self._quickest
        total = sum(len(segment.rows) for segment in segments)
        rows = pa.concat_tables(each.rows.slice(0, 1 + _PILOT_IMAGES * len(each.rows) // total) for each in segments)
        stage = backbone.embedding("baseline/sample-stream", rows)
        self.run.stages.on_one_worker(stage)
        sample = torch.from_numpy(matrix(stage.result(["embedding"]), "embedding"))
        return Search.of(
            backbone.labelled, self.task.labels, sample, total, backbone.probe.choice.with_stream
        ).related_share

    def _embed(self, plan: HeadPlan) -> None:
        run, self._latest = self.run, []
        if not (plan.slices or plan.on_candidates):
            return run.monitor.note("The budget left no time for the stream. Give more with --time.")
        if plan.on_candidates and not self.findings.candidates:  # another test set has left none
            return
        if plan.network != self._backbone.network:
            self._use(FrozenBackbone(self.task, plan.network))
        if plan.on_candidates:
            assert self._screening
            slices = {plan.number: run.stages.locations.current(self._screening.candidates())}
        else:
            slices = dict(enumerate(map(run.plan.rows, plan.slices), plan.number - len(plan.slices) + 1))
        assert plan.label_reserve is not None
        options = {
            "model": self._first_head.model,
            "may_stop": True,
            "deadline": run.clock.deadline(plan.label_reserve),
        }
        self._latest = [
            self._backbone.embedding(f"round-{number}/label", rows, "", plan.int8, **options)
            for number, rows in slices.items()
        ]
        # Eight bits shift embeddings a little, which must not pass for a difference between the sets.
        self._labelled = self._backbone.embedding(f"{plan.name}/compare", run.inputs.labeled, "", plan.int8)
        is_new = not all(stage.record() for stage in self._latest)
        if is_new and plan.slices:
            leave_note(self.task, self._probes, plan)
        run.stages.on_pool(*self._latest, *[self._labelled] * is_new)
        self._embedded += [] if plan.on_candidates else self._latest

    def _new_head(self, plan: HeadPlan) -> Candidate | None:
        if not self._latest:
            return None
        slices = self._latest if plan.on_candidates else self._embedded
        only_nearest = bool(plan.on_candidates and self._screening and self._screening.retrieved)
        found = self._refit = refit(f"{plan.name}/refit", self._backbone, slices, self._labelled, only_nearest)
        self._screening = self._screening if plan.on_candidates else found
        self.findings.related, self.findings.candidates = found.related, found.related + found.borderline
        if not found.has_head:
            return None
        self.candidates.mix = found.mix
        return self.candidates.enter(self._backbone.candidate(plan.name, found.key))

    def _preferred(self, old: Candidate, new: Candidate) -> Candidate:
        if new in self._networks:
            return new if self.candidates.prefers(new, old, self.margin(_NETWORK_MARGIN)) else old
        if not new.check:  # with no label to spare, a stream that has passed the filter is the better bet
            return new
        new_size, old_size = (self.run.models.description(each.model).size for each in (new, old))
        if self.run.inputs.val is not None or old in self._networks or old_size > new_size:
            return new if self.candidates.prefers(new, old) else old
        return new if is_better_bet(new.check, old.check, self.candidates.mix) else old
