"""`auto` without outside weights. There is no better teacher than the student, so it teaches itself as it trains."""

from functools import partial

import pyarrow as pa
import torch

from sst_ray.engine.predictor import Outputs
from sst_ray.methods.class_mix import estimate_mix
from sst_ray.recipes.board import Candidate, Candidates
from sst_ray.recipes.classify import advice
from sst_ray.recipes.classify.run import Run
from sst_ray.recipes.classify.students import Student, run_lessons
from sst_ray.recipes.classify.symmetry import safe_augment
from sst_ray.recipes.measure import affordable_from_scratch, inference_rate
from sst_ray.recipes.self_training import NOTHING_HELPED
from sst_ray.run.labelling import pseudo_labels
from sst_ray.run.plan import Phase
from sst_ray.run.run import CLOSING_SECONDS
from sst_ray.tasks.targets import class_numbers

_BASELINE_SHARE = 0.2
_LABEL_SHARE = 0.08


def self_train(run: Run, phases: list[Phase]) -> None:
    board, origin = (
        Candidates(run),
        affordable_from_scratch(run, lambda origin: run.inputs.describe(origin, run.settings.size)),
    )
    student = Student.sized(run, board, origin, safe_augment(run, None), run.phase.left())
    scoring = student.scoring_seconds()

    def seconds_for_baseline() -> float:
        fixed = 2 * (run.runtime.train_start_seconds + scoring) + run.runtime.pool_start_seconds + CLOSING_SECONDS
        run.require(fixed + 10)
        return (_BASELINE_SHARE if run.phase.segments else 1) * (run.phase.left() - fixed)

    lesson = student.on_labels("baseline", run.phase.decide("baseline", seconds_for_baseline))
    [baseline] = run_lessons(run, [lesson], CLOSING_SECONDS)
    board.publish(baseline=baseline, final=baseline)

    best, streams = baseline, []
    for number, phase in enumerate((phase for phase in phases if phase.segments), 1):
        run.phase = phase
        images = phase.decide(
            "images", lambda: int(_LABEL_SHARE * run.phase.left() * inference_rate(run, student.model))
        )
        share = min(1, images / sum(len(segment.rows) for segment in phase.segments))
        slices = [segment.rows.slice(0, max(1, round(share * len(segment.rows)))) for segment in phase.segments]
        labels = [
            run.prediction(f"round-{number}/label", best.model, rows, Outputs(2, signature=True)) for rows in slices
        ]
        run.on_pool(*labels)
        streams += [pseudo_labels(run, label) for label in labels]
        stream = pa.concat_tables(streams)

        reserve = CLOSING_SECONDS + scoring
        seconds = phase.decide("self-train", lambda: run.phase.left() - run.runtime.train_start_seconds) - reserve
        mix = _class_mix(run, best, stream)
        board.mix = mix.numpy()
        taught = partial(student.consistent, f"round-{number}", lesson.checked, stream, seconds)
        lesson = taught(None)  # as in format 1, whose finished fits are reused
        if not lesson.fits[0].record():
            lesson = taught([round(share, 4) for share in mix.tolist()])
        [latest] = run_lessons(run, [lesson], reserve)
        # So few labels are held out that a tie is likely, and then the model that saw more data is the better bet.
        best = best if board.prefers(best, latest, 0 if run.inputs.val is not None else 0.5) else latest
        board.publish(final=best)

    if streams:
        advice.write_least_sure(run, stream)
    if best.check and run.inputs.val is None:
        advice.write_doubtful_labels(run, best.check)
    if streams and best is baseline:
        run.note(NOTHING_HELPED)


def _class_mix(run: Run, teacher: Candidate, stream: pa.Table) -> torch.Tensor:
    labels = run.labels
    counts = torch.from_numpy(class_numbers(stream, run.inputs.classes)).bincount(minlength=labels.classes)
    # A few held-out labels may all be right by chance.
    check = teacher.check
    error_rate = (len(check) * (1 - check.value) + 1) / (len(check) + 2) if check else 0.5
    return estimate_mix(counts.float(), error_rate, labels.targets.sum(0))
