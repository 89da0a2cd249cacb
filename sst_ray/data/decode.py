"""Encoded bytes to upright 8-bit RGB. Training, labelling and prediction all start here."""

import io
import os

import numpy as np
import pillow_heif
from PIL import Image, ImageOps

from sst_ray import storage
from sst_ray.errors import UnreadableImage

pillow_heif.register_heif_opener()


def read_image(image: str | os.PathLike[str] | bytes) -> np.ndarray:
    """The upright 8-bit RGB array (height, width, 3) of a path, a URL or encoded bytes."""
    return np.array(decode(image if isinstance(image, bytes) else storage.read_bytes(storage.absolute(image))))


def decode(content: bytes, at_least: int | None = None) -> Image.Image:
    """With `at_least`, a JPEG is decoded at the smallest scale that leaves both sides that long."""
    try:
        image: Image.Image = Image.open(io.BytesIO(content))
        if at_least:
            image.draft("RGB", (at_least, at_least))
        ImageOps.exif_transpose(image, in_place=True)
        return to_rgb(image)
    except Image.UnidentifiedImageError as error:
        raise UnreadableImage("not an image in a known format") from error
    except Exception as error:  # decoders raise all kinds of errors on damaged files
        raise UnreadableImage(f"cannot be decoded: {error}") from error


def to_rgb(image: Image.Image) -> Image.Image:
    if image.mode.startswith("I;16"):
        image = Image.fromarray((np.asarray(image) / 257).round().astype(np.uint8))
    image.load()
    return image if image.mode == "RGB" else image.convert("RGB")


def to_square(image: Image.Image, size: int) -> np.ndarray:
    """The largest centred square, at `size` pixels a side."""
    width, height = image.size
    if (width, height) != (size, size):
        side = min(width, height)
        left, top = (width - side) / 2, (height - side) / 2
        image = image.resize((size, size), Image.Resampling.BILINEAR, (left, top, left + side, top + side))
    return np.asarray(image)
