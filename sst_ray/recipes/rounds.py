"""Algorithm 1 of the Streaming Self-Training paper, with the rounds that the settings give."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import pyarrow as pa

from sst_ray.config.schedule import Schedule
from sst_ray.config.train import Round
from sst_ray.models.origins import Origin
from sst_ray.recipes.board import Board, Candidate
from sst_ray.recipes.measure import inference_rate
from sst_ray.recipes.plan import Phase
from sst_ray.recipes.self_training import SelfTraining
from sst_ray.recipes.slicing import slices
from sst_ray.stages.fit import Fit

# Under a budget, the most that each may take. What one leaves goes to those that follow.
_BASELINE_SHARE, _LABEL_SHARE, _FINETUNE_SHARE = 0.25, 0.3, 0.2
_FIXMATCH_SHARES = [7 / 8, 1 / 8]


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


def self_train(run: SelfTraining, phases: list[Phase]) -> None:
    settings, labeled, board = run.settings, run.inputs.labeled, Board(run)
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

        allowed = _allow(run, f"{step.name}/label", step.student, coming, share * _LABEL_SHARE, overall)
        deadline = run.deadline(run.phase.left() - allowed.seconds) if allowed else None
        stream, options = run.teach(f"{step.name}/label", teacher.model, step.rows, deadline)

        allowed = _allow(run, f"{step.name}/fit", step.student, coming, share, overall)
        teacher = _train_and_score(run, board, step.name, _fits(run, step, stream, options, allowed))
        if settings.preset != "soft" or teacher.check is None or teacher.beats(best):
            best = teacher
        board.publish(final=best)
        if best.check:
            seen = sum(len(earlier.rows) for earlier in steps[: at + 1]) / sum(len(each.rows) for each in steps)
            run.milestone(seen, best.check.value, best.check.error)


def _fits(
    run: SelfTraining, step: _Step, stream: pa.Table, options: dict[str, Any], allowed: _Allowance | None
) -> list[Fit]:
    labeled, plan, name = run.inputs.labeled, step.settings, step.name
    if run.settings.preset == "fixmatch":
        options = {"objective": "fixmatch", "shares": _FIXMATCH_SHARES}
        return [_fit(run, f"{name}/fixmatch", step.student, [stream, labeled], plan.pretrain, allowed, **options)]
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


def _train_and_score(run: SelfTraining, board: Board, name: str, fits: list[Fit]) -> Candidate:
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
