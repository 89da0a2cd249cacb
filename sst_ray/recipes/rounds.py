"""Algorithm 1 of the Streaming Self-Training paper, with the rounds that the settings give.

FixMatch, which the paper compares it with, takes the place of a round's labelling and two fits.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple

import pyarrow as pa

from sst_ray.config.schedule import Schedule
from sst_ray.config.train import Round
from sst_ray.engine.fit import Fit
from sst_ray.engine.predictor import SCREENING
from sst_ray.methods import fixmatch
from sst_ray.models.origins import Origin
from sst_ray.recipes.board import Candidate, Candidates
from sst_ray.recipes.measure import inference_rate
from sst_ray.recipes.self_training import SelfTraining
from sst_ray.recipes.slicing import slices
from sst_ray.run.labelling import pseudo_labels
from sst_ray.run.plan import Phase

# Under a budget, the most that each may take. What one leaves goes to those that follow.
_BASELINE_SHARE, _LABEL_SHARE, _SCREEN_SHARE, _FINETUNE_SHARE = 0.25, 0.3, 0.1, 0.2


@dataclass
class _Step:
    name: str
    settings: Round
    rows: pa.Table
    student: str
    phase: Phase

    @property
    def work(self) -> float:
        return self.settings.pretrain.step_count(len(self.rows)) * self.settings.pretrain.batch


class _Allowance(NamedTuple):
    """Keys hold the share of the budget and not the measured time, so the trials of a sweep agree on them."""

    nominal: float
    seconds: float

    def part(self, share: float) -> "_Allowance":
        return _Allowance(self.nominal * share, self.seconds * share)


@dataclass
class _RoundTime:
    """The part of the budget that the first of the `coming` rounds has."""

    run: SelfTraining
    coming: list[_Step]
    share: float  # of what is left
    overall: float  # of all of it

    def deadline(self, stage: str, part: float) -> float | None:
        """For the pass over the slice that comes before training."""
        allowed = self._allow(stage, part)
        return self.run.deadline(self.run.phase.left() - allowed.seconds) if allowed else None

    def for_training(self) -> _Allowance | None:
        return self._allow("fit", 1)

    def _allow(self, stage: str, part: float) -> _Allowance | None:
        step = self.coming[0]
        return _allow(self.run, f"{step.name}/{stage}", step.student, self.coming, self.share * part, self.overall)


def self_train(run: SelfTraining, phases: list[Phase]) -> None:
    settings, labeled, board = run.settings, run.inputs.labeled, Candidates(run)
    start = _untrained(run, settings.baseline_model, None, 0)
    steps = _lay_out(run, phases)

    share = _BASELINE_SHARE if phases[0].segments else 1
    allowed = _allow(run, "baseline", start, steps, share, share, starts=1)
    fit = _fit(run, "baseline/fit", start, [labeled], settings.supervised, allowed, **run.on_labels)
    teacher = best = _train_and_score(run, board, "baseline", [fit])
    board.publish(baseline=teacher, final=teacher)

    for at, step in enumerate(steps):
        run.phase = step.phase
        coming = [later for later in steps[at:] if later.phase is step.phase]
        share = step.work / sum(later.work for later in coming)
        overall = step.work / sum(other.work for other in steps if other.phase is step.phase)
        time = _RoundTime(run, coming, share, overall)
        if settings.preset == "fixmatch":
            fits = _fixmatch(run, step, teacher.model if at else None, time)
        else:
            fits = _pretrain_and_finetune(run, step, teacher.model, time)
        teacher = _train_and_score(run, board, step.name, fits)
        if settings.preset != "soft" or teacher.check is None or teacher.beats(best):
            best = teacher
        board.publish(final=best)
        if best.check:
            seen = sum(len(earlier.rows) for earlier in steps[: at + 1]) / sum(len(each.rows) for each in steps)
            run.milestone(seen, best.check.value, best.check.error)


def _fixmatch(run: SelfTraining, step: _Step, earlier: str | None, time: _RoundTime) -> list[Fit]:
    """It labels as it trains, so the slice is only screened. It goes on from the `earlier` round's model if it can."""
    deadline = time.deadline("screen", _SCREEN_SHARE)
    screen = run.prediction(f"{step.name}/screen", step.student, step.rows, SCREENING, may_stop=deadline is not None)
    screen.deadline = deadline or screen.deadline
    run.on_pool(screen)
    start = earlier if earlier and run.description(earlier) == run.description(step.student) else step.student
    tables, schedule = [pseudo_labels(run, screen), run.inputs.labeled], step.settings.pretrain
    options = {"objective": "fixmatch_ra", "shares": fixmatch.SHARES}
    return [_fit(run, f"{step.name}/fixmatch", start, tables, schedule, time.for_training(), **options)]


