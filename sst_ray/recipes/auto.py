"""Streaming Self-Training planned to fit a budget, with capacity growing from a linear head to a whole network.

    baseline   a linear head on a frozen teacher, from the labels alone
    a round    for each source: embed a slice, keep what is related, spread the labels over it, refit the head
    a round    with the time that is left: a network learns the head's soft labels

What is delivered is the best of these on --val or on held-out labels.
"""

from dataclasses import dataclass, field

import numpy as np

from sst_ray.data.slices import shuffled
from sst_ray.models.origins import Origin
from sst_ray.recipes import advice
from sst_ray.recipes.board import Board, Candidate, Scored
from sst_ray.recipes.measure import inference_rate
from sst_ray.recipes.plan import Phase
from sst_ray.recipes.refit import Refit, refit, refit_seconds
from sst_ray.recipes.run import CLOSING_SECONDS, Run
from sst_ray.recipes.students import STEP_COST, Student, run_lessons
from sst_ray.recipes.symmetry import safe_augment
from sst_ray.recipes.teacher import Probed, labels_only_teacher
from sst_ray.stages.predict import Outputs, Predict
from sst_ray.tasks.metrics import best_temperature, tempered

_MOST_SLICE = 1_000_000  # each image's embedding is stored, at about 9 kB
_INT8_SPEEDUP = 2.5  # at most; labelling stops at its deadline if it is less
_INT8_REPAYS_SECONDS = 30
_LABEL_SHARE = 0.45  # of the time left, when a network is to be trained as well
_MANY_LABELS = 50  # a class; with these, fine-tuning may beat a probe


def self_train(run: Run, phases: list[Phase]) -> None:
    settings = run.settings
    if settings.model:
        origin = Origin.of(settings.model, settings.init)
        run.new_model(origin, origin.describe(run.inputs.classes, run.inputs.side, settings.size), settings.seed)
    best, teacher = labels_only_teacher(run)
    board = Board(run)
    baseline = board.enter(best.trunk.candidate("baseline", best.key))
    probe = baseline if teacher is best else teacher.trunk.candidate("probe", teacher.key)
    state = _Auto(run, board, teacher, probe, baseline, teacher=probe, best=baseline)
    state.publish()
    for phase in phases:
        run.phase = phase
        state.refit_head()
        state.train_networks()
    state.conclude()


