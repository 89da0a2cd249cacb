"""Reads the encoded bytes that rows point to."""

import os
from collections import defaultdict
from collections.abc import Iterator

import pyarrow as pa

from sst_ray import storage
from sst_ray.data.readers import parquet
from sst_ray.errors import UnreadableImage

_GAP_BYTES = 4096  # neighbours in a tar are a header apart, and are fetched in one request
_SPAN_BYTES = 8 << 20
_GONE = (FileNotFoundError, PermissionError, IsADirectoryError, pa.ArrowInvalid)
_BLOCK_READERS = {"parquet": parquet.fetch}

Fetched = bytes | UnreadableImage


def fetch(rows: pa.Table) -> Iterator[tuple[int, Fetched]]:
    """Each row's number with its bytes or the reason that it has none, in the order that is quickest to read."""
    urls, containers, offsets, sizes = (rows[name].to_pylist() for name in ("file", "container", "offset", "size"))
    by_file = defaultdict(list)
    for at, url in enumerate(urls):
        by_file[url].append(at)

    spans: list[list[int]] = []
    for url, places in by_file.items():
        if reader := _BLOCK_READERS.get(containers[places[0]]):
            try:
                for at, content in zip(places, reader(url, rows.take(places)), strict=True):
                    yield at, content or UnreadableImage("the row has no image")
            except _GONE as error:
                yield from ((at, _unreadable(error)) for at in places)
            continue
        end = start = -_SPAN_BYTES
        for at in sorted(places, key=offsets.__getitem__):
            if offsets[at] - end > _GAP_BYTES or offsets[at] - start >= _SPAN_BYTES:
                spans.append([])
                start = offsets[at]
            spans[-1].append(at)
            end = offsets[at] + sizes[at]

    ranges = [(urls[span[0]], offsets[span[0]], offsets[span[-1]] + sizes[span[-1]]) for span in spans]
    for number, data in _read_ranges(ranges):
        for at in spans[number]:
            start = offsets[at] - ranges[number][1]
            if isinstance(data, UnreadableImage):
                yield at, data
            elif len(data) < start + sizes[at]:
                yield at, UnreadableImage("the file is shorter than when it was listed")
            else:
                yield at, data[start : start + sizes[at]]


def _read_ranges(ranges: list[tuple[str, int, int]]) -> Iterator[tuple[int, Fetched]]:
    remote = defaultdict(list)
    for number, (url, start, end) in enumerate(ranges):
        if start == end:
            yield number, UnreadableImage("the file is empty")
        elif storage.is_local(url):
            yield number, _read_local(url, start, end)
        else:
            remote[url.partition("://")[0]].append(number)
    for numbers in remote.values():
        fs, _ = storage.filesystem(ranges[numbers[0]][0])
        for first in range(0, len(numbers), 64):
            together = numbers[first : first + 64]
            urls, starts, ends = (list(column) for column in zip(*(ranges[n] for n in together), strict=True))
            for number, data in zip(together, fs.cat_ranges(urls, starts, ends, on_error="return"), strict=True):
                if isinstance(data, Exception) and not isinstance(data, _GONE):
                    raise data  # a store that is down is not a bad image
                yield number, _unreadable(data) if isinstance(data, Exception) else data


def _read_local(path: str, start: int, end: int) -> Fetched:
    try:
        with open(path, "rb", buffering=0) as file:
            return os.pread(file.fileno(), end - start, start)
    except _GONE as error:
        return _unreadable(error)


def _unreadable(error: Exception) -> UnreadableImage:
    return UnreadableImage("the file is gone" if isinstance(error, FileNotFoundError) else str(error))