def _pretrain_and_finetune(run: SelfTraining, step: _Step, teacher: str, time: _RoundTime) -> list[Fit]:
    labeled, plan, name = run.inputs.labeled, step.settings, step.name
    stream, options = run.teach(f"{name}/label", teacher, step.rows, time.deadline("label", _LABEL_SHARE))
    allowed = time.for_training()
    if plan.finetune is None:
        return [_fit(run, f"{name}/pretrain", step.student, [stream], plan.pretrain, allowed, **options)]
    tuning = plan.finetune.step_count(len(labeled)) * plan.finetune.batch
    share = min(_FINETUNE_SHARE, max(0.05, tuning / (tuning + step.work)))
    first, second = (allowed.part(part) if allowed else None for part in (1 - share, share))
    pretrain = _fit(run, f"{name}/pretrain", step.student, [stream], plan.pretrain, first, **options)
    return [pretrain, _fit(run, f"{name}/finetune", pretrain.key, [labeled], plan.finetune, second, **run.on_labels)]


def _fit(
    run: SelfTraining,
    name: str,
    model: str,
    tables: list[pa.Table],
    schedule: Schedule,
    allowed: _Allowance | None,
    **options: Any,
) -> Fit:
    if allowed is None:
        return run.fit(name, model, tables, schedule, **options)
    schedule = schedule.but(seconds=min(round(allowed.nominal, 3), schedule.seconds or allowed.nominal))
    return run.fit(name, model, tables, schedule, seconds=allowed.seconds, **options)


def _train_and_score(run: SelfTraining, board: Candidates, name: str, fits: list[Fit]) -> Candidate:
    model, val, test = fits[-1].key, run.inputs.val, run.inputs.test
    validate, evaluate = board.scoring(f"{name}/validate", model, val), board.scoring(f"{name}/evaluate", model, test)
    run.on_workers(*fits, *validate, *evaluate)
    return board.enter(Candidate(name, model, board.scored(validate, val), board.scored(evaluate, test)))


def _lay_out(run: SelfTraining, phases: list[Phase]) -> list[_Step]:
    """Every round's slice and untrained student, so that bad settings are refused before any training."""
    return [
        _Step(f"round-{number}", entry, rows, _untrained(run, entry.model, entry.size, number), phases[at])
        for number, (at, entry, rows) in enumerate(slices(run.settings, [phase.segments for phase in phases]), 1)
    ]


def _untrained(run: SelfTraining, name: str | None, size: int | None, number: int) -> str:
    settings = run.settings
    origin = Origin.of(name or settings.model, settings.init)
    return run.new_model(
        origin, run.inputs.describe(origin, size or settings.size, settings.crop), settings.seed + number
    )


def _allow(
    run: SelfTraining, name: str, model: str, coming: list[_Step], share: float, overall: float, starts: int = 0
) -> _Allowance | None:
    """A share of what the budget has left once the coming rounds' fixed costs are paid; `overall` is of all of it."""
    if run.phase.budget is None:
        return None
    judged = sum(len(rows) for rows in (run.inputs.val, run.inputs.test) if rows is not None)
    scoring = judged / inference_rate(run, model) if judged else 0

    def choose() -> float:
        runtime, count = run.runtime, sum(step.phase is run.phase for step in coming)
        pools = count - name.endswith("/fit")
        fixed = (count + starts) * (runtime.train_start_seconds + scoring + 2) + pools * runtime.pool_start_seconds
        if name == "baseline":
            run.require(fixed + 5 * (count + 1))
        return max(1.0, round((run.phase.left() - fixed) * share, 1))

    return _Allowance(overall * run.phase.budget, run.phase.decide(name, choose))
