"""Reads the encoded bytes that rows point to."""

from collections import defaultdict
from collections.abc import Iterator

import pyarrow as pa

from sst_ray import storage
from sst_ray.data.fetching.ranges import GONE, read_range
from sst_ray.data.fetching.unpack import inflate, plain_file
from sst_ray.data.options import from_decoding
from sst_ray.data.rows import values
from sst_ray.data.sources.readers import parquet, vision
from sst_ray.errors import UnreadableImage
from sst_ray.retries import REQUESTS_AT_ONCE

_GAP_BYTES = 4096  # neighbours in a tar are a header apart, and are fetched in one request
_SPAN_BYTES = 8 << 20
_BLOCK_READERS = {"parquet": parquet.fetch, "torchvision": vision.fetch}

Fetched = bytes | UnreadableImage


def fetch(rows: pa.Table) -> Iterator[tuple[int, Fetched]]:
    """Each row's number with its bytes or the reason that it has none, in the order that is quickest to read."""
    containers, offsets, sizes = (values(rows[name]) for name in ("container", "offset", "size"))
    by_file = defaultdict(list)
    for at, origin in enumerate(zip(*(values(rows[name]) for name in ("file", "stamp", "unpack")), strict=True)):
        by_file[origin].append(at)

    spans: list[tuple[str, list[int]]] = []
    for origin, places in by_file.items():
        waiting = set(places)
        try:
            url = plain_file(*origin)
            if reader := _BLOCK_READERS.get(containers[places[0]]):
                for number, content in reader(url, rows.take(places)):
                    waiting.remove(places[number])
                    yield places[number], content or UnreadableImage("the row has no image")
            else:
                spans += [(url, span) for span in _neighbours(places, offsets, sizes)]
        except (*GONE, UnreadableImage) as error:
            yield from ((at, _unreadable(error)) for at in sorted(waiting))

    ranges = [(url, offsets[span[0]], offsets[span[-1]] + sizes[span[-1]]) for url, span in spans]
    for number, data in _read_ranges(ranges):
        for at in spans[number][1]:
            start = offsets[at] - ranges[number][1]
            if isinstance(data, UnreadableImage):
                yield at, data
            elif not sizes[at]:
                yield at, UnreadableImage("the file is empty")
            elif len(data) < start + sizes[at]:
                yield at, UnreadableImage("the file is shorter than when it was listed")
            elif containers[at] == "deflate":
                yield at, _inflated(data[start : start + sizes[at]], rows["decoding"][at].as_py())
            else:
                yield at, data[start : start + sizes[at]]


def _neighbours(places: list[int], offsets: list[int], sizes: list[int]) -> list[list[int]]:
    spans: list[list[int]] = []
    end = start = -_SPAN_BYTES
    for at in sorted(places, key=offsets.__getitem__):
        if offsets[at] - end > _GAP_BYTES or offsets[at] - start >= _SPAN_BYTES:
            spans.append([])
            start = offsets[at]
        spans[-1].append(at)
        end = offsets[at] + sizes[at]
    return spans


def _read_ranges(ranges: list[tuple[str, int, int]]) -> Iterator[tuple[int, Fetched]]:
    remote = defaultdict(list)
    for number, (url, start, end) in enumerate(ranges):
        if start == end:
            yield number, b""
        elif storage.is_local(url):
            yield number, _read(url, start, end)
        else:
            remote[url.partition("://")[0]].append(number)
    for numbers in remote.values():
        fs, _ = storage.filesystem(ranges[numbers[0]][0])
        for first in range(0, len(numbers), REQUESTS_AT_ONCE):
            together = numbers[first : first + REQUESTS_AT_ONCE]
            urls, starts, ends = (list(column) for column in zip(*(ranges[n] for n in together), strict=True))
            for number, data in zip(together, fs.cat_ranges(urls, starts, ends, on_error="return"), strict=True):
                # A request that failed is made again by itself, where time-outs are waited for.
                yield number, _read(*ranges[number]) if isinstance(data, Exception) else data


def _read(url: str, start: int, end: int) -> Fetched:
    """Other errors are raised: a store that is down is not a bad image."""
    try:
        return read_range(url, start, end)
    except GONE as error:
        return _unreadable(error)


def _inflated(compressed: bytes, decoding: str | None) -> Fetched:
    try:
        return inflate(compressed, from_decoding(decoding).max_file_bytes)
    except UnreadableImage as error:
        return error


def _unreadable(error: Exception) -> UnreadableImage:
    return UnreadableImage("the file is gone" if isinstance(error, FileNotFoundError) else str(error))
