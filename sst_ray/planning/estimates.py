"""A whole plan ahead of time: every round, with the time, memory and storage that its stages should take."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, Protocol

from sst_ray import storage
from sst_ray.config.continual import JOINT_METHODS
from sst_ray.data.images.load import Canvas
from sst_ray.models.description import Description
from sst_ray.planning import continual, pretrained
from sst_ray.planning.job import Hardware, Job, Situation, Throughput
from sst_ray.planning.plan import FitPlan, HeadPlan, Network, ProbePlan, RoundPlan, StartPlan, TaskPlan
from sst_ray.planning.planner import next_round

_STAGE_SECONDS = 0.6
_PROCESS_BYTES = 700e6
_LABEL_BYTES, _FEATURE_BYTES, _EMBEDDING_BYTES = 350, 1300, 9500  # for each image
_WEIGHT_COPIES_IN_TRAINING, _WEIGHT_COPIES_IN_INFERENCE, _STORED_WEIGHT_COPIES = 4, 3, 2
_SECONDS_TO_HAND_OVER = 2  # to training workers that are running


class Footprint(NamedTuple):
    operations: float  # of one image's forward pass
    activation_bytes: int  # that training keeps for each image
    weight_bytes: int


class Costs(Throughput, Protocol):
    def step_seconds(self, network: Description, fit: FitPlan) -> float:
        """Of one step on all workers."""

    def footprint(self, network: Description) -> Footprint: ...


@dataclass
class StageEstimate:
    name: str
    images: int = 0
    seconds: float = 0
    memory_bytes: float = 0
    storage_bytes: float = 0
    identity: str = ""  # equal for stages that the trials of a sweep would share

    def within(self, seconds: float) -> "StageEstimate":
        """Shortened, if it takes longer."""
        share = min(1, max(0, seconds) / self.seconds) if self.seconds else 1
        return replace(self, seconds=self.seconds * share, images=round(self.images * share))


@dataclass
class Estimate:
    rounds: list[RoundPlan] = field(default_factory=list)
    stages: list[StageEstimate] = field(default_factory=list)
    start_seconds: float = 0  # of the trainer, the pools and the worker for short jobs
    missing_seconds: float = 0  # by which the budget is too small


def estimate(
    job: Job, hardware: Hardware, costs: Costs, segments: list[int], budget: float | None, spent: float = 0
) -> Estimate:
    """`spent` is the seconds of the budget that pass before the first round is planned."""
    now = Situation(job, hardware, costs, [segments], budget, (budget or math.inf) - spent)
    simulation = _Simulation(now, costs)
    while plan := next_round(simulation.now):
        simulation.follow(plan)
    return simulation.result


@dataclass
class _Simulation:
    now: Situation
    costs: Costs
    result: Estimate = field(default_factory=Estimate)
    identity: str = ""  # of all stages so far

    def follow(self, plan: RoundPlan) -> None:
        self.result.missing_seconds = max(self.result.missing_seconds, plan.least_seconds - self.now.seconds)
        self.result.rounds.append(plan)
        self.now = replace(self.now, current=list(self.result.rounds))
        for stage in self._stages(plan):
            self.result.stages.append(stage)
            self.now = replace(self.now, seconds=self.now.seconds - stage.seconds)

    def _stages(self, plan: RoundPlan) -> Iterator[StageEstimate]:
        job = self.now.job
        if isinstance(plan, ProbePlan):
            self._start(self.now.hardware.call_start, call_start=0)
            for network in filter(None, [plan.network, plan.larger]):
                name, images = f"baseline/embed-{job.describe(network).size}px", job.labelled + job.val + job.test
                yield self._predict(name, network, images, _EMBEDDING_BYTES, self.now.hardware.workers)
        if plan.slices:
            labelling = self._labelling(plan)
            yield labelling
        if isinstance(plan, HeadPlan) and plan.slices:
            yield StageEstimate(
                f"{plan.name}/refit",
                labelling.images,
                pretrained.refit_seconds(self.now, labelling.images),
                identity=self._next("refit"),
            )
        before = self.identity
        yield from self._fits(plan, plan.fits, plan.reserve)
        if isinstance(plan, StartPlan | TaskPlan):
            yield from self._probe(plan.name)
        elif plan.fits and job.val + job.test:
            yield self._predict(f"{plan.name}/evaluate", plan.network, job.val + job.test, _LABEL_BYTES)
        if isinstance(plan, TaskPlan) and plan.reference_fits and job.has_task_classes:
            before, self.identity = self.identity, ""
            renamed = [fit.but(name=fit.name.replace("/", "/joint-")) for fit in plan.reference_fits]
            yield from self._fits(plan, renamed, plan.reference_reserve, joint=True)
            yield from self._probe(f"{plan.name}/joint")
            self.identity = before

    def _labelling(self, plan: RoundPlan) -> StageEstimate:
        hardware = self.now.hardware
        if plan.teacher or plan.label_reserve is not None:
            self._start(hardware.pool_start, trainer_start=hardware.trainer_start_after_pool)
        if plan.teacher:
            bytes_each = _EMBEDDING_BYTES if isinstance(plan, HeadPlan) else _LABEL_BYTES
            stage = self._predict(f"{plan.name}/label", plan.teacher, plan.images, bytes_each)
        else:
            seconds = _STAGE_SECONDS + plan.images * self._decoding(plan.network)
            identity = self._next(plan.network, plan.images)
            stage = StageEstimate(
                f"{plan.name}/screen", plan.images, seconds, _PROCESS_BYTES, plan.images * _LABEL_BYTES, identity
            )
        return stage if plan.label_reserve is None else stage.within(self.now.seconds - plan.label_reserve)

    def _fits(
        self, plan: RoundPlan, fits: list[FitPlan], reserve: float, joint: bool = False
    ) -> Iterator[StageEstimate]:
        hardware = self.now.hardware
        if fits:
            running = min(hardware.trainer_start, _SECONDS_TO_HAND_OVER)
            after_pool = hardware.trainer_start_after_pool if hardware.gpus else running
            self._start(hardware.trainer_start, trainer_start=running, trainer_start_after_pool=after_pool)
        for at, fit in enumerate(fits):
            allowed = self.now.seconds - reserve - sum(later.seconds for later in fits[at + 1 :])
            stage = self._fit(plan.network, fit, self._images(plan, fit, joint))
            yield stage.within(min(allowed, fit.schedule.seconds or math.inf))

    def _images(self, plan: RoundPlan, fit: FitPlan, joint: bool) -> int:
        job, settings = self.now.job, self.now.job.settings
        if fit.sets[0] != "stream":
            return job.labelled - job.held_out * (fit.sets[0] == "not held out")
        is_cumulative = (
            joint or job.continual.method in JOINT_METHODS if isinstance(plan, TaskPlan) else settings.plans_itself
        )
        return sum(earlier.images for earlier in self.now.rounds) if is_cumulative else plan.images

    def _fit(self, network: Network, fit: FitPlan, images: int) -> StageEstimate:
        job, description = self.now.job, self.now.job.describe(network)
        if fit.objective == "self_supervised":
            fit = fit.but(schedule=continual.schedule_for(fit, images))
        schedule, footprint, frame = fit.schedule, self.costs.footprint(description), description.frame
        steps = schedule.but(batch=max(1, round(fit.shares[0] * schedule.batch))).step_count(images)
        seen, held = steps * schedule.batch, job.settings.feed_memory_mb << 20
        decoded = 3 * images * (frame.height * frame.width if isinstance(frame, Canvas) else description.read_size**2)
        seconds = _STAGE_SECONDS + steps * self.costs.step_seconds(description, fit)
        seconds += (
            (min(seen, images) if decoded <= held else seen) * self._decoding(network) * (not self.now.hardware.gpus)
        )
        if job.settings.command == "train" and job.train.is_dense and fit.sets[0] == "stream":
            seconds += seen * fit.shares[0] / self.now.rate(network)  # the teacher labels as the student trains
        views = (
            schedule.batch
            / self.now.hardware.workers
            * (2 if fit.objective in ("self_supervised", "fixmatch_ra") else 1)
        )
        memory = (
            _WEIGHT_COPIES_IN_TRAINING * footprint.weight_bytes
            + views * footprint.activation_bytes
            + min(decoded, held)
        )
        identity = self._next(network, images, schedule.model_dump(), fit.options)
        return StageEstimate(
            fit.name, seen, seconds, _PROCESS_BYTES + memory, _STORED_WEIGHT_COPIES * footprint.weight_bytes, identity
        )

    def _predict(self, name: str, network: Network, images: int, bytes_each: int, slowdown: int = 1) -> StageEstimate:
        seconds = _STAGE_SECONDS + slowdown * images / self.now.streaming_rate(network)
        weights = _WEIGHT_COPIES_IN_INFERENCE * self.costs.footprint(self.now.job.describe(network)).weight_bytes
        return StageEstimate(
            name, images, seconds, _PROCESS_BYTES + weights, images * bytes_each, self._next(network, images)
        )

    def _probe(self, name: str) -> Iterator[StageEstimate]:
        start = self.now.rounds[0]
        if images := continual.probed_images(self.now.job, start):
            stage = self._predict(f"{name}/probe", start.network, images, _FEATURE_BYTES)
            yield replace(stage, seconds=continual.probe_seconds(self.now))

    def _decoding(self, network: Network) -> float:
        return self.costs.decoding(self.now.job.describe(network)) / self.now.hardware.cpus

    def _start(self, seconds: float, **next_starts: Any) -> None:
        self.result.start_seconds += seconds
        self.now = replace(
            self.now, seconds=self.now.seconds - seconds, hardware=replace(self.now.hardware, **next_starts)
        )

    def _next(self, *facts: object) -> str:
        self.identity = storage.digest([self.identity, self.now.job.settings.seed, repr(facts)])
        return self.identity
