"""The objectives, by the names that stages give. A name is part of a stage's key, so it changes with the results."""

from sst_ray.methods.adaptive_match import AdaptiveMatch
from sst_ray.methods.dense.data_distillation import DataDistillation
from sst_ray.methods.dense.objective import DenseObjective
from sst_ray.methods.fixmatch import FixMatch
from sst_ray.methods.objective import Objective
from sst_ray.methods.self_supervised.objective import SelfSupervised
from sst_ray.methods.supervised import Supervised

OBJECTIVES: dict[str, type[Objective]] = {
    "supervised": Supervised,
    "fixmatch_ra": FixMatch,  # stored stages that were trained as "fixmatch" had no RandAugment or weight average
    "adaptive_match": AdaptiveMatch,
    "self_supervised": SelfSupervised,
    "pixelwise": DenseObjective,
    "frozen_pixelwise": DataDistillation,
}
