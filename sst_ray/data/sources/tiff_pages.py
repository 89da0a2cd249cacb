"""Notes about TIFFs that have more pages than are read."""

import contextlib

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from sst_ray.data import large
from sst_ray.data.images import tiff
from sst_ray.data.images.decode import decoder_errors
from sst_ray.data.images.load import read_each
from sst_ray.data.options import ReadOptions
from sst_ray.errors import UnreadableImage

DROPPED = "pages are dropped"
_SAMPLE_FILES = 8
_SAMPLE_BYTES = 64 << 20


def sampled_notes(rows: pa.Table) -> list[str]:
    """From a few of the TIFFs, since pages can only be counted by reading the file."""
    places = np.flatnonzero(large.marks(rows, _are_tiffs))
    if not len(places):
        return []
    sample = large.take(rows, places[:: -(-len(places) // _SAMPLE_FILES)])
    sample = sample.slice(0, max(1, int((np.cumsum(sample["size"]) <= _SAMPLE_BYTES).sum())))
    return notes({sample["key"][at].as_py(): pages for at, pages in read_each(sample, count, {})}, len(sample))


def count(content: bytes, options: ReadOptions) -> tuple[int, int]:
    """How many of a file's pages are dropped, and how many it has."""
    with contextlib.suppress(UnreadableImage), decoder_errors(options):
        if content.startswith(tiff.SIGNATURES):
            return tiff.dropped_pages(content, options)
    return 0, 1


def notes(pages: dict[str, tuple[int, int]], examined: int) -> list[str]:
    """`pages` holds the `count` of each key."""
    keys = sorted(key for key, (dropped, _) in pages.items() if dropped)
    if not keys:
        return []
    dropped, total = pages[keys[0]]
    return [
        f"In {keys[0]}, {dropped} of {total} {DROPPED}; {len(keys):,} of the {examined:,} files examined lose pages. "
        "If the pages are bands, choose three with --set read.bands=[3,2,1]. Otherwise save each page as a file."
    ]


def _are_tiffs(rows: pa.Table) -> pa.ChunkedArray:
    return pc.or_(*(pc.ends_with(rows["key"], ending, ignore_case=True) for ending in (".tif", ".tiff")))
