"""`--dry-run`: the stages that a command would run, with their time, cost, memory and storage."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

from sst_ray import storage
from sst_ray.config.continual import JOINT_METHODS, ContinualSettings
from sst_ray.config.run import Budgeted, RunSettings
from sst_ray.config.schedule import Schedule
from sst_ray.config.train import TrainSettings
from sst_ray.data.images.load import Canvas
from sst_ray.methods import fixmatch
from sst_ray.models.description import Description
from sst_ray.models.origins import Origin
from sst_ray.recipes.continual.tasks import PROBE_SHARE, objective_options
from sst_ray.recipes.gauge import Gauge
from sst_ray.recipes.pixels.auto import BASELINE_SHARE, MOST_EPOCHS, origin_for
from sst_ray.recipes.self_training import TrainInputs
from sst_ray.recipes.slicing import slices
from sst_ray.reporting.cost import CostTracker
from sst_ray.reporting.words import spent
from sst_ray.run.plan import default_budget
from sst_ray.runtime.base import POOL_START_SECONDS, RAY_START_SECONDS, TRAINER_START_SECONDS

_IMPORT_SECONDS, _STAGE_SECONDS = 6, 0.6
_PROCESS_BYTES = 700e6
_LABEL_BYTES, _EMBEDDING_BYTES = 350, 9500  # for each image
_PROBE_SECONDS = 2.5e-6  # for each image and class


@dataclass
class Line:
    name: str
    images: int = 0
    seconds: float = 0
    memory_bytes: float = 0
    storage_bytes: float = 0
    identity: str = ""  # equal for stages that trials would share
    elastic: bool = False  # a budget shortens it


def estimate(settings: RunSettings) -> dict[str, Any]:
    gauge = Gauge(settings)
    lines = lines_of(gauge)
    notes = [gauge.method]
    if pretraining := sum(line.seconds for line in lines if line.name.endswith(("/pretrain", "/fixmatch"))):
        notes.append(
            f"Training on the stream: {spent(pretraining, CostTracker(settings.price, {}).cost(pretraining))}."
        )
    if settings.plans_itself:
        notes.append("The run will make its own plan, so its stages may divide the time otherwise.")
    return priced(lines, settings, notes)


def lines_of(gauge: Gauge) -> list[Line]:
    settings, inputs = gauge.settings, gauge.inputs
    budget = settings.budget
    if budget is None and settings.plans_itself:
        budget = default_budget(inputs.labelled_count, sum(len(segment.rows) for segment in inputs.stream))
    plan = _Plan(gauge, budget or math.inf)
    if isinstance(settings, ContinualSettings):
        stages = list(plan.continual(settings))
    else:
        assert isinstance(settings, TrainSettings) and isinstance(inputs, TrainInputs)
        stages = list((plan.auto if settings.preset == "auto" else plan.rounds)(settings, inputs))
    pools = sum(line.name.endswith(("/label", "/screen")) for line in stages)
    ray = RAY_START_SECONDS + TRAINER_START_SECONDS + pools * POOL_START_SECONDS
    return within([Line("start and end", seconds=_IMPORT_SECONDS + ray * (not settings.inline)), *stages], budget)


def within(lines: list[Line], budget: float | None) -> list[Line]:
    fixed, elastic = (sum(line.seconds for line in lines if line.elastic == kind) for kind in (False, True))
    share = min(1, max(0, (budget or math.inf) - fixed) / max(elastic, 1e-9))
    return [
        replace(line, seconds=line.seconds * share, images=round(line.images * share)) if line.elastic else line
        for line in lines
    ]


def priced(lines: list[Line], settings: Budgeted, notes: list[str]) -> dict[str, Any]:
    meter, seconds = CostTracker(settings.price, {}), sum(line.seconds for line in lines)
    if settings.node_prices and not settings.price:
        notes = [*notes, "A dry run joins no cluster, so it cannot add up `node_prices`. Give --price."]
    keys = "name", "images", "seconds", "memory_bytes", "storage_bytes"
    return {
        "status": "estimate",
        "seconds": seconds,
        "cost_usd": meter.cost(seconds),
        "storage_bytes": sum(line.storage_bytes for line in lines),
        "stages": [
            {key: getattr(line, key) for key in keys} | {"cost_usd": meter.cost(line.seconds)} for line in lines
        ],
        "notes": notes,
    }


@dataclass
class _Plan:
    gauge: Gauge
    budget: float
    _so_far: str = ""

    def rounds(self, settings: TrainSettings, inputs: TrainInputs) -> Iterator[Line]:
        def describe(name: str | None, size: int | None) -> Description:
            return inputs.describe(
                Origin.of(name or settings.model, settings.init), size or settings.size, settings.crop
            )

        by_pixel, labelled = settings.task != "classify", len(inputs.labeled)
        objective, teacher = "pixelwise" if by_pixel else "supervised", describe(settings.baseline_model, None)
        yield self._fit("baseline/fit", teacher, labelled, settings.supervised, objective)
        yield from self._scoring("baseline", teacher)
        for number, (_, entry, rows) in enumerate(slices(settings, [inputs.stream]), 1):
            name, student = f"round-{number}", describe(entry.model, entry.size)
            if settings.preset == "fixmatch":
                yield from self._fixmatch(name, student, len(rows), entry.pretrain)
            else:
                if not by_pixel:
                    yield replace(self._predict(f"{name}/label", teacher, len(rows), _LABEL_BYTES), elastic=True)
                fit = self._fit(f"{name}/pretrain", student, len(rows), entry.pretrain, objective)
                if by_pixel:  # the teacher labels as the student trains
                    fit.seconds += fit.images * self.gauge.image_seconds(teacher)
                yield fit
                if entry.finetune:
                    yield self._fit(f"{name}/finetune", student, labelled, entry.finetune, objective)
            yield from self._scoring(name, student)
            teacher = student

    def _fixmatch(self, name: str, model: Description, images: int, schedule: Schedule) -> Iterator[Line]:
        """Its step is priced as a supervised one in which each unlabelled image counts twice."""
        seconds, identity = (
            _STAGE_SECONDS + images * self.gauge.decode_seconds(model),
            self._next(model, "screen", images),
        )
        yield Line(f"{name}/screen", images, seconds, _PROCESS_BYTES, images * _LABEL_BYTES, identity, elastic=True)
        unlabelled = fixmatch.SHARES[0]
        steps = schedule.but(batch=round(unlabelled * schedule.batch)).step_count(images)
        yield self._fit(f"{name}/fixmatch", model, images, schedule.but(steps=steps), "supervised", work=1 + unlabelled)

    def auto(self, settings: TrainSettings, inputs: TrainInputs) -> Iterator[Line]:
        """It fills its budget, unless the stream is so small that training reaches its most epochs."""
        self._so_far = storage.digest(settings.model_dump(mode="json"))
        stream, by_pixel = sum(len(segment.rows) for segment in inputs.stream), settings.task != "classify"
        origin = origin_for(settings) if by_pixel else Origin.of(settings.model, settings.init)
        student = inputs.describe(origin, settings.size)
        objective, schedule = (
            ("pixelwise", Schedule(batch=8, epochs=2 * MOST_EPOCHS))
            if by_pixel
            else ("supervised", Schedule(epochs=1000))
        )
        if by_pixel or settings.init == "scratch":
            baseline = self._fit("baseline/fit", student, len(inputs.labeled), schedule, objective)
            yield replace(within([baseline], BASELINE_SHARE * self.budget)[0], elastic=False)
        else:
            name = settings.auto.teacher or (None if settings.init == "pretrained" else settings.model)
            teacher = inputs.describe(Origin.of(name, settings.init, "dinov2-small"), settings.auto.teacher_size)
            yield self._predict("baseline/embed", teacher, inputs.labelled_count, _EMBEDDING_BYTES)
            label = self._predict("round-1/label", teacher, stream, _EMBEDDING_BYTES)
            yield replace(within([replace(label, elastic=True)], self.budget / 2)[0], elastic=False)
            schedule = Schedule(epochs=220)
        if stream and settings.auto.student != "none":
            yield self._fit("student/fit", student, stream, schedule, objective)
            yield from self._scoring("student", student)

    def continual(self, settings: ContinualSettings) -> Iterator[Line]:
        inputs, pretrained = self.gauge.inputs, settings.init != "scratch"
        model = Origin.of(settings.model, settings.init).describe([], self.gauge.side, settings.size)
        sets = list(getattr(inputs, "transfer", {}).values())
        images = inputs.labelled_count + sum(len(rows) for probe in sets for rows in probe.parts.values())
        methods = [settings.method, *["joint"] * (settings.intransigence and settings.method != "joint")]

        def probe(name: str) -> Iterator[Line]:
            if images:
                line = replace(self._predict(f"{name}/probe", model, images, 1300), elastic=True)
                line.seconds += 1 + _PROBE_SECONDS * images * len(inputs.classes)
                most = PROBE_SHARE * self.budget / (1 + len(methods) * len(inputs.stream))
                yield replace(within([line], most)[0], elastic=False)

        yield from probe("start")
        for number, segment in enumerate(inputs.stream, 1):
            for method in methods:
                name = f"task-{number}" + "/joint" * (method != settings.method)
                options = objective_options(settings, method, pretrained or (number > 1 and method != "joint"))
                count = (
                    sum(len(each.rows) for each in inputs.stream[:number])
                    if method in JOINT_METHODS
                    else len(segment.rows)
                )
                so_far = self._so_far
                if method == "joint":
                    self._so_far = ""
                schedule = settings.schedule.but(batch=min(count, settings.schedule.batch))
                yield self._fit(f"{name}/fit", model, count, schedule, "self_supervised", options)
                yield from probe(name)
                self._so_far = self._so_far if method == settings.method else so_far

    def _fit(
        self,
        name: str,
        model: Description,
        images: int,
        schedule: Schedule,
        objective: str,
        options: dict[str, Any] | None = None,
        work: float = 1,
    ) -> Line:
        """`work` is how many of the objective's steps one of this stage's is worth, in time and in memory."""
        gauge, settings, steps, frame = self.gauge, self.gauge.settings, schedule.step_count(images), model.frame
        bulk, seen = gauge.bulk(model), steps * schedule.batch
        timed = {key: value for key, value in (options or {}).items() if value != "ewc"}
        timed |= {"weigh": False} if objective == "self_supervised" else {}
        decoded = 3 * images * (frame.height * frame.width if isinstance(frame, Canvas) else model.read_size**2)
        reads = min(seen, images) if decoded <= settings.feed_memory_mb << 20 else seen
        seconds = min(
            work * steps * gauge.step_seconds(model, schedule, objective, timed), schedule.seconds or math.inf
        )
        views = work * schedule.batch / (settings.workers or 1) * (1 + (objective == "self_supervised"))
        memory = 4 * bulk.weight_bytes + views * bulk.activation_bytes + min(decoded, settings.feed_memory_mb << 20)
        identity = self._next(model, images, schedule.model_dump(), options)
        seconds += _STAGE_SECONDS + reads * gauge.decode_seconds(model)
        return Line(name, seen, seconds, _PROCESS_BYTES + memory, 2 * bulk.weight_bytes, identity, elastic=True)

    def _predict(self, name: str, model: Description, images: int, bytes_each: int) -> Line:
        gauge = self.gauge
        seconds = _STAGE_SECONDS + images * (gauge.image_seconds(model) + gauge.decode_seconds(model))
        memory = _PROCESS_BYTES + 3 * gauge.bulk(model).weight_bytes
        return Line(name, images, seconds, memory, images * bytes_each, self._next(model, images))

    def _scoring(self, name: str, model: Description) -> Iterator[Line]:
        inputs = self.gauge.inputs
        if images := inputs.labelled_count - len(inputs.labeled or []):
            yield self._predict(f"{name}/evaluate", model, images, _LABEL_BYTES)

    def _next(self, model: Description, *facts: Any) -> str:
        self._so_far = storage.digest([self._so_far, self.gauge.settings.seed, model.model_dump(mode="json"), facts])
        return self._so_far
