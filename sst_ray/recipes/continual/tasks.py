"""Continual self-supervised learning: for each task, train on its images alone, held back by the model as it was."""

import math
from dataclasses import dataclass, field
from typing import Any

import pyarrow as pa
import torch

from sst_ray.config.continual import JOINT_METHODS, ContinualSettings
from sst_ray.config.schedule import Schedule
from sst_ray.data.images.load import typical_side
from sst_ray.data.rows import counts
from sst_ray.data.streaming.stream import Segment
from sst_ray.engine.fit import Fit
from sst_ray.engine.predictor import SCREENING, Outputs
from sst_ray.errors import InputError, RunError
from sst_ray.methods.self_supervised.objective import REGULARIZERS
from sst_ray.methods.ssl_probes import has_collapsed
from sst_ray.models.origins import Origin
from sst_ray.recipes.continual.inputs import Run
from sst_ray.recipes.continual.probing import Probing
from sst_ray.recipes.continual.record import History
from sst_ray.recipes.measure import STEP_COST, affordable_from_scratch, inference_rate
from sst_ray.run.labelling import pseudo_labels
from sst_ray.run.plan import Phase
from sst_ray.run.run import CLOSING_SECONDS
from sst_ray.tasks.targets import matrix

# Barlow Twins' loss pulls on the features harder than the others do, and a regularizer must pull in proportion.
_STRENGTHS = {"pfr": 10.0, "fd": 0.5, "ewc": 100.0}
_PULL = {"barlow": 1.0, "simclr": 0.1, "simsiam": 0.015}
PROBE_SHARE = 0.3  # the most of a budget that probing takes
_WARM_UP_SHARE = 0.12  # of the first task, in which the new layers learn from a pretrained backbone that stands still
_SAMPLE = 256
_LEAST_TASK_SECONDS = 3


def learn_continually(run: Run, phases: list[Phase]) -> None:
    settings, first = run.settings, phases[0]
    origin = Origin.of(settings.model, settings.init)
    side = first.decide("side", lambda: typical_side(first.segments[0].rows, settings.framing))
    if settings.init == "scratch" and settings.plans_itself:
        origin = affordable_from_scratch(run, lambda origin: origin.describe([], side, settings.size))
    start = run.new_model(origin, origin.describe([], side, settings.size), settings.seed)
    probing = Probing.of(run, start, _task_classes(run, [segment for phase in phases for segment in phase.segments]))
    if first.budget and probing.images:
        allowed = PROBE_SHARE * first.budget * inference_rate(run, start) / _probings(settings, first)
        probing.keep_within(int(allowed))

    learner = _Learner(run, start, start, probing, History(run), sum(len(phase.segments) for phase in phases))
    learner.begin()
    for phase in phases:
        run.phase = phase
        for at, segment in enumerate(phase.segments):
            learner.learn(segment, phase.segments[at:])
    gain = run.summary.content["gain"]
    if gain and gain["measurable"] and gain["accuracy"] < 0 and settings.init == "scratch":
        run.note("The probe is below that of the untrained backbone. Train for longer, or lower schedule.lr.")


def objective_options(settings: ContinualSettings, method: str, remembers: bool) -> dict[str, Any]:
    """With nothing to remember, all methods are alike, and so share their first stage."""
    frozen = settings.init != "scratch" if settings.freeze_norms is None else settings.freeze_norms
    backbone_rate = settings.backbone_rate or (0.15 if frozen else 0.4)  # fixed statistics do not absorb large steps
    options: dict[str, Any] = {
        "objective": settings.objective,
        "width": settings.projector_width,
        "freeze_norms": frozen,
        "backbone_rate": backbone_rate if remembers else 1,
        "projector_rate": settings.projector_rate if remembers else 1,
        "weigh": method == "ewc" or not remembers,
    }
    if remembers and method in REGULARIZERS:
        pull = _PULL[settings.objective]
        usual = 1.0 if method == "cassle" else _STRENGTHS[method] * (1 / pull if method == "ewc" else pull)
        options |= {"regularizer": method, "strength": usual if settings.strength is None else settings.strength}
    return options


