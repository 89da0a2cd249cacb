"""Algorithm 1 of the Streaming Self-Training paper, with the rounds that the settings give."""

from dataclasses import dataclass

import pyarrow as pa

from sst_ray.config.schedule import Schedule
from sst_ray.config.train import Round
from sst_ray.models.origins import Origin
from sst_ray.recipes.board import Board, Candidate
from sst_ray.recipes.labelling import SOFT_TOP, pseudo_labels
from sst_ray.recipes.measure import inference_rate
from sst_ray.recipes.plan import Phase
from sst_ray.recipes.run import Run
from sst_ray.recipes.slicing import cut, first_rounds
from sst_ray.stages.fit import Fit
from sst_ray.stages.predict import Outputs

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


def self_train(run: Run, phases: list[Phase]) -> None:
    settings, labeled, board = run.settings, run.inputs.labeled, Board(run)
    start = _untrained(run, settings.baseline_model, None, 0)
    steps = _lay_out(run, phases)

    seconds = _seconds(run, "baseline", start, steps, _BASELINE_SHARE, starts=1)
    fit = run.fit("baseline/fit", start, [labeled], _within(settings.supervised, seconds))
    teacher = best = _train_and_score(run, board, "baseline", [fit])
    board.publish(baseline=teacher, final=teacher)

    for at, step in enumerate(steps):
        run.phase = step.phase
        coming = [later for later in steps[at:] if later.phase is step.phase]
        share = step.work / sum(later.work for later in coming)

        seconds = _seconds(run, f"{step.name}/label", step.student, coming, share * _LABEL_SHARE)
        outputs = Outputs(top=SOFT_TOP if settings.pseudo_labels == "soft" else 1, signature=True)
        label = run.prediction(f"{step.name}/label", teacher.model, step.rows, outputs, may_stop=seconds is not None)
        if seconds:
            label.deadline = run.deadline(run.phase.left() - seconds)
        run.on_pool(label)
        stream = pseudo_labels(run, label)

        seconds = _seconds(run, f"{step.name}/fit", step.student, coming, share)
        teacher = _train_and_score(run, board, step.name, _fits(run, step, stream, seconds))
        if settings.preset != "soft" or teacher.check is None or teacher.beats(best):
            best = teacher
        board.publish(final=best)


def _fits(run: Run, step: _Step, stream: pa.Table, seconds: float | None) -> list[Fit]:
    labeled, plan = run.inputs.labeled, step.settings
    if run.settings.preset == "fixmatch":
        schedule, options = _within(plan.pretrain, seconds), {"objective": "fixmatch", "shares": _FIXMATCH_SHARES}
        return [run.fit(f"{step.name}/fixmatch", step.student, [stream, labeled], schedule, **options)]
    if plan.finetune is None:
        return [run.fit(f"{step.name}/pretrain", step.student, [stream], _within(plan.pretrain, seconds))]
    tuning = plan.finetune.step_count(len(labeled)) * plan.finetune.batch
    share = min(_FINETUNE_SHARE, max(0.05, tuning / (tuning + step.work)))
    first, second = (seconds and seconds * part for part in (1 - share, share))
    pretrain = run.fit(f"{step.name}/pretrain", step.student, [stream], _within(plan.pretrain, first))
    return [pretrain, run.fit(f"{step.name}/finetune", pretrain.key, [labeled], _within(plan.finetune, second))]


def _train_and_score(run: Run, board: Board, name: str, fits: list[Fit]) -> Candidate:
    model, val, test = fits[-1].key, run.inputs.val, run.inputs.test
    validate, evaluate = board.scoring(f"{name}/validate", model, val), board.scoring(f"{name}/evaluate", model, test)
    run.on_workers(*fits, *validate, *evaluate)
    return board.enter(Candidate(name, model, board.scored(validate, val), board.scored(evaluate, test)))


def _lay_out(run: Run, phases: list[Phase]) -> list[_Step]:
    """Every round's slice and untrained student, so that bad settings are refused before any training."""
    rounds = first_rounds(run.settings, phases[0].segments)
    steps: list[_Step] = []
    for phase in phases:
        for entry, rows in cut(phase.segments, rounds if phase is phases[0] else [], rounds[-1]):
            number = len(steps) + 1
            steps.append(_Step(f"round-{number}", entry, rows, _untrained(run, entry.model, entry.size, number), phase))
    return steps


def _untrained(run: Run, name: str | None, size: int | None, number: int) -> str:
    settings, inputs = run.settings, run.inputs
    origin = Origin.of(name or settings.model, settings.init)
    description = origin.describe(inputs.classes, inputs.side, size or settings.size, settings.crop)
    return run.new_model(origin, description, settings.seed + number)


def _seconds(run: Run, name: str, model: str, coming: list[_Step], share: float, starts: int = 0) -> float | None:
    """A share of what the budget has left once the coming rounds' fixed costs are paid."""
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

    return run.phase.decide(name, choose)


def _within(schedule: Schedule, seconds: float | None) -> Schedule:
    return schedule.but(seconds=min(seconds, schedule.seconds or seconds)) if seconds else schedule
