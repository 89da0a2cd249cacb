"""Streaming Self-Training planned to fit a budget, with capacity growing from a linear head to a whole network.

    baseline   a linear head on a frozen teacher, from the labels alone
    a round    for each source: embed a slice, keep what is related, spread the labels over it, refit the head
    a round    with the time that is left: a network learns the head's soft labels

What is delivered is the best of these on --val or on held-out labels, with the classes weighted as in the stream.
"""

from dataclasses import dataclass, field, replace

import numpy as np
import torch

from sst_ray.data.streaming.slices import shuffled
from sst_ray.engine.predict import Predict
from sst_ray.engine.predictor import Outputs
from sst_ray.evaluation.class_scores import ClassScores
from sst_ray.evaluation.metrics import tempered
from sst_ray.models.origins import Origin
from sst_ray.recipes.board import Candidate, Candidates
from sst_ray.recipes.classify import advice
from sst_ray.recipes.classify.refit import Refit, refit, refit_seconds
from sst_ray.recipes.classify.run import Run
from sst_ray.recipes.classify.students import Student, run_lessons
from sst_ray.recipes.classify.symmetry import safe_augment
from sst_ray.recipes.classify.teacher import FrozenBackbone, Probed, labels_only_teacher, other_architecture
from sst_ray.recipes.label_next import write_label_next
from sst_ray.recipes.measure import STEP_COST, inference_rate
from sst_ray.recipes.self_training import NOTHING_HELPED
from sst_ray.run.plan import Phase
from sst_ray.run.run import CLOSING_SECONDS

_MOST_SLICE = 1_000_000  # each image's embedding is stored, at about 9 kB
_INT8_SPEEDUP = 2.5  # at most; labelling stops at its deadline if it is less
_INT8_REPAYS_SECONDS = 30
_LABEL_SHARE = 0.45  # of the time left, when a network is to be trained as well
_OWN_SHARE = 0.2  # of the networks' time, for fine-tuning on the labels alone
_NETWORK_MARGIN = 2  # standard errors
_MANY_LABELS = 50  # a class; with these, fine-tuning may beat a probe
_LEAST_NETWORK_SECONDS = 30
_LEAST_NETWORK_IMAGES = 3000
_ENOUGH_TO_TUNE_TEACHER = 50_000  # images


def self_train(run: Run, phases: list[Phase]) -> None:
    wanted = other_architecture(run)
    if wanted:  # so that missing weights are refused now
        description = wanted.describe(run.inputs.classes, run.inputs.side, run.settings.size)
        run.new_model(wanted, description, run.settings.seed)
    best, teacher, quickest = labels_only_teacher(run, _LEAST_NETWORK_SECONDS if wanted else 0)
    board = Candidates(run)
    baseline = board.enter(best.trunk.candidate("baseline", best.key))
    probe = baseline if teacher is best else teacher.trunk.candidate("probe", teacher.key)
    state = _Auto(run, board, wanted, teacher, quickest.trunk, probe, baseline, head=probe, best=baseline)
    state.publish()
    for phase in phases:
        run.phase = phase
        if phase.segments:
            state.refit_head()
        state.train_networks()
    state.conclude()


