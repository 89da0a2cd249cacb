"""The objectives, by the names that stages give. A name is part of a stage's key, so it changes with the results."""

from collections.abc import Callable

from sst_ray.methods.fixmatch import FixMatch
from sst_ray.methods.frozen_pixelwise import FrozenPixelwise
from sst_ray.methods.objective import Objective, Setup
from sst_ray.methods.pixelwise import Pixelwise
from sst_ray.methods.self_supervised import SelfSupervised
from sst_ray.methods.supervised import AdaptiveMatch, Supervised

OBJECTIVES: dict[str, Callable[[Setup], Objective]] = {
    "supervised": Supervised,
    "fixmatch_ra": FixMatch,  # stored stages that were trained as "fixmatch" had no RandAugment or weight average
    "adaptive_match": AdaptiveMatch,
    "self_supervised": SelfSupervised,
    "pixelwise": Pixelwise,
    "frozen_pixelwise": FrozenPixelwise,
}
