"""Knowledge distillation (Hinton et al. 2015): self-training whose teacher is the model of a finished run."""

import numpy as np
import pyarrow as pa

from sst_ray import storage
from sst_ray.config.distill import DistillSettings
from sst_ray.data import large
from sst_ray.data.rows import SCHEMA
from sst_ray.data.streaming.slices import shuffled
from sst_ray.engine.predictor import SCREENING, Outputs
from sst_ray.errors import InputError
from sst_ray.models.store import find_model
from sst_ray.planning.distill import COMPARED_IMAGES
from sst_ray.planning.plan import RoundPlan
from sst_ray.recipes.base import ContinuingRecipe
from sst_ray.recipes.candidates import Candidate
from sst_ray.recipes.classify import advice
from sst_ray.recipes.classify.symmetry import safe_augment
from sst_ray.recipes.classify.task import Classification
from sst_ray.recipes.classify.unknown import add_detector
from sst_ray.run.labelling import SOFT_TOP, in_order_of, pseudo_labels

_CLOSE_AGREEMENT = 0.95


class DistillRecipe(ContinuingRecipe):
    task: Classification
    holds_out = False  # the teacher has seen all the labels, so none can check its student

    def __init__(self, task: Classification) -> None:
        super().__init__(task)
        settings, classes = self.run.settings, self.run.inputs.classes
        assert isinstance(settings, DistillSettings)
        self._teacher, self._its_labels = self.run.models.copy_of(find_model(settings.teacher)), settings.teacher_labels
        if (theirs := self.run.models.description(self._teacher).classes) != classes:
            differing = min(set(theirs) ^ set(classes))
            raise InputError(
                f"The model of {settings.teacher} and the labelled images differ in their classes, such as "
                f"{differing!r}. Train that run again first, or give --labeled as it was."
            )
        self._compared: pa.Table | None = None

    def inspect(self, draft: RoundPlan) -> None:
        self.findings.symmetry = safe_augment(self.task, None)

    def baseline(self, plan: RoundPlan) -> Candidate:
        baseline, inputs, candidates = super().baseline(plan), self.run.inputs, self.candidates
        sets = {"validate": inputs.val, "evaluate": inputs.test}
        stages = {name: candidates.scoring(f"teacher/{name}", self._teacher, rows) for name, rows in sets.items()}
        self.run.stages.on_workers(*stages["validate"], *stages["evaluate"])
        scores = (candidates.scored(stages[name], rows) for name, rows in sets.items())
        candidates.roles["teacher"] = Candidate("teacher", self._teacher, *scores)
        return baseline

    def label(self, teacher: Candidate, plan: RoundPlan) -> pa.Table | None:
        run = self.run
        if plan.teacher:
            name, outputs = f"{plan.name}/label", Outputs(top=SOFT_TOP, signature=True, unknown=True)
            rows = large.gathered(map(run.plan.rows, plan.slices))
        else:
            assert self._its_labels
            name, outputs = f"{plan.name}/screen", SCREENING
            rows = run.stages.locations.current(large.read_all(storage.parquet_files(self._its_labels)))
        stage = self.task.pass_over(plan, name, self._teacher, rows, outputs, int8=bool(plan.teacher))
        run.stages.on_pool(stage)
        labels = pseudo_labels(run, stage)
        if plan.teacher:
            labels = large.keep(labels, ~large.marks(labels, lambda part: part["unknown"]))
        labels = shuffled(labels.select([*SCHEMA.names, "top", "top_scores"]), 0) if len(labels) else labels
        if compared := min(COMPARED_IMAGES, len(labels) // 10) * (self._compared is None):
            self._compared = large.compact(labels.slice(0, compared))
        self.slices += [labels.slice(compared)] if len(labels) else []
        return pa.concat_tables(self.slices) if self.slices else None

    def learn(self, teacher: Candidate, pseudo_labels: pa.Table | None, plan: RoundPlan) -> Candidate | None:
        return None if pseudo_labels is None else self.train_further(plan, pseudo_labels)

    def better(self, best: Candidate, student: Candidate) -> Candidate:
        return best if best.beats(student) else student

    def conclude(self, best: Candidate) -> None:
        run, stream = self.run, pa.concat_tables(self.slices) if self.slices else None
        if rows := self._compared:
            stage = run.stages.prediction(f"{best.name}/compare", best.model, rows.select(SCHEMA.names), Outputs())
            run.stages.on_one_worker(stage)
            same = np.equal(in_order_of(rows, stage.result(["key", "label"]))["label"], rows["label"])
            agreement = run.summary.content["agreement"] = float(same.mean())
            run.monitor.note(
                f"It agrees with its teacher on {agreement:.1%} of {len(rows):,} stream images that it has not seen."
            )
            if agreement < _CLOSE_AGREEMENT:
                advice.note_time_limit(run, len(stream or []))
        elif run.inputs.stream and not stream:
            run.monitor.note(
                "The teacher found no image of its classes in the stream, so the model has the labels alone."
            )
        add_detector(self.task, best, stream, None)
        self.candidates.publish(final=best)
