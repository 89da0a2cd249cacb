"""TIFFs that Pillow would refuse or flatten: those of more than 8 bits, or with bands other than a photo's."""

import io
from typing import Any, NamedTuple

import numpy as np
import tifffile
from tifffile import EXTRASAMPLE, PHOTOMETRIC

from sst_ray.data.limits import check_pixels
from sst_ray.data.options import ReadOptions
from sst_ray.errors import UnreadableImage

SIGNATURES = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")
_LEAST_BANDS = 3
_MEASURED = (PHOTOMETRIC.MINISBLACK, PHOTOMETRIC.MINISWHITE, PHOTOMETRIC.RGB)


class Raster(NamedTuple):
    colour: np.ndarray  # (height, width, 1 or 3)
    alpha: np.ndarray | None = None
    orientation: int = 1
    premultiplied: bool = False
    negative: bool = False


def read(content: bytes, options: ReadOptions) -> Raster | None:
    """The first image of the file, or None if it is one for Pillow."""
    with tifffile.TiffFile(io.BytesIO(content)) as file:
        page = file.pages.first
        stack, axis = _bands_in_pages(file, options)
        count = stack.shape[axis] if stack else page.samplesperpixel
        has_alpha = count in (2, 4) and page.extrasamples[-1:] in ((EXTRASAMPLE.ASSOCALPHA,), (EXTRASAMPLE.UNASSALPHA,))
        chosen = options.bands if count > 1 + has_alpha else None
        is_plain = count == 1 or (page.photometric == PHOTOMETRIC.RGB and count == 3 + has_alpha)
        is_shallow = page.dtype in (np.uint8, bool)
        if page.photometric not in _MEASURED or (is_plain and is_shallow and not chosen and not stack):
            return None
        if count > 4 and not chosen:
            raise UnreadableImage(
                f"the TIFF has {count} bands. Choose the three to use as red, green and blue, counted from 1, "
                "as in --set read.bands=[4,3,2]"
            )
        if chosen and max(chosen) > count:
            raise UnreadableImage(f"the TIFF has {count} bands, and read.bands asks for band {max(chosen)}")
        check_pixels(page.imagewidth, page.imagelength, options, (stack or page).size)
        if stack:
            values = np.moveaxis(stack.asarray(maxworkers=1), axis, -1)
            values = values[(0,) * (values.ndim - 3)]  # the first of any moments and depths
        else:
            planes = page.asarray(squeeze=False, maxworkers=1)[:, 0]  # (separate bands, height, width, joined bands)
            values = np.moveaxis(planes, 0, -1).reshape(page.imagelength, page.imagewidth, count)
        alpha = values[..., -1] if has_alpha and not chosen else None
        colour = values[..., [band - 1 for band in chosen]] if chosen else values[..., : min(3, count - has_alpha)]
        if colour.shape[-1] == 2:
            colour = np.dstack([colour, np.zeros_like(colour[..., 0])])
        if "GDAL_NODATA" in page.tags and page.nodata:
            colour = np.where(colour == page.nodata, np.nan if colour.dtype.kind == "f" else 0, colour)
        return Raster(
            colour,
            alpha,
            int(page.tags.valueof("Orientation", 1)),
            premultiplied=page.extrasamples[-1:] == (EXTRASAMPLE.ASSOCALPHA,),
            negative=page.photometric == PHOTOMETRIC.MINISWHITE,
        )


def dropped_pages(content: bytes, options: ReadOptions) -> tuple[int, int]:
    """How many of the file's pages are neither its image nor bands of that, and how many pages it has."""
    with tifffile.TiffFile(io.BytesIO(content)) as file:
        total = len(_full_pages(file))
        stack, axis = _bands_in_pages(file, options)
        return max(0, total - (stack.shape[axis] if stack else 1)), total


def _full_pages(file: tifffile.TiffFile) -> list[Any]:
    """Without thumbnails, overviews and transparency masks."""
    pages: list[Any] = list(file.pages)
    return [page for page in pages if not (page.keyframe.is_reduced or page.keyframe.is_mask)]


def _bands_in_pages(file: tifffile.TiffFile, options: ReadOptions) -> tuple[Any, int]:
    """The series and its axis of bands, where ImageJ, OME or an array's stored shape spreads bands over pages.

    Where the file does not say what its pages are, `read.bands` makes them bands.
    """
    first = file.pages.first
    if first.samplesperpixel == 1 and (file.is_imagej or file.is_ome or file.is_shaped):
        series = file.series[0]
        if "C" in series.axes:
            return series, series.axes.index("C")
        if file.is_shaped and series.ndim == 3:
            if series.shape[2] < min(series.shape[:2]):
                return series, 2
            if series.shape[0] > 4 or options.bands:
                return series, 0
    if options.bands and first.samplesperpixel == 1:
        pages = _full_pages(file)
        if len(pages) >= _LEAST_BANDS and all((page.shape, page.dtype) == (first.shape, first.dtype) for page in pages):
            return tifffile.TiffPageSeries(pages, (len(pages), *first.shape), first.dtype, "CYX"), 0
    return None, 0
