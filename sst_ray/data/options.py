"""Settings for sources that can be read in more than one way. Users give them as `read.*`."""

import functools
from typing import Literal

from pydantic import BaseModel, ConfigDict, PositiveInt, model_validator

Role = Literal["labeled", "unlabeled", "val", "test"]


class ReadOptions(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", coerce_numbers_to_str=True)

    labels: str | None = None  # "folders", or the name of the list that gives them
    class_level: PositiveInt | None = None  # which of several levels of folders names the class
    image_column: str | None = None
    label_column: str | None = None
    label_case: Literal["keep", "lower"] | None = None  # for labels that have both Cat and cat
    image_folder: str | None = None  # where a list's images are, if not below the list's own folder
    bands: tuple[PositiveInt, PositiveInt, PositiveInt] | None = None  # shown as red, green and blue; the first is 1
    value_range: tuple[float, float] | None = None  # black and white, in images of more than 8 bits
    max_pixels: PositiveInt = 250_000_000
    max_file_bytes: PositiveInt = 1 << 30

    @model_validator(mode="after")
    def _range_ascends(self) -> "ReadOptions":
        if self.value_range and not self.value_range[0] < self.value_range[1]:
            raise ValueError("value_range is [black, white], and black must be the smaller")
        return self

    def decoding(self) -> str | None:
        """The settings that turn bytes into pixels, as rows and saved models carry them. None for the defaults."""
        text = self.model_dump_json(
            include={"bands", "value_range", "max_pixels", "max_file_bytes"}, exclude_defaults=True
        )
        return None if text == "{}" else text


DEFAULTS = ReadOptions()


@functools.lru_cache(64)
def from_decoding(decoding: str | None) -> ReadOptions:
    return ReadOptions.model_validate_json(decoding or "{}")


def as_in_training(decoding: str | None, given: ReadOptions | None) -> ReadOptions:
    """A model's own way of decoding, with what the user has set now laid over it."""
    return from_decoding(decoding).model_copy(update=given.model_dump(exclude_unset=True) if given else {})
