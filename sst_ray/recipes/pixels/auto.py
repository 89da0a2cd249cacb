"""`auto` for pixel tasks: a baseline on the labels, then a student that goes on from it with the stream.

On a frozen backbone the baseline teaches, from two views of each crop. Otherwise the teacher is the student's own
running average: it labels a plain crop, and the student must agree on a changed one.
"""

from dataclasses import dataclass
from typing import Any

import pyarrow as pa

from sst_ray.config.schedule import Augment, Schedule
from sst_ray.config.train import TrainSettings
from sst_ray.models.origins import Origin
from sst_ray.recipes.board import Candidate, Candidates
from sst_ray.recipes.measure import STEP_COST, inference_rate
from sst_ray.recipes.pixels.run import Run, hold_out
from sst_ray.recipes.self_training import NOTHING_HELPED
from sst_ray.run.plan import Phase
from sst_ray.run.run import CLOSING_SECONDS

BASELINE_SHARE = 0.25
MOST_EPOCHS = 400
_LAST_SHARE = 0.2  # of each model's training, in which the labels that checked it join in
_FROZEN_STEP_COST = 1.6  # in forward passes over a whole image
_ENOUGH_IMAGES = 4_000  # the input shrinks until the budget shows this many
_LEAST_SIZE = 128


def self_train(run: Run, phases: list[Phase]) -> None:
    settings, inputs, board = run.settings, run.inputs, Candidates(run)
    origin = origin_for(settings)
    start = _sized(run, origin)
    train, check = (
        (inputs.labeled, inputs.val) if inputs.val is not None else hold_out(inputs.labeled, 10, settings.out)
    )
    scoring = 4 + 1.5 * sum(len(rows) for rows in (check, inputs.test) if rows is not None) / inference_rate(run, start)
    school = _School(run, board, origin, train, check, CLOSING_SECONDS + scoring)

    def seconds_for_baseline() -> float:
        fixed = run.runtime.train_start_seconds + 2 * scoring + CLOSING_SECONDS
        run.require(fixed + 10)
        return (BASELINE_SHARE if run.phase.segments else 1) * (run.phase.left() - fixed)

    baseline, checked = school.train("baseline", start, None, run.phase.decide("baseline", seconds_for_baseline))
    board.publish(baseline=baseline, final=baseline)

    best, streams = baseline, []
    for number, phase in enumerate((phase for phase in phases if phase.segments), 1):
        run.phase, name = phase, f"round-{number}"
        images = phase.decide(
            "images", lambda: max(64, int(run.phase.left() * inference_rate(run, start) / _step_cost(run, origin)))
        )
        share = min(1, images / sum(len(segment.rows) for segment in phase.segments))
        for segment in phase.segments:
            streams.append(
                run.screened(f"{name}/screen", start, segment.rows.slice(0, max(1, round(share * len(segment.rows)))))
            )
        seconds = phase.decide(
            "self-train", lambda: run.phase.left() - run.runtime.train_start_seconds - school.reserve
        )
        latest, checked = school.train(name, checked, pa.concat_tables(streams), seconds, best.model)
        # A few held-out images cannot tell close models apart, and the student is then the better bet.
        best = best if best.check and best.beats(latest, 1 if inputs.val is None else 0) else latest
        board.publish(final=best)
    if streams and best is baseline:
        run.note(NOTHING_HELPED)


def origin_for(settings: TrainSettings) -> Origin:
    return Origin.of(settings.model, settings.init, "dinov2-small" if settings.init == "pretrained" else "resnet18")


def _is_frozen(run: Run, origin: Origin) -> bool:
    """On a CPU, training a pretrained transformer gains less than the steps that it costs."""
    return bool(origin.patch) and origin.init != "scratch" and not run.phase.decide("gpus", lambda: run.runtime.gpus)


def _step_cost(run: Run, origin: Origin) -> float:
    return _FROZEN_STEP_COST if _is_frozen(run, origin) else STEP_COST


def _sized(run: Run, origin: Origin) -> str:
    def new(size: int | None) -> str:
        return run.new_model(origin, run.inputs.describe(origin, size), run.settings.seed)

    full = new(run.settings.size)
    if run.settings.size:
        return full
    size = run.description(full).size

    def choose() -> int:
        affordable = run.phase.left() * inference_rate(run, full) / _step_cost(run, origin)
        return min(size, max(_LEAST_SIZE, 16 * round(size * (affordable / _ENOUGH_IMAGES) ** 0.5 / 16)))

    return new(run.phase.decide("size", choose))


@dataclass
class _School:
    run: Run
    board: Candidates
    origin: Origin
    labels: pa.Table  # without those that check
    check: pa.Table | None
    reserve: float

    def train(
        self, name: str, start: str, stream: pa.Table | None, seconds: float, best: str = ""
    ) -> tuple[Candidate, str]:
        """The model, and the key of its state before it saw the labels that check it. `best` has seen them too."""
        run, inputs = self.run, self.run.inputs
        held = len(self.labels) < len(inputs.labeled)
        parts = [("fit", self.labels, 1 - held * _LAST_SHARE, 1.0), ("fit-all", inputs.labeled, _LAST_SHARE, 0.3)]
        fits, teacher = [], start
        objective = "frozen_pixelwise" if _is_frozen(run, self.origin) else "pixelwise"
        for title, labels, share, pace in parts[: 1 + held]:
            tables = [labels] if stream is None else [stream, labels]
            schedule = self._schedule(len(tables), max(1, seconds * share), share, pace)
            options = self._options(None if stream is None else teacher)
            shares = [1 / len(tables)] * len(tables)
            fits.append(
                run.fit(f"{name}/{title}", start, tables, schedule, objective=objective, options=options, shares=shares)
            )
            start = fits[-1].key
            teacher = best if _is_frozen(run, self.origin) else start
        fits[-1].deadline = run.deadline(self.reserve)
        checking = self.board.scoring(f"{name}/validate", fits[0].key, self.check)
        testing = self.board.scoring(f"{name}/evaluate", fits[-1].key, inputs.test)
        run.on_workers(*fits, *checking, *testing)
        scored = self.board.scored(checking, self.check), self.board.scored(testing, inputs.test)
        return self.board.enter(Candidate(name, fits[-1].key, *scored)), fits[0].key

    def _schedule(self, tables: int, seconds: float, share: float, pace: float) -> Schedule:
        run = self.run
        frozen = _is_frozen(run, self.origin)
        each = 16 if run.phase.decide("gpus", lambda: run.runtime.gpus) else 2 if frozen else 4
        batch = tables * run.phase.decide("batch", lambda: each * run.runtime.workers)
        augment = Augment(
            least_area=0.3, colour=0.4, hue=0.05, grey=0.1 * (tables > 1 and not frozen), colour_chance=0.8
        )
        rate = pace * (3e-3 if frozen else 2e-3 * (batch / tables**2 / 4) ** 0.5)
        return Schedule(epochs=MOST_EPOCHS * share, seconds=seconds, batch=batch, lr=rate, augment=augment)

    def _options(self, teacher: str | None) -> dict[str, Any]:
        if _is_frozen(self.run, self.origin):
            return {"teacher": teacher}
        backbone_rate = 1 if self.origin.init == "scratch" else 0.01 if self.origin.patch else 0.5
        options: dict[str, Any] = {"backbone_rate": backbone_rate}
        return options | ({"teacher": teacher, "follow": 0.02, "mix": True} if teacher else {})
