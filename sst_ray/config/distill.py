"""The settings of `distill`."""

from typing import Literal

from sst_ray.config.run import Location
from sst_ray.config.train import ROUND_KEYS, TrainSettings

# What a distillation takes from the settings of its teacher's run, unless it is given its own.
INHERITED = "labeled", "unlabeled", "val", "test", "shots", "hold_out", "seed", "read", "framing", "index"


class DistillSettings(TrainSettings):
    command = "distill"

    teacher: Location  # a run folder
    teacher_labels: Location | None = None  # pseudo-labels that it has already given to the stream
    task: Literal["classify"] = "classify"
    preset: Literal["auto"] = "auto"

    @property
    def sources(self) -> list[str]:
        return [*super().sources, self.teacher]

    @property
    def unused(self) -> dict[str, str]:
        return dict.fromkeys([*ROUND_KEYS, "auto"], "`distill` plans its own rounds, and --model names the student")
