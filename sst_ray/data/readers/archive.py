"""Tar and zip archives, plain or compressed, and the archives and Parquet files inside them."""

import re
from typing import BinaryIO

from sst_ray.data.limits import EXPANDS_TOO_FAR, MAX_NESTING, most_expanded_bytes
from sst_ray.data.names import distinct, is_image, is_litter, is_parquet, is_shard, safe_key
from sst_ray.data.options import ReadOptions
from sst_ray.data.readers import parquet, tar, webdataset, zipped
from sst_ray.data.readers.member import DOCUMENT, Contents, Damaged, Member
from sst_ray.data.rows import make_rows
from sst_ray.data.unpack import Place, inflate
from sst_ray.errors import UnreadableImage

_SIGNATURES = {"zip": rb"PK(\x03\x04|\x05\x06)", "gzip": rb"\x1f\x8b", "bzip2": rb"BZh\d1AY&", "xz": rb"\xfd7zXZ"}


def index(source: str, name: str, place: Place, options: ReadOptions) -> Contents:
    reader = _Reader(Contents(source), options, most_expanded_bytes(place.size))
    try:
        reader.read(name, place, 1)
    except UnreadableImage as error:
        reader = _Reader(Contents(source), options, 0)
        reader.contents.skip(name, str(error))
    return reader.contents


class _Reader:
    def __init__(self, contents: Contents, options: ReadOptions, allowance: int) -> None:
        self.contents, self._options = contents, options
        self._allowance = allowance  # bytes that may still be unpacked, over all levels

    def read(self, name: str, place: Place, depth: int) -> None:
        with place.open(sequential=False) as stream:
            start = stream.read(16)
        kind = next((kind for kind, signature in _SIGNATURES.items() if re.match(signature, start)), "tar")
        if kind not in ("tar", "zip"):
            kind, place = "tar", self._expand(place, kind)
        with place.open() as stream:
            inner = self._read_members(name, kind, place, stream)
        for key, member in inner.items():
            if member.flaw or depth == MAX_NESTING:
                self.contents.skip(key, member.flaw or f"archives are nested over the limit of {MAX_NESTING} deep")
                continue
            nested = place.inside(member.offset, member.size)
            if member.inflated_size is not None:
                nested = self._expand(nested, "deflate")
            elif is_parquet(key):  # its rows have no room for where it starts
                nested = self._expand(nested, "copy")
            if is_parquet(key):
                self.contents.extend(parquet.index(self.contents.source, key, nested, self._options))
            else:
                self.read(key, nested, depth + 1)

    def _read_members(self, name: str, kind: str, place: Place, stream: BinaryIO) -> dict[str, Member]:
        """Adds the rows of one archive, and returns the shards inside it."""
        kept, inner, sidecars = [], [], webdataset.Sidecars(self._options)
        try:
            for member in (tar if kind == "tar" else zipped).members(stream, place.size):
                key, size = f"{name}/{safe_key(member.name)}", member.inflated_size or member.size
                if is_litter(key[len(name) :]):
                    continue
                if is_shard(key):
                    inner.append((key, member))
                elif webdataset.is_sidecar(key, size) and not member.flaw:
                    stream.seek(member.offset)
                    content = stream.read(member.size)
                    sidecars.add(key, content if member.inflated_size is None else inflate(content, size))
                elif self.contents.admits(key, size, self._options, member.flaw):
                    self._spend(member.inflated_size or 0)
                    kept.append((key, member))
        except Damaged as error:
            self.contents.skip(name, f"the shard is truncated or damaged after {len(kept)} images, {error}")

        labels = [sidecars.label(key) for key, _ in kept] if sidecars else None
        marks = [None if is_image(key) else DOCUMENT for key, _ in kept]
        if None in marks:
            self.contents.kinds.add("WebDataset shards" if labels and any(labels) else f"{kind} archives")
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

    def _expand(self, place: Place, codec: str) -> Place:
        expanded = place.expanded(codec, self._allowance)
        self._spend(expanded.size)
        return expanded

    def _spend(self, size: int) -> None:
        self._allowance -= size
        if self._allowance < 0:
            raise UnreadableImage(EXPANDS_TOO_FAR)
