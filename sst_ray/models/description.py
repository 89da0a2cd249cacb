"""All that is needed, beside the weights, to rebuild a model and feed it."""

from typing import Literal

from pydantic import BaseModel, ConfigDict


class Description(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True)

    format: Literal[1] = 1
    task: Literal["classify"] = "classify"
    architecture: str  # a timm name
    classes: list[str]
    decoding: str | None = None  # the `data.*` settings that turned files into pixels, as JSON
    read_size: int  # an image's largest centred square is resized to this
    crop: float = 1.0  # then this share of its side is kept
    size: int  # and resized to this
    mean: tuple[float, ...]
    std: tuple[float, ...]
    stem_stride: Literal[1, 2] | None = None  # a ResNet's stem is one 3x3 convolution of this stride, with no pooling
    taps: list[int] = []  # the head reads the class token and mean patch of these transformer blocks
    temperature: float = 1.0  # logits are divided by this to give calibrated scores
