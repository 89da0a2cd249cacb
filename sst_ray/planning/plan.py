"""What the planner gives: a plan for each round. Runs store these as JSON, so the names are part of their format."""

from typing import Any, ClassVar, Literal

from pydantic import Field

from sst_ray.config.schedule import Schedule, Strict
from sst_ray.models.spec import ModelSpec

ImageSet = Literal["stream", "labeled", "not held out"]


class Network(Strict):
    """A network as it is before training."""

    spec: ModelSpec
    side: int  # the images' usual side
    size: int | None  # of its input; None for the size that suits the images
    seed: int


class Slice(Strict):
    segment: int  # its place among the segments that were new to the command
    start: int = 0
    images: int


class FitPlan(Strict):
    name: str
    sets: list[ImageSet]  # epochs are passes over the first
    shares: list[float] = Field(default_factory=lambda: [1.0])  # of each batch
    schedule: Schedule
    objective: str = "supervised"
    options: dict[str, Any] = Field(default_factory=dict)
    step_share: float = 1  # the part of the schedule's steps that it takes
    seconds: float = 0  # of the budget, which the fits before it must leave


class RoundPlan(Strict):
    """A teacher labels the slices, and `network` goes through the fits. A baseline is a round without slices.

    A `reserve` is the seconds of the budget that must still be left when a stage ends.
    """

    kind: ClassVar[str] = "round"

    name: str
    number: int = 0
    network: Network
    slices: list[Slice] = Field(default_factory=list)
    teacher: Network | None = None  # None where the slices are only screened, for unreadable files and copies
    label_reserve: float | None = None  # None if labelling cannot stop early
    fits: list[FitPlan] = Field(default_factory=list)
    reserve: float = 0
    evens_out_classes: bool = False  # as format 1 did, where later formats estimate their mix
    least_seconds: float = 0  # the run is refused if its budget has less left

    @property
    def images(self) -> int:
        return sum(part.images for part in self.slices)


class ProbePlan(RoundPlan):
    """The baseline on a frozen backbone: a linear head at the input size of `network`, and one at that of `larger`."""

    kind = "probe"

    larger: Network | None = None
    larger_is_cheap: bool = True  # the whole stream can be embedded at it


class HeadPlan(RoundPlan):
    """The frozen backbone embeds the slices, or the candidates of the round before, and its head is fitted again."""

    kind = "head"

    int8: bool = False
    on_candidates: bool = False


class StudentPlan(RoundPlan):
    """A network learns from all that was embedded before."""

    kind = "student"

    tunes_backbone: bool = False  # it starts as the frozen backbone with its best head


class StartPlan(RoundPlan):
    """The backbone before the first task of continual learning."""

    kind = "start"

    probe_images: int | None = None  # the most that each probing may embed


class TaskPlan(RoundPlan):
    """A task of continual learning, with the joint training that intransigence is measured against."""

    kind = "task"

    reference_fits: list[FitPlan] = Field(default_factory=list)
    reference_reserve: float = 0


PLAN_KINDS = {plan.kind: plan for plan in (RoundPlan, ProbePlan, HeadPlan, StudentPlan, StartPlan, TaskPlan)}
