"""What the planner is given: the job's sizes, the hardware and its speeds, and how far the run has come."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple, Protocol

from sst_ray.config.continual import ContinualSettings
from sst_ray.config.run import RunSettings
from sst_ray.config.schedule import Augment
from sst_ray.config.train import TrainSettings
from sst_ray.models.description import Description
from sst_ray.models.spec import ModelSpec
from sst_ray.planning.plan import Network, ProbePlan, RoundPlan, Slice

STEP_COST = 3.5  # a training step, in forward passes
CLOSING_SECONDS = 8  # for storing the model, writing the report and stopping Ray


@dataclass(frozen=True)
class Job:
    """The counts are of images."""

    settings: RunSettings
    describe: Callable[[Network], Description]
    side: int
    classes: int
    labelled: int
    held_out: int = 0  # of the labelled ones, to check a network on when there is no --val
    val: int = 0
    test: int = 0
    probed: int = 0  # in all the probe sets of `continual`
    has_task_classes: bool = False  # each task of `continual` has classes of its own among the probe's

    @property
    def train(self) -> TrainSettings:
        assert isinstance(self.settings, TrainSettings)
        return self.settings

    @property
    def continual(self) -> ContinualSettings:
        assert isinstance(self.settings, ContinualSettings)
        return self.settings

    def network(self, spec: ModelSpec, size: int | None, seed: int | None = None) -> Network:
        return Network(spec=spec, side=self.side, size=size, seed=self.settings.seed if seed is None else seed)


@dataclass(frozen=True)
class Hardware:
    """The workers, and the seconds that their next start takes."""

    workers: int = 1
    gpus: bool = False
    cpus: float = 1  # that can decode
    trainer_start: float = 0
    trainer_start_after_pool: float = 0  # on GPUs, the trainer gives way to a pool of model actors
    pool_start: float = 0
    call_start: float = 0  # of the one worker that does short jobs


class Throughput(Protocol):
    def inference(self, network: Description) -> float:
        """Images a second on one worker, without decoding."""

    def decoding(self, network: Description) -> float:
        """The seconds of one core that reading an image takes."""


class StoredEmbeddings(NamedTuple):
    """What the index holds of the stream, and the plan that led to it."""

    probes: ProbePlan
    backbone: Network
    int8: bool
    given_size: int | None  # by the user
    budget: float
    gpus: int
    images: int
    missing_labelled: int  # of the labelled sets' images, those that it lacks


@dataclass
class Findings:
    """What earlier rounds have shown. The defaults are what a dry run assumes."""

    symmetry: Augment = field(default_factory=Augment)  # the flips and turns under which images keep their class
    backbone: Network | None = None  # the frozen one that embeds the stream
    best_backbone: Network | None = None  # the baseline's, which may be too slow for all of the stream
    stored: list[StoredEmbeddings] = field(default_factory=list)
    related_share: float = 1  # of the stream, going by a sample
    related: int | None = None  # the embedded images that the filter has kept
    candidates: int = 0  # those and the others that a larger teacher should look at
    teaching_round: str | None = None  # the one whose network has become the teacher
    probe_seconds: float | None = None


@dataclass(frozen=True)
class Situation:
    """A phase is one command's work: the segments of the stream that were new to it, and its budget."""

    job: Job
    hardware: Hardware
    throughput: Throughput
    phases: list[list[int]]  # the images of each segment, for every phase up to the present one
    budget: float | None = None
    seconds: float = math.inf  # that are left of it
    earlier: list[RoundPlan] = field(default_factory=list)  # the rounds of earlier phases
    current: list[RoundPlan] = field(default_factory=list)  # those of this phase so far
    findings: Findings = field(default_factory=Findings)

    @property
    def segments(self) -> list[int]:
        return self.phases[-1]

    @property
    def rounds(self) -> list[RoundPlan]:
        return self.earlier + self.current

    @property
    def next_number(self) -> int:
        return 1 + max(plan.number for plan in self.rounds)

    def rate(self, network: Network) -> float:
        """Images a second on all workers, without decoding."""
        return self.throughput.inference(self.job.describe(network)) * self.hardware.workers

    def streaming_rate(self, network: Network, cost: float = 1) -> float:
        """The same for images that are first decoded, and take `cost` forward passes each."""
        computing = cost / self.rate(network)
        decoding = self.throughput.decoding(self.job.describe(network)) / self.hardware.cpus
        return 1 / (max(computing, decoding) if self.hardware.gpus else computing + decoding)

    @property
    def has_unsliced_segments(self) -> bool:
        return bool(self.segments) and not any(plan.slices for plan in self.current)

    def round_on_new_segments(self, images: int) -> RoundPlan:
        """The baseline's network on so many images, with the same share of every new segment. It has no fits yet."""
        share, number = min(1, images / sum(self.segments)), self.next_number
        slices = [Slice(segment=at, images=max(1, round(share * size))) for at, size in enumerate(self.segments)]
        return RoundPlan(name=f"round-{number}", number=number, network=self.rounds[0].network, slices=slices)
