"""Which augmentations are safe: a mirrored digit is wrong, and a turned satellite tile is not."""

import numpy as np
import torch

from sst_ray.config.schedule import Augment
from sst_ray.data.images.load import load
from sst_ray.data.images.thumbnails import thumbnails
from sst_ray.engine.predictor import VIEWS, View
from sst_ray.evaluation.validation import Labels
from sst_ray.methods.embeddings.probe import accuracy_kept
from sst_ray.recipes.classify.backbone import FrozenBackbone
from sst_ray.recipes.classify.task import Classification

_SAMPLE = 200
_LEAST_KEPT_BY_PIXELS = {"flip": 0.7, "turn": 0.8}  # heads on raw pixels are weak, and so noisy
_LEAST_KEPT_BY_TEACHER = 0.93


def safe_augment(task: Classification, backbone: FrozenBackbone | None) -> Augment:
    """A change is safe if heads that never saw it still know the labelled images after it.

    A teacher can be blind to mirroring, so heads on thumbnails are asked as well.
    """
    truth = task.labels.truth
    each = max(10, _SAMPLE // len(task.run.inputs.classes))
    places = np.concatenate([np.flatnonzero(truth == number)[:each] for number in truth.unique()[:_SAMPLE]])[:_SAMPLE]
    rows, labels = task.run.inputs.labeled.take(places), Labels(truth[places], task.labels.classes)

    def safe(view: View) -> bool:
        pixels = load(rows, 32).pixels
        plain, changed = (torch.from_numpy(thumbnails(VIEWS[name](pixels))) for name in ("", view))
        if accuracy_kept(plain, changed, labels) < _LEAST_KEPT_BY_PIXELS[view]:
            return False
        if backbone is None:
            return True
        changed = backbone.embed(f"baseline/try-{view}", rows, view)
        return accuracy_kept(backbone.labelled[places], changed, labels) >= _LEAST_KEPT_BY_TEACHER

    flip = safe("flip")
    return Augment(flip=flip, turn=flip and safe("turn"))
