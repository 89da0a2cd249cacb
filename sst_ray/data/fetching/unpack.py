"""Random access to compressed archives, through a plain copy on the disk of each machine that reads them."""

import bz2
import contextlib
import gzip
import json
import lzma
import os
import zlib
from collections.abc import Callable, Iterator
from typing import Any, BinaryIO, NamedTuple

from sst_ray.data.fetching import scratch
from sst_ray.data.fetching.ranges import LARGE_BLOCK_BYTES, ReadAhead, open_range
from sst_ray.data.limits import EXPANDS_TOO_FAR
from sst_ray.errors import InputError, NoRoom, UnreadableImage

_CHUNK_BYTES = 1 << 20
_LEAST_EXPANSION = 0.98  # no codec adds more than about 1% to what it cannot compress, such as JPEG files
_OPENERS: dict[str, Callable[[BinaryIO], Any]] = {
    "gzip": gzip.open,
    "bzip2": bz2.open,
    "xz": lzma.open,
    "copy": contextlib.nullcontext,
}


class ByteRange(NamedTuple):
    """A byte range of a file, or of what the file unpacks to."""

    url: str
    stamp: str
    start: int
    size: int
    unpack: str | None = None  # JSON: each step is a codec, and the start and size of the range that it expands

    def open(self, ahead: ReadAhead = lambda _: LARGE_BLOCK_BYTES) -> BinaryIO:
        return open_range(plain_file(self.url, self.stamp, self.unpack), self.start, self.size, ahead)

    def inside(self, offset: int, size: int) -> "ByteRange":
        return self._replace(start=self.start + offset, size=size)

    def expanded(self, codec: str, most_bytes: float, stated_bytes: int = 0) -> "ByteRange":
        """`stated_bytes` is the expanded size, where an archive gives it."""
        if stated_bytes > most_bytes:
            raise UnreadableImage(EXPANDS_TOO_FAR)
        unpack = json.dumps([*json.loads(self.unpack or "[]"), [codec, self.start, self.size]])
        size = os.path.getsize(plain_file(self.url, self.stamp, unpack, most_bytes, stated_bytes))
        return self._replace(start=0, size=size, unpack=unpack)


def plain_file(
    url: str, stamp: str, unpack: str | None, most_bytes: float = float("inf"), stated_bytes: int = 0
) -> str:
    """The file that a row's offset counts in."""
    if unpack is None:
        return url
    *earlier, (codec, start, size) = json.loads(unpack)

    def chunks() -> Iterator[bytes]:
        written = 0
        with ByteRange(url, stamp, start, size, json.dumps(earlier) if earlier else None).open() as stream:
            for chunk in _expand(codec, stream):
                if (written := written + len(chunk)) > most_bytes:
                    raise UnreadableImage(EXPANDS_TOO_FAR)
                yield chunk

    try:
        return scratch.copy([url, stamp, unpack], chunks, stated_bytes or int(_LEAST_EXPANSION * size))
    except NoRoom as error:
        raise InputError(
            f"{url} must be unpacked on each machine that reads it. {error} Or unpack it once yourself, to a folder or "
            "a bucket, and give that: plain tars are read in place."
        ) from error


def _expand(codec: str, stream: BinaryIO) -> Iterator[bytes]:
    try:
        if codec == "deflate":
            inflater = zlib.decompressobj(-zlib.MAX_WBITS)
            while compressed := stream.read(1 << 14):
                yield inflater.decompress(compressed)
        else:
            with _OPENERS[codec](stream) as plain:
                while chunk := plain.read1(_CHUNK_BYTES):
                    yield chunk
    except EOFError:
        return  # what came before the cut is sound, and the reader of the copy reports the cut
    except (zlib.error, lzma.LZMAError, OSError) as error:
        if isinstance(error, OSError) and type(error) not in (OSError, gzip.BadGzipFile):
            raise
        raise UnreadableImage(f"the archive is damaged: {error}") from error


def inflate(compressed: bytes, most_bytes: int) -> bytes:
    """One member of a zip archive."""
    inflater = zlib.decompressobj(-zlib.MAX_WBITS)
    try:
        content = inflater.decompress(compressed, most_bytes + 1)
    except zlib.error as error:
        raise UnreadableImage(f"the archive member is damaged: {error}") from error
    if not inflater.eof:
        raise UnreadableImage("the archive member is cut short, or larger than the archive says")
    return content
