"""The networks that `auto` trains, and how each is checked without training on what checks it."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import torch

from sst_ray.config.schedule import Augment, Schedule
from sst_ray.engine.fit import Fit
from sst_ray.engine.predict import Predict
from sst_ray.evaluation.class_scores import ClassScores
from sst_ray.models.origins import Origin
from sst_ray.recipes.board import Candidate, Candidates
from sst_ray.recipes.classify.run import Run
from sst_ray.recipes.measure import STEP_COST, inference_rate

_ENOUGH_IMAGES = 30_000  # the input shrinks until a student can see this many


@dataclass
class Lesson:
    """Stages that are yet to run, and the candidate that they will give."""

    stages: list[Fit | Predict]
    checked: str  # the key of the model that has not seen the labels that check it
    candidate: Callable[[], Candidate]

    @property
    def fits(self) -> list[Fit]:
        return [stage for stage in self.stages if isinstance(stage, Fit)]


@dataclass
class Student:
    run: Run
    board: Candidates
    origin: Origin
    model: str  # the key of what it starts from
    augment: Augment

    @classmethod
    def sized(cls, run: Run, board: Candidates, origin: Origin, augment: Augment, seconds: float) -> "Student":
        """At the size that the user gave, or else the largest that the time allows."""
        inputs, settings = run.inputs, run.settings

        def new(size: int) -> str:
            return run.new_model(origin, origin.describe(inputs.classes, inputs.side, size), settings.seed)

        full = settings.size or origin.suitable_size(inputs.side)
        rate = inference_rate(run, new(full)) / STEP_COST
        wanted = _ENOUGH_IMAGES * (10 if origin.init == "scratch" else 1)
        least = min(full, origin.suitable_size(64 if origin.init == "scratch" else 96))
        size = origin.suitable_size(16 * round(full * min(1, rate * seconds / wanted) ** 0.5 / 16))
        size = run.phase.decide("student size", lambda: settings.size or min(full, max(least, size)))
        return cls(run, board, origin, new(size), augment)

    def scoring_seconds(self) -> float:
        inputs = self.run.inputs
        images = sum(
            len(rows)
            for rows in (inputs.labeled if inputs.val is None else inputs.val, inputs.test)
            if rows is not None
        )
        return 3 + 1.2 * images / inference_rate(self.run, self.model)

    def schedule(self, seconds: float, epochs: float, pace: float = 1, **changes: object) -> Schedule:
        """`pace` scales the learning rate."""
        run = self.run
        scratch = self.origin.init == "scratch"
        on_cpu = 32 if self.origin.patch else 64 if scratch else 128
        per_worker = 128 if run.phase.decide("gpus", lambda: run.runtime.gpus) else on_cpu
        batch = run.phase.decide("batch", lambda: per_worker * run.runtime.workers)
        lr = 2e-3 if scratch else 4e-5 if self.origin.patch else 1.5e-3
        augment = self.augment.but(least_area=0.5, colour=0.2 if scratch else 0.1)
        rate = pace * lr * (batch / 64) ** 0.5
        return Schedule(epochs=epochs, seconds=max(1, seconds), batch=batch, lr=rate, augment=augment).but(**changes)

    def held_out(self) -> tuple[pa.Table, torch.Tensor | None]:
        """Labels to train on, and the marks of those that are held out to check on, if any are."""
        inputs = self.run.inputs
        if inputs.val is not None or not (held := self.run.labels.a_fifth).any():
            return inputs.labeled, None
        return inputs.labeled.filter(~held.numpy()), held

    def on_labels(self, name: str, seconds: float) -> Lesson:
        """Fine-tuning on the labels alone. Those held out to check it join in for the last quarter."""
        train, held = self.held_out()
        epochs = max(100 if self.origin.init != "scratch" else 1000, 20_000 / len(train))
        share = 1 if held is None else 0.75
        pace = 1 if self.origin.init == "scratch" else 0.6
        fits = [
            self.run.fit(
                f"{name}/fit", self.model, [train], self.schedule(share * seconds, epochs, pace, smoothing=0.1)
            )
        ]
        if held is not None:
            schedule = self.schedule(seconds / 4, epochs / 3, pace / 2, smoothing=0.1)
            fits.append(self.run.fit(f"{name}/fit-all", fits[0].key, [self.run.inputs.labeled], schedule))
        return self._lesson(name, fits, held)

    def on_stream(
        self, name: str, stream: pa.Table, seconds: float, deflate: Callable[[np.ndarray], ClassScores]
    ) -> Lesson:
        """Learns the teacher's soft labels, is checked on the true ones, and is then fine-tuned on both.

        Fine-tuning on the few true labels alone would undo what the stream taught.
        """
        run, labeled = self.run, self.run.inputs.labeled
        true_share = float(np.clip(len(labeled) / (len(labeled) + len(stream)), 0.1, 0.6))
        first = run.fit(f"{name}/pretrain", self.model, [stream], self.schedule((1 - true_share) * seconds, 200))
        schedule = self.schedule(true_share * seconds, 200 * true_share, true_share)
        mix = max(0.125, true_share)
        second = run.fit(f"{name}/finetune", first.key, [stream, labeled], schedule, shares=[1 - mix, mix])
        if run.inputs.val is not None or not run.labels.folds:
            return self._lesson(name, [first, second], None)
        return self._lesson(name, [first, second], torch.ones(len(labeled), dtype=torch.bool), deflate)

    def consistent(self, name: str, start: str, stream: pa.Table, seconds: float, mix: list[float] | None) -> Lesson:
        """FixMatch from a model trained on the labels, for when there is no better teacher than the student.

        Its guesses are aligned to the mix, or else evened out.
        """
        run, (train, held) = self.run, self.held_out()
        options = {"objective": "adaptive_match", "shares": [0.75, 0.25], "options": {"mix": mix} if mix else {}}
        share = 1 if held is None else 0.85
        fits = [run.fit(f"{name}/self-train", start, [stream, train], self.schedule(share * seconds, 1000), **options)]
        if held is not None:
            schedule = self.schedule((1 - share) * seconds, 150, 0.25)
            fits.append(run.fit(f"{name}/finetune", fits[0].key, [stream, run.inputs.labeled], schedule, **options))
        return self._lesson(name, fits, held)

    def _lesson(
        self,
        name: str,
        fits: list[Fit],
        held: torch.Tensor | None,
        deflate: Callable[[np.ndarray], ClassScores] | None = None,
    ) -> Lesson:
        """Without --val, the first fit is checked on the `held` labels: the later fits have seen every label."""
        run, board, inputs = self.run, self.board, self.run.inputs
        check = inputs.val if held is None else inputs.labeled.filter(held.numpy())
        checked = fits[0 if inputs.val is None else -1].key
        checking = board.scoring(f"{name}/validate", checked, check)
        testing = board.scoring(f"{name}/evaluate", fits[-1].key, inputs.test)

        def checked_scores() -> ClassScores | None:
            if check is None or held is None:
                return board.scored(checking, check)  # type: ignore[no-any-return]
            scores = run.judged(checking[0], check).scores
            return deflate(scores) if deflate else run.labels.scored(torch.from_numpy(scores), held)

        def candidate() -> Candidate:
            return board.enter(Candidate(name, fits[-1].key, checked_scores(), board.scored(testing, inputs.test)))

        return Lesson([*fits, *checking, *testing], checked, candidate)


def run_lessons(run: Run, lessons: list[Lesson], reserve: float) -> list[Candidate]:
    """Runs them in one start of the workers. Each fit gets a deadline, so a slow start is made up for."""
    ends = run.deadline(reserve)
    for fit in reversed([fit for lesson in lessons for fit in lesson.fits]):
        fit.deadline = ends
        ends -= fit.schedule.seconds or 0
    run.on_workers(*(stage for lesson in lessons for stage in lesson.stages))
    return [lesson.candidate() for lesson in lessons]