@dataclass
class _Learner:
    run: Run
    start: str
    model: str
    probing: Probing
    history: History
    count: int  # of all tasks
    segments: list[Segment] = field(default_factory=list)  # so far
    tables: list[pa.Table] = field(default_factory=list)
    probe_seconds: float = 0

    def begin(self) -> None:
        """The starting backbone's probe is the floor."""
        run, before = self.run, self.run.summary.worked
        self.history.add("start", self.start, self.probing.scores("start", self.start))
        self.probe_seconds = run.summary.worked - before

    def learn(self, segment: Segment, coming: list[Segment]) -> None:
        run, method = self.run, self.run.settings.method
        self.segments.append(segment)
        name = f"task-{len(self.segments)}"
        self.tables.append(self._usable(name, segment))
        fits = self._fits(name, method, coming)
        sample = self.tables[-1].take(_spread(len(self.tables[-1])))
        looks = [
            run.prediction(f"{name}/{title}", model, sample, Outputs(top=0, embedding=True))
            for title, model in (("features", fits[-1].key), ("features-at-start", self.start))
        ]
        run.on_workers(*fits, *looks)
        if has_collapsed(*(torch.from_numpy(matrix(look.result(["embedding"]), "embedding")) for look in looks)):
            message = (
                f"The representation collapsed in {name}: its images all get nearly the same features, "
                "so it is not delivered."
            )
            run.summary.content["notes"].append(message)
            raise RunError(f"{message} Lower schedule.lr or --strength, or try another --objective.")

        self.model = fits[-1].key
        scores = self.probing.scores(name, self.model)
        if self.probing.task_classes and (method == "joint" or run.settings.intransigence):
            reference = scores if method == "joint" else self._joint_scores(name, coming)
            self.history.references.append(reference["probe"]["tasks"][len(self.tables) - 1])
        self.history.add(name, self.model, scores)
        self.history.publish()
        if (probe := scores.get("probe")) and probe["check"] is not None:
            run.milestone(len(self.tables) / self.count, probe["check"], probe["check_error"])

    def _joint_scores(self, name: str, coming: list[Segment]) -> dict[str, Any]:
        fits = self._fits(name, "joint", coming)
        for fit in fits:  # only now, so that its seed and key are those of --method joint, which a sweep can share
            fit.name = fit.name.replace("/", "/joint-")
        self.run.on_workers(*fits)
        return self.probing.scores(f"{name}/joint", fits[-1].key)

    def _usable(self, name: str, segment: Segment) -> pa.Table:
        """No more images than the budget could show once, without the unreadable and those that judge the model."""
        run, rows, settings = self.run, segment.rows, self.run.settings
        if run.phase.budget:
            seen = run.phase.budget * inference_rate(run, self.start) / (2 * STEP_COST) / len(run.phase.segments)
            rows = rows.slice(0, 1 << max(10, math.ceil(math.log2(1.5 * seen))))
        screen = run.prediction(f"{name}/screen", self.start, rows, SCREENING)
        gone = [earlier for earlier in self.segments[:-1] if earlier.deleted > len(earlier.rows) / 2]
        if gone and (settings.method in JOINT_METHODS or settings.intransigence) and not screen.record():
            cause = "`intransigence`" if settings.intransigence else f"--method {settings.method}"
            raise InputError(
                f"{cause} trains on all tasks so far, but the images of {gone[0].source} are gone. Restore them, or "
                "use a method that needs only the new task, such as pfr."
            )
        run.on_workers(screen)
        return pseudo_labels(run, screen)

    def _fits(self, name: str, method: str, coming: list[Segment]) -> list[Fit]:
        run, settings = self.run, self.run.settings
        fresh = method == "joint" or len(self.tables) == 1
        pretrained = settings.init != "scratch"
        options = objective_options(settings, method, remembers=pretrained or not fresh)
        table = pa.concat_tables(self.tables) if method in JOINT_METHODS else self.tables[-1]
        schedule, seconds = self._schedule(name, method, coming, len(table))
        model, fits = self.start if fresh else self.model, []
        for title, share in (
            (("warm-up", _WARM_UP_SHARE), ("fit", 1 - _WARM_UP_SHARE)) if fresh and pretrained else [("fit", 1)]
        ):
            steps = math.ceil(share * schedule.step_count(len(table)))
            part = schedule.but(steps=steps, seconds=schedule.seconds and schedule.seconds * share)
            given = options | {"backbone_rate": 0, "projector_rate": 1} if title == "warm-up" else options
            fit = run.fit(
                f"{name}/{title}",
                model,
                [table],
                part,
                objective="self_supervised",
                options=given,
                seconds=seconds * share,
            )
            fits.append(fit)
            model = fit.key
        fits[-1].deadline = run.deadline(CLOSING_SECONDS + self.probe_seconds)
        return fits

    def _schedule(self, name: str, method: str, coming: list[Segment], images: int) -> tuple[Schedule, float]:
        """And the seconds that the plan allows. Tasks get equal time, and what one leaves goes to the others."""
        run, phase, settings = self.run, self.run.phase, self.run.settings
        batch = settings.schedule.batch
        if settings.plans_itself and phase.decide("gpus", lambda: run.runtime.gpus):
            batch = phase.decide("batch", lambda: min(1024, 256 * run.runtime.workers))
        schedule = settings.schedule.but(batch=max(2, min(batch, images)))
        if not phase.budget:
            return schedule, math.inf
        each = 2 if settings.intransigence and settings.method != "joint" and self.probing.task_classes else 1
        fits = each * len(coming) - (method != settings.method)

        def choose() -> float:
            looks = 2 * _SAMPLE / inference_rate(run, self.start)
            fixed = CLOSING_SECONDS + fits * (self.probe_seconds + looks + 3) + run.runtime.train_start_seconds
            if len(coming) == len(phase.segments) and method == settings.method:
                run.require(fixed + fits * _LEAST_TASK_SECONDS)
            return max(1.0, (phase.left() - fixed) / fits)

        nominal = round(phase.budget / each / len(phase.segments), 3)
        return schedule.but(seconds=min(nominal, schedule.seconds or nominal)), phase.decide(f"{name}/{method}", choose)


def _probings(settings: ContinualSettings, phase: Phase) -> int:
    return 1 + len(phase.segments) * (1 + settings.intransigence)


def _spread(count: int) -> list[int]:
    return list(range(0, count, -(-count // _SAMPLE)))


def _task_classes(run: Run, segments: list[Segment]) -> list[list[str]]:
    """The probe's classes that each task's images have, if every task has some."""
    found = [sorted(set(counts(segment.rows["label"])) & set(run.inputs.classes)) for segment in segments]
    return found if all(found) else []