@dataclass
class _Auto:
    run: Run
    board: Board
    probed: Probed
    probe: Candidate
    baseline: Candidate  # the best on the labels alone
    teacher: Candidate  # the best head
    best: Candidate
    networks: list[Candidate] = field(default_factory=list)  # the first is fine-tuned on the labels alone, if any is
    own: Candidate | None = None
    slices: list[Predict] = field(default_factory=list)
    stream: Refit | None = None
    rounds: int = 0

    def refit_head(self) -> None:
        run, phase = self.run, self.run.phase
        rate = inference_rate(run, self.probed.trunk.key)
        available = sum(len(segment.rows) for segment in phase.segments)
        plan = phase.decide("labelling", lambda: self._plan_labelling(rate, available))
        if not plan["images"]:
            run.note("The budget left no time for the stream. Give more with --time.")
            return
        fresh = []
        for segment in phase.segments:
            self.rounds += 1
            rows = segment.rows.slice(0, max(1, len(segment.rows) * plan["images"] // available))
            outputs = Outputs(signature=True, embedding=True)
            options = {"int8": plan["int8"], "may_stop": True, "deadline": run.deadline(phase.left() - plan["seconds"])}
            fresh.append(run.prediction(f"round-{self.rounds}/label", self.probe.model, rows, outputs, **options))
        # Eight bits shift embeddings a little, which must not pass for a difference between the sets.
        sample = shuffled(run.inputs.labeled, 0).slice(0, 256)
        like = run.prediction(
            f"round-{self.rounds}/compare", self.probe.model, sample, Outputs(embedding=True), int8=plan["int8"]
        )
        run.on_pool(*fresh, like)
        self.slices += fresh

        name = f"round-{self.rounds}"
        self.stream = refit(f"{name}/refit", self.probed, self.slices, like)
        if self.stream.related:
            candidate = self.board.enter(self.probed.trunk.candidate(name, self.stream.key))
            self.teacher = candidate if candidate.beats(self.probe) else self.probe
            self.best = candidate if candidate.beats(self.best) else self.best
            self.publish()

    def _plan_labelling(self, rate: float, available: int) -> dict[str, float]:
        """Labelling pays best, so it takes all the time unless a network could be trained well in part of it."""
        run, classes = self.run, len(self.run.inputs.classes)
        wanted = min(available, _MOST_SLICE)
        left = run.phase.left() - CLOSING_SECONDS
        int8 = (
            not run.runtime.gpus
            and run.settings.precision == "auto"
            and min(left, wanted / rate) > _INT8_REPAYS_SECONDS
        )
        fastest = rate * (_INT8_SPEEDUP if int8 else 1.3)
        left -= refit_seconds(min(wanted, int(left * fastest * 0.7)), classes)
        ample = _LABEL_SHARE * left * rate > max(40_000, 400 * classes)
        seconds = _LABEL_SHARE * left if run.settings.model or ample else left
        working = seconds - run.runtime.pool_start_seconds
        return {"images": min(wanted, int(working * fastest)) if working > 3 else 0, "seconds": seconds, "int8": int8}

    def train_networks(self) -> None:
        run, settings, phase = self.run, self.run.settings, self.run.phase
        related = self.stream.related if self.stream else 0
        left = phase.decide(
            "seconds for networks", lambda: phase.left() - CLOSING_SECONDS - run.runtime.train_start_seconds
        )
        many = len(run.inputs.labeled) >= _MANY_LABELS * len(run.inputs.classes)
        with_own = self.own is None and bool(settings.model or many or not related)
        if not settings.model and (settings.auto.student == "none" or left < 45 or not (related or with_own)):
            return
        student = self._student(left)
        left -= student.scoring_seconds() * (with_own + bool(related))
        if settings.model and self.own is None:
            phase.decide("fits", lambda: run.require(phase.left() - left + 10))
        elif left * inference_rate(run, student.model) / STEP_COST < 3000:
            return

        lessons = []
        own_seconds = left * (0.2 if related else 1) * with_own
        if with_own:
            lessons.append(student.on_labels("finetune", own_seconds))
        if self.stream and related:
            self.rounds += 1
            lessons.append(
                student.on_stream(f"round-{self.rounds}", self.stream.labels(), left - own_seconds, self._deflate)
            )
        for at, candidate in enumerate(
            run_lessons(run, lessons, CLOSING_SECONDS + student.scoring_seconds() * len(lessons))
        ):
            self.networks.append(candidate)
            if with_own and at == 0:
                self.own = candidate
                if candidate.beats(self.baseline, 1):  # it was checked on fewer images, so it has to be clearly better
                    self.baseline = candidate
            if candidate.beats(self.best, 1 if candidate is self.own else 0):
                self.best = candidate
        self.publish()

    def _student(self, seconds: float) -> Student:
        run, settings = self.run, self.run.settings
        augment = safe_augment(run, self.probed.trunk)
        if settings.auto.student == "teacher":
            from sst_ray.recipes.teacher import teacher_origin

            return Student(run, self.board, teacher_origin(run, False), self.teacher.model, augment)
        default = "resnet50" if run.phase.decide("gpus", lambda: run.runtime.gpus) else "resnet18"
        return Student.sized(
            run,
            self.board,
            Origin.of(settings.model or settings.auto.student, settings.init, default),
            augment,
            seconds,
        )

    def _deflate(self, student: Scored) -> Scored:
        """A student never sees the true labels, but its teacher did, so its scores on them are too good.

        A linear head taught in the same way has the same advantage, and cross-validation shows how large that is.
        """
        assert self.stream
        stored = self.probed.trunk.stored_head(self.stream.key)
        own, fair, flattered = (
            tempered(scores, best_temperature(scores, student.truth))
            for scores in (student.scores, stored["held_out"].numpy(), stored["imitation"].numpy())
        )
        scores = np.clip(own + fair - flattered, 0.1 * own, None)
        return Scored(scores / scores.sum(1, keepdims=True), student.truth)

    def publish(self) -> None:
        if not self.run.settings.model:
            self.board.publish(baseline=self.baseline, final=self.best)
        elif self.own:
            final = self.own
            for network in self.networks:
                final = network if network.beats(final) else final
            self.board.publish(baseline=self.baseline, final=final, own_finetune=self.own)

    def conclude(self) -> None:
        run, stream = self.run, self.stream
        advice.write_doubtful_labels(run, self.probed.trunk.held_out(self.teacher.model))
        if stream and stream.related:
            advice.write_label_next(run, stream.worth_labelling())
            run.summary.content["pseudo_labels"] = f"stages/{stream.key}/labels.parquet"
        if stream and stream.related < stream.seen:
            run.note(
                f"{stream.seen - stream.related:,} of {stream.seen:,} stream images look unrelated, and were not used."
            )
        if self.board.roles["final"] in (self.baseline, self.own):
            run.note(advice.NOTHING_HELPED)