@dataclass
class _Auto:
    run: Run
    board: Candidates
    wanted: Origin | None  # the architecture to deliver, unless the teacher's will do
    teacher: Probed
    quickest: FrozenBackbone
    probe: Candidate  # the teacher's first head
    baseline: Candidate  # the best model on the labels alone
    head: Candidate  # the teacher's best head
    best: Candidate
    own: Candidate | None = None  # the student's architecture on the labels alone
    students: list[Candidate] = field(default_factory=list)
    slices: list[Predict] = field(default_factory=list)
    stream: Refit | None = None
    rounds: int = 0

    def refit_head(self) -> None:
        run, phase, model = self.run, self.run.phase, self.probe.model
        rate = inference_rate(run, self.teacher.trunk.key)
        available = sum(len(segment.rows) for segment in phase.segments)
        plan = phase.decide("labelling", lambda: self._plan_labelling(rate, available))
        if not plan["images"]:
            run.note("The budget left no time for the stream. Give more with --time.")
            return
        outputs = Outputs(signature=True, embedding=True)
        options = {"int8": plan["int8"], "may_stop": True, "deadline": run.deadline(phase.left() - plan["seconds"])}
        fresh = []
        for segment in phase.segments:
            self.rounds += 1
            rows = segment.rows.slice(0, max(1, len(segment.rows) * plan["images"] // available))
            fresh.append(run.prediction(f"round-{self.rounds}/label", model, rows, outputs, **options))
        # Eight bits shift embeddings a little, which must not pass for a difference between the sets.
        name, sample = f"round-{self.rounds}", shuffled(run.inputs.labeled, 0).slice(0, 256)
        like = run.prediction(f"{name}/compare", model, sample, Outputs(embedding=True), int8=plan["int8"])
        run.on_pool(*fresh, like)

        self.slices += fresh
        self.stream = refit(f"{name}/refit", self.teacher, self.slices, like)
        if self.stream.related:
            candidate = self.board.enter(self.teacher.trunk.candidate(name, self.stream.key))
            self.board.mix = self.stream.mix
            # With no label to spare, a stream that has passed the filter is the better bet.
            untested = not candidate.check
            self.head = candidate if untested or self.board.prefers(candidate, self.probe) else self.probe
            self.best = candidate if untested or self.board.prefers(candidate, self.best) else self.best
            self.publish()

    def _plan_labelling(self, rate: float, available: int) -> dict[str, float]:
        """Labelling pays best, so it takes all the time unless a network could be trained well in part of it."""
        run, runtime, classes = self.run, self.run.runtime, len(self.run.inputs.classes)
        images = min(available, _MOST_SLICE)
        left = run.phase.left() - CLOSING_SECONDS
        repays = min(left, images / rate) > _INT8_REPAYS_SECONDS
        int8 = repays and not runtime.gpus and run.settings.precision == "auto"
        fastest = rate * (_INT8_SPEEDUP if int8 else 1.3)
        left -= refit_seconds(min(images, int(left * fastest * 0.7)), classes)
        if self.wanted or _LABEL_SHARE * left * rate > max(40_000, 400 * classes):
            left = _LABEL_SHARE * (left - runtime.train_start_seconds)
        working = left - runtime.pool_start_seconds
        return {"images": min(images, int(working * fastest)) if working > 3 else 0, "seconds": left, "int8": int8}

    def train_networks(self) -> None:
        run, phase = self.run, self.run.phase
        stream = self.stream if self.stream and self.stream.related else None
        many = len(run.inputs.labeled) >= _MANY_LABELS * len(run.inputs.classes)
        with_own = self.own is None and bool(self.wanted or many or not stream)
        needed = bool(self.wanted and with_own)

        def seconds_left() -> float:
            return phase.left() - CLOSING_SECONDS - run.runtime.train_start_seconds

        declined = run.settings.auto.student == "none" and not self.wanted
        left = phase.decide("seconds before networks", seconds_left)
        if not needed and (declined or left < _LEAST_NETWORK_SECONDS or not (stream or with_own)):
            return
        student = self._student(left, may_be_teacher=not with_own)
        if student is None:
            return
        scoring = student.scoring_seconds() * (with_own + bool(stream))
        left = phase.decide("seconds for networks", seconds_left) - scoring
        if not needed and left * inference_rate(run, student.model) / STEP_COST < _LEAST_NETWORK_IMAGES:
            return

        own_seconds = with_own * left * (_OWN_SHARE if stream else 1)
        lessons = [student.on_labels("finetune", own_seconds)] if with_own else []
        if stream:
            self.rounds += 1
            lessons.append(
                student.on_stream(f"round-{self.rounds}", stream.labels(), left - own_seconds, self._deflate)
            )
        trained = run_lessons(run, lessons, CLOSING_SECONDS + scoring)
        # Without --val a network's check is a rough one, and a small network seldom passes its teacher.
        margin = _NETWORK_MARGIN if run.inputs.val is None else 0
        for network in trained:
            self.best = network if self.board.prefers(network, self.best, margin) else self.best
        if with_own:
            self.own = trained.pop(0)
            self.baseline = self.own if self.own.beats(self.baseline, margin) else self.baseline
        self.students += trained
        self.publish()

    def _student(self, seconds: float, may_be_teacher: bool) -> Student | None:
        """The teacher itself where the time allows it, or else a smaller network."""
        run, settings, trunk = self.run, self.run.settings, self.teacher.trunk
        choice, origin = settings.auto.student, self.wanted
        if origin is None and choice not in (None, "teacher"):
            origin = Origin.of(choice, "pretrained")
        if origin is None and trunk.origin.patch:
            affordable = seconds * inference_rate(run, trunk.key) / STEP_COST > _ENOUGH_TO_TUNE_TEACHER
            only_choice = choice == "teacher" or settings.model or settings.init != "pretrained"
            if may_be_teacher and (affordable or only_choice):
                return Student(run, self.board, trunk.origin, self.head.model, safe_augment(run, self.quickest))
            if only_choice:
                return None
            origin = Origin.of("resnet50" if affordable else "resnet18", "pretrained")
        return Student.sized(run, self.board, origin or trunk.origin, safe_augment(run, self.quickest), seconds)

    def _deflate(self, student: np.ndarray) -> ClassScores:
        """A student never sees the true labels, but its teacher did, so its scores on them are too good.

        A linear head taught in the same way has the same advantage, and cross-validation shows how large that is.
        """
        assert self.stream
        stored = self.teacher.trunk.stored_head(self.stream.key)
        found = list(map(self.run.labels.scored, (torch.from_numpy(student), stored["held_out"], stored["imitation"])))
        own, fair, flattered = (tempered(each.scores, each.best_temperature()) for each in found)
        scores = np.clip(own + fair - flattered, 0.1 * own, None)
        return replace(found[0], scores=tempered(scores, 1 / found[0].best_temperature()))  # on its own scale again

    def publish(self) -> None:
        if not self.wanted:
            self.board.publish(baseline=self.baseline, final=self.best)
        elif self.own:
            final = self.own
            for student in self.students:
                # Few labels check the fine-tune, and a taught network is the better bet when they cannot tell.
                margin = 1 if final is self.own and self.run.inputs.val is None else 0
                final = final if self.board.prefers(final, student, margin) else student
            self.board.publish(baseline=self.baseline, final=final, own_finetune=self.own)

    def conclude(self) -> None:
        run, stream = self.run, self.stream
        advice.write_doubtful_labels(run, self.teacher.trunk.held_out(self.head.model))
        if stream and stream.related:
            write_label_next(run, stream.worth_labelling())
            run.summary.content["pseudo_labels"] = f"stages/{stream.key}/labels.parquet"
        if stream and (unused := stream.seen - stream.related):
            run.note(f"{unused:,} of {stream.seen:,} stream images look unrelated, and were not used.")
        if run.inputs.stream and self.board.roles["final"] in (self.baseline, self.own):
            run.note(NOTHING_HELPED)
