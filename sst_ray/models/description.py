"""All that is needed, beside the weights, to rebuild a model and feed it."""

from typing import Any, Literal

from pydantic import BaseModel, ConfigDict

from sst_ray.data.images.decode import Framing
from sst_ray.data.images.encoding import Encoding
from sst_ray.data.images.load import Canvas, CentreSquare
from sst_ray.keys import keyed


class Description(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True)

    format: Literal[1, 2] = 2
    task: str = "classify"  # a key of `tasks.registry.TASKS`
    architecture: str  # a timm name
    classes: list[str]  # none for normals, or for a backbone that has no head yet
    decoding: str | None = None  # the `read.*` settings that turned files into pixels, as JSON
    framing: Framing = "centre"  # as in format 1, which has no such entry
    read_size: int  # the whole image, or its largest centred square, is resized to a square of this side
    crop: float = 1.0  # then this share of its side is kept
    size: int  # and resized to this
    mean: tuple[float, ...]
    std: tuple[float, ...]
    stem_stride: Literal[1, 2] | None = None  # a ResNet's stem is one 3x3 convolution of this stride, with no pooling
    taps: list[int] = []  # the head reads the class token and mean patch of these transformer blocks
    temperature: float = 1.0  # logits are divided by this to give calibrated scores
    unknown_rank: int | None = None  # of its detector of images that have no class, if it has one

    # A pixel task sees whole images, and `read_size` and `size` are their short sides.
    encoding: Encoding | None = None
    label_shape: tuple[int, int] | None = None  # the labelled images' usual height and width

    @property
    def identity(self) -> dict[str, Any]:
        """As it enters a key. The format that a model is written in does not change the model."""
        return keyed(self) | {"format": 1}

    @property
    def is_dense(self) -> bool:
        """Whether the model labels every pixel."""
        return self.encoding is not None

    @property
    def square(self) -> int | CentreSquare:
        return self.read_size if self.framing == "whole" else CentreSquare(self.read_size)

    @property
    def frame(self) -> int | CentreSquare | Canvas:
        """What training reads of each image."""
        if not (self.encoding and self.label_shape):
            return self.square
        height, width = (round(self.read_size * min(side / min(self.label_shape), 4)) for side in self.label_shape)
        return Canvas(height, width, self.encoding)
