"""How a data set stores its masks or normals, to read them and to write predictions in the same way."""

import io
from typing import Literal, NamedTuple

import numpy as np
import tifffile
from PIL import Image, ImageOps
from pydantic import BaseModel, ConfigDict

from sst_ray.data.images.blurred_masks import DRIFT, is_flat, nearest_levels
from sst_ray.data.images.decode import decoder_errors, open_image
from sst_ray.data.limits import check_pixels
from sst_ray.data.options import ReadOptions
from sst_ray.errors import UnreadableImage

IGNORED = 255  # in arrays of class numbers
GREY = 0x010101  # colours are held as 0xRRGGBB
NO_VALUE = -(1 << 31)  # stands for NaN, infinity and the extreme numbers that mark missing data
_EXTREME = 1 << 24
NPY_START = b"\x93NUMPY"
Kind = Literal["grey", "palette", "colour", "normals"]


class Mask(NamedTuple):
    stored: np.ndarray  # palette indices, grey levels or colours
    kind: Kind
    palette: np.ndarray | None = None  # the colour of each index
    lossy: bool = False  # saved as JPEG or lossy WebP

    def values(self, kind: Kind) -> np.ndarray:
        """As a file of another kind would hold them. Files of one set are often saved in different ways."""
        if kind == self.kind or (kind, self.kind) == ("palette", "grey"):
            return self.stored
        if self.palette is not None:
            colours = self.palette[self.stored]
        else:
            colours = self.stored
            if self.kind == "grey":
                colours = np.where(colours < 0, colours, colours * GREY)
        return colours if kind == "colour" else np.where(colours % GREY == 0, colours // GREY, colours)


class Encoding(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True)

    kind: Kind
    values: tuple[int, ...] = ()  # what stands for each class
    ignored: tuple[int, ...] = ()
    palette: tuple[int, ...] = ()
    blurred: bool = False  # grey levels with soft edges or JPEG noise, so a pixel counts as the nearest

    @property
    def channels(self) -> int:
        return 3 if self.kind == "normals" else 1

    def name_of(self, value: int) -> str:
        if value == NO_VALUE:
            return "NaN"
        return f"#{value:06x}" if self.kind == "colour" and value >= 0 else str(value)

    def read(self, content: bytes, options: ReadOptions) -> np.ndarray:
        """uint8 class numbers (height, width), or float unit normals (height, width, 3) that are 0 where invalid."""
        if self.kind == "normals":
            return read_normals(content, options)
        return self.class_numbers(read_mask(content, options))

    def class_numbers(self, mask: Mask) -> np.ndarray:
        found, known = mask.values(self.kind), np.array([*self.values, *self.ignored])
        if self.blurred:
            found = nearest_levels(found, np.sort(known[known >= 0]))
        order = np.argsort(known)
        places = order[np.searchsorted(known[order], found).clip(max=len(known) - 1)]
        is_known = known[places] == found
        if len(strange := found[~is_known & (found >= 0)]):
            raise UnreadableImage(f"it has the value {self.name_of(int(strange[0]))}, which is not one of the classes")
        return np.where(is_known & (places < len(self.values)), places, IGNORED).astype(np.uint8)

    def picture(self, labels: np.ndarray) -> Image.Image:
        """The image of class numbers, or of normals that are already 8-bit."""
        if self.kind == "normals":
            return Image.fromarray(labels)
        values = np.array(self.values)
        if self.kind == "colour":
            return Image.fromarray(_channels(values)[labels])
        image = Image.fromarray(values.astype(np.uint8 if values.max() < 256 else np.uint16)[labels])
        if self.kind == "palette":
            image.putpalette(_channels(np.array(self.palette)).tobytes())
        return image


def read_mask(content: bytes, options: ReadOptions) -> Mask:
    with decoder_errors(options):
        if (numbers := _array_in(content, options)) is not None:
            return Mask(_whole_numbers(numbers), "grey")
        opened = open_image(content, options)
        lossy = opened.format in ("JPEG", "MPO") or (opened.format == "WEBP" and content[12:16] == b"VP8 ")
        image = ImageOps.exif_transpose(opened)
        if image.mode in ("P", "PA"):
            colours = _packed(np.array(image.getpalette()).reshape(-1, 3))
            palette = np.pad(colours, (0, 256 - len(colours)))
            return Mask(np.asarray(image.getchannel(0), np.int32), "palette", palette)
        if image.mode.startswith(("I", "F")):
            return Mask(_whole_numbers(np.asarray(image)), "grey")
        if image.mode in ("1", "L", "LA"):
            return Mask(np.asarray(image.convert("L"), np.int32), "grey", lossy=lossy)
        colours = np.asarray(image.convert("RGB"))
        if lossy and np.ptp(colours, axis=2).max() <= DRIFT:  # the loss has tinted its greys
            return Mask(colours[..., 1].astype(np.int32), "grey", lossy=True)
        return Mask(_packed(colours), "colour", lossy=lossy)


def _array_in(content: bytes, options: ReadOptions) -> np.ndarray | None:
    """The numbers of an .npy file, or of a TIFF of a type that Pillow would refuse or read without its sign."""
    if content.startswith(NPY_START):
        numbers: np.ndarray = np.load(io.BytesIO(content), allow_pickle=False)
        if numbers.ndim == 3 and 1 in (numbers.shape[0], numbers.shape[2]):
            numbers = numbers[..., 0] if numbers.shape[2] == 1 else numbers[0]
        if numbers.ndim != 2:
            raise UnreadableImage(f"its shape is {numbers.shape}, and a mask is (height, width)")
        return numbers
    if content.startswith((b"II", b"MM")):
        with tifffile.TiffFile(io.BytesIO(content)) as file:
            page = file.pages.first
            if page.ndim == 2 and page.dtype in (np.int8, np.int64, np.uint64, np.float16, np.float64):
                check_pixels(page.imagewidth, page.imagelength, options)
                return page.asarray(maxworkers=1)
    return None


def _whole_numbers(numbers: np.ndarray) -> np.ndarray:
    """Fractions along an edge come from resizing, and are rounded. An area of one is a class that would be lost."""
    if numbers.dtype.kind != "f" and numbers.dtype.itemsize <= 2:
        return numbers.astype(np.int32)
    numbers = numbers.astype(np.float64)
    numbers = np.where(abs(numbers) < _EXTREME, numbers, NO_VALUE)
    whole = numbers.round()
    if (is_fraction := abs(numbers - whole) > 1e-3).any() and len(areas := numbers[is_fraction & is_flat(numbers)]):
        raise UnreadableImage(f"an area of it has the value {areas[0]:.4g}, and classes must be whole numbers")
    return whole.astype(np.int32)


def read_normals(content: bytes, options: ReadOptions) -> np.ndarray:
    with decoder_errors(options):
        if content.startswith(NPY_START):
            stored = np.load(io.BytesIO(content), allow_pickle=False)
            if stored.ndim != 3 or 3 not in (stored.shape[0], stored.shape[2]):
                raise UnreadableImage(f"its shape is {stored.shape}, and normals are (height, width, 3)")
            stored = stored if stored.shape[2] == 3 else np.moveaxis(stored, 0, 2)
        else:
            stored = np.asarray(ImageOps.exif_transpose(open_image(content, options)).convert("RGB"))
    if stored.dtype.kind == "u":
        vectors = stored.astype(np.float32) * (2 / np.iinfo(stored.dtype).max) - 1
        lengths = np.linalg.norm(vectors, axis=2, keepdims=True)
        valid = abs(lengths - 1) < 0.5  # black and mid-grey both mark holes
    else:
        vectors = np.nan_to_num(stored.astype(np.float32), posinf=0, neginf=0)
        lengths = np.linalg.norm(vectors, axis=2, keepdims=True)
        valid = np.isfinite(stored).all(2, keepdims=True) & (lengths > 1e-6)
    return np.divide(vectors, lengths, out=np.zeros_like(vectors), where=valid)


def normals_as_bytes(normals: np.ndarray) -> np.ndarray:
    return ((normals + 1) * 127.5 * normals.any(-1, keepdims=True)).round().astype(np.uint8)


def _packed(channels: np.ndarray) -> np.ndarray:
    return channels.astype(np.int32) @ np.array([1 << 16, 1 << 8, 1], np.int32)


def _channels(colours: np.ndarray) -> np.ndarray:
    return (colours[..., None] >> np.array([16, 8, 0]) & 255).astype(np.uint8)
