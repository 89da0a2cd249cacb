"""Encoded bytes to upright 8-bit RGB. Training, labelling and prediction all start here."""

import contextlib
import io
import os
import warnings
from collections.abc import Iterator
from typing import Literal

import imagecodecs
import numpy as np
import pillow_heif
import simplejpeg
from PIL import ExifTags, Image, ImageOps

from sst_ray import storage
from sst_ray.data.images import tiff
from sst_ray.data.images.depth import to_8_bits
from sst_ray.data.limits import check_pixels, too_many_pixels
from sst_ray.data.options import DEFAULTS, ReadOptions
from sst_ray.errors import UnreadableImage

pillow_heif.register_heif_opener()
warnings.filterwarnings("ignore", category=Image.DecompressionBombWarning)  # `max_pixels` refuses instead

Framing = Literal["whole", "centre"]  # what a classifier sees: all of an image, or its largest centred square
Picture = Image.Image | np.ndarray  # 8-bit RGB

# Pillow opens others too, of which some start another program (EPS) and most are seldom exercised.
_FORMATS = ("JPEG", "PNG", "WEBP", "TIFF", "BMP", "GIF", "AVIF", "HEIF", "JPEG2000", "PPM")


def read_image(image: str | os.PathLike[str] | bytes, options: ReadOptions = DEFAULTS) -> np.ndarray:
    """The upright 8-bit RGB array (height, width, 3) of a path, a URL or encoded bytes."""
    if isinstance(image, bytes):
        return np.array(decode(image, options=options))
    url = storage.absolute(image)
    with storage.reading(url):
        content = storage.read_bytes(url)
    try:
        return read_image(content, options)
    except UnreadableImage as error:
        raise UnreadableImage(f"{url}: {error}") from error


def decode(content: bytes, at_least: int | None = None, options: ReadOptions = DEFAULTS) -> Image.Image:
    """With `at_least`, a JPEG is decoded at the smallest scale that leaves both sides that long."""
    return decode_sized(content, at_least, options)[0]


def decode_square(content: bytes, size: int, options: ReadOptions = DEFAULTS, framing: Framing = "whole") -> np.ndarray:
    """What the model sees of a file: `to_square` of `decode`."""
    return to_square(decode_quickly(content, size, options)[0], size, framing)


def decode_quickly(content: bytes, at_least: int, options: ReadOptions) -> tuple[Picture, tuple[int, int]]:
    """As `decode_sized`, in whichever form comes cheaper."""
    pixels = _small_jpeg(content, at_least, options)
    return decode_sized(content, at_least, options) if pixels is None else (pixels, size_of(pixels))


def size_of(image: Picture) -> tuple[int, int]:
    return image.size if isinstance(image, Image.Image) else (image.shape[1], image.shape[0])


def as_image(image: Picture) -> Image.Image:
    return image if isinstance(image, Image.Image) else Image.fromarray(image)


def measure(content: bytes, options: ReadOptions = DEFAULTS) -> tuple[int, int]:
    """The upright width and height, after the cheapest decoding that proves the file sound."""
    pixels = _small_jpeg(content, 64, options)
    return decode_sized(content, 1, options)[1] if pixels is None else size_of(pixels)


def to_rgb(image: Image.Image, options: ReadOptions = DEFAULTS) -> Image.Image:
    """What is transparent is laid on white, as viewers show it."""
    if image.mode.startswith(("I", "F")):
        image = Image.fromarray(to_8_bits(np.asarray(image), options.value_range))
    image.load()
    if image.has_transparency_data:
        layer = image.convert("RGBA")
        image = Image.new("RGB", image.size, "white")
        image.paste(layer, mask=layer)
    return image if image.mode == "RGB" else image.convert("RGB")


def to_square(image: Picture, size: int, framing: Framing = "whole") -> np.ndarray:
    """The whole image or its largest centred square, at `size` pixels a side."""
    if size_of(image) == (size, size):
        return np.asarray(image)
    if framing == "centre":
        return to_shape(as_image(image), size, size)
    return np.asarray(as_image(image).resize((size, size), Image.Resampling.BILINEAR))


