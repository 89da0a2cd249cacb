"""The objectives, by the names that stages give."""

from collections.abc import Callable

from sst_ray.training.frozen_pixelwise import FrozenPixelwise
from sst_ray.training.objective import Objective, Setup
from sst_ray.training.pixelwise import Pixelwise
from sst_ray.training.self_supervised import SelfSupervised
from sst_ray.training.supervised import AdaptiveMatch, FixMatch, Supervised

OBJECTIVES: dict[str, Callable[[Setup], Objective]] = {
    "supervised": Supervised,
    "fixmatch": FixMatch,
    "adaptive_match": AdaptiveMatch,
    "self_supervised": SelfSupervised,
    "pixelwise": Pixelwise,
    "frozen_pixelwise": FrozenPixelwise,
}
