"""Tar and zip archives, plain or compressed, and the archives and Parquet files inside them."""

import contextlib
import re
from collections.abc import Iterator
from typing import BinaryIO, NamedTuple

from sst_ray.data.fetching.ranges import LARGE_BLOCK_BYTES
from sst_ray.data.fetching.unpack import ByteRange, inflate
from sst_ray.data.limits import EXPANDS_TOO_FAR, MAX_NESTING, most_expanded_bytes
from sst_ray.data.options import ReadOptions
from sst_ray.data.rows import make_rows
from sst_ray.data.sources.names import distinct, is_image, is_litter, is_parquet, is_shard, safe_key
from sst_ray.data.sources.readers import parquet, tar, webdataset, zipped
from sst_ray.data.sources.readers.member import DOCUMENT, Contents, Damaged, Member
from sst_ray.errors import UnreadableImage

_HEADER_BYTES = 3 * 512  # of a tar member with a long name
_WORTH_A_REQUEST_BYTES = 4 << 20  # a store sends about so much in the time that a request takes
_SIGNATURES = {"zip": rb"PK(\x03\x04|\x05\x06)", "gzip": rb"\x1f\x8b", "bzip2": rb"BZh\d1AY&", "xz": rb"\xfd7zXZ"}


class Inner(NamedTuple):
    """A shard inside an archive."""

    key: str
    member: Member
    allowance: int  # bytes that it may unpack, over all levels


