"""Networks that label every pixel."""

import torch
from toy_masks import description_of

from sst_ray.models.spec import ModelSpec


def test_pixelnet_has_the_papers_hypercolumn():
    with torch.device("meta"):
        model = ModelSpec.of("pixelnet", "scratch").build(description_of("normals", "pixelnet"), 0).to("meta")
        maps = model.feature_maps(torch.zeros(5, 3, 224, 224))
        assert [part.shape[1:3] for part in maps] == [(64, 224), (128, 112), (256, 56), (512, 28), (512, 14), (4096, 7)]
        assert model.outputs_at(maps, torch.zeros(5, model.points, 2)).shape == (5, 2000, 3)