def to_shape(image: Image.Image, height: int, width: int, smooth: bool = True) -> np.ndarray:
    """The largest centred box of these proportions, at this size."""
    if image.size != (width, height):
        scale = min(image.width / width, image.height / height)
        left, top = (max(0, spare / 2) for spare in (image.width - scale * width, image.height - scale * height))
        method = Image.Resampling.BILINEAR if smooth else Image.Resampling.NEAREST
        image = image.resize((width, height), method, (left, top, image.width - left, image.height - top))
    return np.asarray(image)


def open_image(content: bytes, options: ReadOptions) -> Image.Image:
    if Image.MAX_IMAGE_PIXELS is not None:
        Image.MAX_IMAGE_PIXELS = max(Image.MAX_IMAGE_PIXELS, options.max_pixels // 2 + 1)  # it refuses at twice
    image = Image.open(io.BytesIO(content), formats=_FORMATS)
    check_pixels(*image.size, options)
    return image


def _small_jpeg(content: bytes, size: int, options: ReadOptions) -> np.ndarray | None:
    """Pillow's pixels for a JPEG that needs no turning or scaling, without its header parsing, which takes longer."""
    if not content.startswith(b"\xff\xd8"):
        return None
    try:
        height, width, colours, _ = simplejpeg.decode_jpeg_header(content)
        if min(height, width) >= 2 * size or height * width > options.max_pixels or colours not in ("YCbCr", "Gray"):
            return None
        if b"Exif\0" in content or b"Orientation" in content:
            return None
        return np.asarray(simplejpeg.decode_jpeg(content, strict=True))
    except (ValueError, KeyError):  # Pillow judges whatever is unusual
        return None


def decode_sized(content: bytes, at_least: int | None, options: ReadOptions) -> tuple[Image.Image, tuple[int, int]]:
    """The image, and its upright size at full scale."""
    with decoder_errors(options):
        if content.startswith(tiff.SIGNATURES) and (raster := tiff.read(content, options)):
            image = _from_raster(raster, options)
            return image, image.size
        image = open_image(content, options)
        full_size = image.size
        if image.format == "PNG" and content[24] == 16:  # of 16-bit colour, Pillow keeps only the high bytes
            image = _from_raster(_deep_png(content, image), options)
            return image, image.size
        if at_least and image.format in ("JPEG", "MPO"):  # the draft of a HEIC is a thumbnail, which may be stale
            image.draft("RGB", (at_least, at_least))
        is_turned = image.format != "TIFF" and image.getexif().get(ExifTags.Base.Orientation) in (5, 6, 7, 8)
        ImageOps.exif_transpose(image, in_place=True)
        return to_rgb(image, options), (full_size[1], full_size[0]) if is_turned else full_size


@contextlib.contextmanager
def decoder_errors(options: ReadOptions) -> Iterator[None]:
    try:
        yield
    except UnreadableImage:
        raise
    except Image.DecompressionBombError as error:
        raise too_many_pixels("it", options) from error
    except Image.UnidentifiedImageError as error:
        raise UnreadableImage("not an image in a known format") from error
    except Exception as error:  # decoders raise all kinds of errors on damaged files
        raise UnreadableImage(f"cannot be decoded: {error}") from error


def _deep_png(content: bytes, opened: Image.Image) -> tiff.Raster:
    values = np.atleast_3d(imagecodecs.png_decode(content))
    orientation = opened.getexif().get(ExifTags.Base.Orientation, 1)
    if values.shape[2] in (2, 4):
        return tiff.Raster(values[..., :-1], values[..., -1], orientation)
    return tiff.Raster(values, None, orientation)


def _from_raster(raster: tiff.Raster, options: ReadOptions) -> Image.Image:
    pixels = to_8_bits(raster.colour, options.value_range)
    if raster.negative:
        pixels = 255 - pixels
    if raster.alpha is not None:
        # Alpha in 12-bit data may be opaque at 4095.
        opacity = np.atleast_3d(to_8_bits(raster.alpha)) / np.float32(255)
        shown = pixels if raster.premultiplied else pixels * opacity
        pixels = (shown + 255 * (1 - opacity)).round().clip(0, 255).astype(np.uint8)
    image = Image.fromarray(pixels if pixels.shape[2] == 3 else pixels[..., 0]).convert("RGB")
    image.getexif()[ExifTags.Base.Orientation] = raster.orientation
    ImageOps.exif_transpose(image, in_place=True)
    return image
