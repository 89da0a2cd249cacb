"""How one model is trained."""

import math
from typing import Annotated, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, NonNegativeFloat, PositiveFloat, PositiveInt, model_validator

Share = Annotated[float, Field(ge=0, le=1)]


class Strict(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False, validate_default=True)

    def but(self, **changes: object) -> Self:
        return self.model_copy(update=changes)


class Augment(Strict):
    least_area: Annotated[float, Field(gt=0, le=1)] = 0.5  # of a random crop
    flip: bool = True  # left to right
    turn: bool = False  # by quarter turns, for images that have no "up"
    rotate: NonNegativeFloat = 0  # degrees
    shear: NonNegativeFloat = 0
    colour: Share = 0  # the most that brightness, contrast and saturation change
    hue: Annotated[float, Field(ge=0, le=0.5)] = 0  # the most that hue changes, as a share of the colour wheel
    colour_chance: Share = 1  # the probability of those changes
    grey: Share = 0  # a probability
    solarize: Share = 0  # a probability
    erase: Share = 0  # the probability of greying out a square of half the side


class Schedule(Strict):
    """Training ends after `steps`, or else `epochs`, or sooner if `seconds` run out. It always anneals in full."""

    epochs: PositiveFloat = 30
    steps: PositiveInt | None = None
    seconds: PositiveFloat | None = None
    batch: Annotated[int, Field(ge=2)] = 64  # over all workers
    optimizer: Literal["sgd", "adamw"] = "adamw"
    lr: PositiveFloat = 1e-3
    momentum: Share = 0.9
    weight_decay: NonNegativeFloat = 0.05
    warmup: Annotated[float, Field(ge=0, lt=1)] = 0.05  # a share of the training
    drop_every: PositiveFloat | None = None  # epochs between tenfold drops in rate; without it, a cosine
    smoothing: Share = 0
    augment: Augment = Augment()
    shuffle_mb: PositiveInt = 1024  # a set of over twice this, decoded, is mixed in windows of this size

    @model_validator(mode="after")
    def _drops_are_finite(self) -> Self:
        if self.drop_every and self.epochs / self.drop_every > 30:
            raise ValueError("drop_every is so short that the rate would drop to nothing")
        return self

    def step_count(self, images: int) -> int:
        return self.steps or math.ceil(self.epochs * images / self.batch)

    def rate(self, start: float, end: float) -> float:
        """The learning rate of the step that takes training from one share of the way to another."""
        middle = (start + end) / 2
        if self.drop_every:
            factor = 0.1 ** math.floor(middle * self.epochs / self.drop_every)
        else:
            factor = (1 + math.cos(math.pi * middle)) / 2
        return self.lr * factor * (min(1, end / self.warmup) if self.warmup else 1)
