"""Settings for sources that can be read in more than one way. Users give them as `data.*`."""

from typing import Literal

from pydantic import BaseModel, ConfigDict, PositiveInt, model_validator

Role = Literal["labeled", "unlabeled", "val", "test"]


class ReadOptions(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", coerce_numbers_to_str=True)

    split: str | None = None  # the part of a source to read, or "all"; by default the flag decides
    image_column: str | None = None
    label_column: str | None = None
    bands: tuple[PositiveInt, PositiveInt, PositiveInt] | None = None  # shown as red, green and blue; the first is 1
    value_range: tuple[float, float] | None = None  # black and white, in images of more than 8 bits
    max_pixels: PositiveInt = 300_000_000
    max_file_bytes: PositiveInt = 2 << 30

    @model_validator(mode="after")
    def _range_ascends(self) -> "ReadOptions":
        if self.value_range and not self.value_range[0] < self.value_range[1]:
            raise ValueError("value_range is [black, white], and black must be the smaller")
        return self


DEFAULTS = ReadOptions()