def index(
    source: str, name: str, place: ByteRange, options: ReadOptions, is_whole: bool
) -> tuple[Contents, list[Inner]]:
    """Unless `is_whole`, the shards inside an uncompressed archive are only found, and left to `index_inner`."""
    allowance = most_expanded_bytes(place.size)
    reader = _Reader(source, name, options, allowance)
    left: dict[str, Member] = {}
    with reader.skipping_on_error():
        plain, inner = reader.read_own(name, place)
        if is_whole or plain != place:  # each machine would have to unpack all of it
            for key, member in inner.items():
                reader.read_inner(key, member, plain, 1)
        else:
            left = inner
    total = max(1, sum(member.size for member in left.values()))
    shares = (max(allowance * member.size // total, allowance // len(left)) for member in left.values())
    return reader.contents, list(map(Inner, left, left.values(), shares))


def index_inner(source: str, inner: Inner, outer: ByteRange, options: ReadOptions) -> Contents:
    reader = _Reader(source, inner.key, options, inner.allowance)
    with reader.skipping_on_error():
        reader.read_inner(inner.key, inner.member, outer, 1)
    return reader.contents


class _Lookahead:
    """How much to fetch with the next header: large blocks among small images, and little after what is jumped over."""

    def __init__(self) -> None:
        self._has_images = False
        self._last_jump = 0

    def saw(self, key: str, member: Member) -> None:
        self._has_images = self._has_images or is_image(key)
        if is_shard(key) or member.size > _WORTH_A_REQUEST_BYTES:
            self._last_jump = member.offset + member.size

    def __call__(self, position: int) -> int:
        if self._has_images and not self._last_jump:
            return LARGE_BLOCK_BYTES
        return min(max(position - self._last_jump, _HEADER_BYTES), LARGE_BLOCK_BYTES)  # doubles with each request


class _Reader:
    def __init__(self, source: str, name: str, options: ReadOptions, allowance: int) -> None:
        self.contents, self._name, self._options = Contents(source), name, options
        self._allowance = allowance  # bytes that may still be unpacked, over all levels

    @contextlib.contextmanager
    def skipping_on_error(self) -> Iterator[None]:
        try:
            yield
        except UnreadableImage as error:
            self.contents = Contents(self.contents.source)
            self.contents.skip(self._name, str(error))

    def read_own(self, name: str, place: ByteRange) -> tuple[ByteRange, dict[str, Member]]:
        """Adds an archive's images. Returns where its plain bytes are, and the shards inside it."""
        ahead = _Lookahead()
        with place.open(ahead) as stream:
            start = stream.read(16)
            kind = next((kind for kind, signature in _SIGNATURES.items() if re.match(signature, start)), "tar")
            if kind in ("tar", "zip"):
                return place, self._read_members(name, kind, place, stream, ahead)
        place = self._expand(place, kind)
        with place.open() as stream:
            return place, self._read_members(name, "tar", place, stream, ahead)

    def read_inner(self, key: str, member: Member, outer: ByteRange, depth: int) -> None:
        """Adds the images of a shard inside the archive `outer`, which is nested `depth` deep."""
        if member.flaw or depth == MAX_NESTING:
            self.contents.skip(key, member.flaw or f"archives are nested over the limit of {MAX_NESTING} deep")
            return
        place = outer.inside(member.offset, member.size)
        if member.inflated_size is not None:
            place = self._expand(place, "deflate", member.inflated_size)
        elif is_parquet(key):  # its rows have no room for where it starts
            place = self._expand(place, "copy", member.size)
        if is_parquet(key):
            self.contents.extend(parquet.index(self.contents.source, key, place, self._options))
            return
        plain, inner = self.read_own(key, place)
        for inner_key, inner_member in inner.items():
            self.read_inner(inner_key, inner_member, plain, depth + 1)

    def _read_members(
        self, name: str, kind: str, place: ByteRange, stream: BinaryIO, ahead: _Lookahead
    ) -> dict[str, Member]:
        """Adds the rows of one archive, and returns the shards inside it."""
        kept, inner, beside, sidecars = [], [], [], webdataset.Sidecars(self._options)
        try:
            for member in (tar if kind == "tar" else zipped).members(stream, place.size):
                key, size = f"{name}/{safe_key(member.name)}", member.inflated_size or member.size
                ahead.saw(key, member)
                if is_litter(key[len(name) :]):
                    continue
                if is_shard(key):
                    inner.append((key, member))
                elif webdataset.is_sidecar(key, size) and not member.flaw:
                    stream.seek(member.offset)
                    content = stream.read(member.size)
                    sidecars.add(key, content if member.inflated_size is None else inflate(content, size))
                    beside.append((key, member))
                elif self.contents.admits(key, size, self._options, member.flaw):
                    self._spend(member.inflated_size or 0)
                    kept.append((key, member))
        except Damaged as error:
            self.contents.skip(name, f"the shard is truncated or damaged after {len(kept)} images, {error}")

        labels = [sidecars.label(key) if is_image(key) else None for key, _ in kept]
        for key, member in beside:  # those that label no image are lists, or are named as unused
            if not sidecars.is_used(key) and self.contents.admits(key, member.size, self._options):
                kept.append((key, member))
                labels.append(None)
        marks = [None if is_image(key) else DOCUMENT for key, _ in kept]
        if None in marks:
            self.contents.kinds.add("WebDataset shards" if any(labels) else f"{kind} archives")
        rows = make_rows(
            distinct(key for key, _ in kept),
            source=self.contents.source,
            label=labels,
            container=[kind if member.inflated_size is None else "deflate" for _, member in kept],
            file=place.url,
            member=marks,
            offset=[place.start + member.offset for _, member in kept],
            size=[member.size for _, member in kept],
            stamp=place.stamp,
            unpack=place.unpack,
        )
        self.contents.tables.append(rows)
        return {key: inner[at][1] for at, key in enumerate(distinct(key for key, _ in inner))}

    def _expand(self, place: ByteRange, codec: str, stated_bytes: int = 0) -> ByteRange:
        expanded = place.expanded(codec, self._allowance, stated_bytes)
        self._spend(expanded.size)
        return expanded

    def _spend(self, size: int) -> None:
        self._allowance -= size
        if self._allowance < 0:
            raise UnreadableImage(EXPANDS_TOO_FAR)
