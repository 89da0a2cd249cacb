"""Finds the images in a source's files, looking into each shard once."""

import contextlib
import itertools
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextvars import ContextVar
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import pyarrow as pa

from sst_ray import storage
from sst_ray.data import large
from sst_ray.data.fetching.unpack import ByteRange
from sst_ray.data.options import ReadOptions
from sst_ray.data.rows import SCHEMA, File, Skipped, make_rows
from sst_ray.data.sources.names import distinct, is_image, is_parquet, is_shard
from sst_ray.data.sources.readers import archive, packed, parquet
from sst_ray.data.sources.readers.archive import Inner
from sst_ray.data.sources.readers.member import DOCUMENT, Contents, Member
from sst_ray.threads import map_ahead

_INDEX_FORMAT = 3
_FEW_SHARDS = 256  # up to this many, each has an index of its own
_GROUP_BYTES, _GROUP_SHARDS = 2 << 30, 128  # on average
_INNER_GROUPS, _LEAST_INNER_GROUP_BYTES = 256, 16 << 20  # into which an archive of archives is cut
WORTH_SPREADING_BYTES = 2 << 30
_THREADS = 16

Spread = Callable[[list[Callable[[], int]]], None]  # makes calls that each return a number of images
_spread: ContextVar[Spread | None] = ContextVar("indexer of large sources", default=None)


@contextlib.contextmanager
def indexing_by(spread: Spread) -> Iterator[None]:
    """Inside this, a long pass over shards whose indexes are kept is handed to `spread`."""
    token = _spread.set(spread)
    try:
        yield
    finally:
        _spread.reset(token)


def find_contents(source: str, files: list[File], cache: str | None, options: ReadOptions) -> Contents:
    """The result has all its rows in one table."""
    contents = Contents(source)
    shards, loose = [], []
    for file in files:
        if (printable := file.url.encode(errors="replace").decode()) != file.url:
            contents.skip(printable[-len(file.name) :], "its name is not valid UTF-8. Rename it")
        elif is_shard(file.name):
            shards.append(file)
        elif contents.admits(file.name, file.size, options):
            loose.append(file)
    groups = [Group(source, some, cache, options) for some in grouped(shards)]
    is_local = all(storage.is_local(url) for url in [cache or "", *(file.url for file in shards)])
    threads = 1 if is_local else _THREADS
    if groups and cache and (spread := _spread.get()):
        _spread_missing(groups, cache, spread)
        nested = map_ahead(Group.subgroups, [group for group in groups if group.is_divisible], threads)
        _spread_missing([inner for own in nested for inner in own], cache, spread)

    def tables() -> Iterator[pa.Table]:
        for found in _contents_of(groups, threads):
            contents.extend(found)
            yield from contents.tables
            contents.tables.clear()
        yield from large.parts(file_rows(source, loose))

    contents.tables = [large.gathered(tables())]
    return contents


def _spread_missing(groups: list["Group"], cache: str, spread: Spread) -> None:
    if len(groups) > 1:
        kept = {f"{cache}/{name}" for name in storage.names_in(cache)}
        missing = [group for group in groups if f"{group.url}.json" not in kept]
        if len(missing) > 1 and sum(group.size for group in missing) > WORTH_SPREADING_BYTES:
            spread([group.count for group in missing])


def _contents_of(groups: list["Group"], threads: int) -> Iterator[Contents]:
    for found, inner_groups in map_ahead(Group.contents, groups, threads):
        yield found
        if inner_groups:
            yield from _contents_of(inner_groups, threads)


def file_rows(source: str, files: list[File]) -> pa.Table:
    return make_rows(
        distinct(file.name for file in files),
        source=source,
        container="file",
        file=[file.url for file in files],
        member=[None if is_image(file.name) else DOCUMENT for file in files],
        size=[file.size for file in files],
        stamp=[file.stamp for file in files],
    )


def grouped(shards: list[File]) -> list[list[File]]:
    """Whether a group ends at a shard depends on that shard alone, so a new one changes only the group it joins."""
    groups: list[list[File]] = [[]]
    for file in shards:
        groups[-1].append(file)
        chance = max(file.size / _GROUP_BYTES, 1 / _GROUP_SHARDS)
        if len(shards) <= _FEW_SHARDS or int(storage.digest(file.name), 16) < chance * 2**64:
            groups.append([])
    return [group for group in groups if group]


@dataclass
class Group:
    """Shards that share one index, which is kept in the folder `cache`.

    The index of a large archive of archives holds only where those are. They form groups of their own.
    """

    source: str
    files: list[File]
    cache: str | None
    options: ReadOptions
    inner: Sequence[Inner] = ()  # if any, the group is these shards inside its one file

    @cached_property
    def url(self) -> str:
        settings = [self.options.image_column, self.options.label_column, self.options.max_file_bytes]
        name = [_INDEX_FORMAT, self.source, self.files, settings, *(shard.key for shard in self.inner)]
        return f"{self.cache}/{storage.digest(name)}"

    @property
    def size(self) -> int:
        return sum(shard.member.size for shard in self.inner) if self.inner else sum(file.size for file in self.files)

    @property
    def is_divisible(self) -> bool:
        return len(self.files) == 1 and not self.inner and self.size > 2 * _LEAST_INNER_GROUP_BYTES

    def count(self) -> int:
        return sum(map(len, self.contents()[0].tables))

    def contents(self) -> tuple[Contents, list["Group"]]:
        """What it holds itself, and the groups inside it."""
        if stored := self._metadata():
            rows = storage.read_table(f"{self.url}.parquet").cast(SCHEMA)
            skipped, endings = [Skipped(*entry) for entry in stored["skipped"]], Counter(stored["other_endings"])
            found = Contents(self.source, [rows], set(stored["kinds"]), skipped, stored["doubts"], endings)
            return found, self._inner_groups(_inner_shards(stored))
        found, inner = Contents(self.source), list[Inner]()
        for file in self.files:
            own, inner = self._index(file)
            found.extend(own)
        if self.cache:
            self.keep(found, inner)
        return found, self._inner_groups(inner)

    def subgroups(self) -> list["Group"]:
        """The groups inside it, without reading its rows if its index is kept."""
        return self._inner_groups(_inner_shards(stored)) if (stored := self._metadata()) else self.contents()[1]

    def keep(self, found: Contents, inner: Sequence[Inner] = ()) -> None:
        storage.write_table(f"{self.url}.parquet", large.compact(pa.concat_tables([make_rows([]), *found.tables])))
        stored = {"skipped": found.skipped, "doubts": found.problems, "other_endings": found.other_endings}
        storage.write_json(f"{self.url}.json", {"kinds": sorted(found.kinds), **stored, "inner": inner})

    def _metadata(self) -> Any:
        return storage.read_json(f"{self.url}.json") if self.cache else None

    def _inner_groups(self, inner: list[Inner]) -> list["Group"]:
        most = min(max(self.size // _INNER_GROUPS, _LEAST_INNER_GROUP_BYTES), _GROUP_BYTES)
        runs = itertools.groupby(inner, lambda shard: shard.member.offset // most)
        return [replace(self, inner=list(shards)) for _, shards in runs]

    def _index(self, file: File) -> tuple[Contents, list[Inner]]:
        place = ByteRange(file.url, file.stamp, 0, file.size)
        with storage.reading(file.url):
            if self.inner:
                found = Contents(self.source)
                for shard in self.inner:
                    found.extend(archive.index_inner(self.source, shard, place, self.options))
                return found, []
            if is_parquet(file.name):
                return parquet.index(self.source, file.name, place, self.options), []
            if known := packed.indexed(self.source, file):
                return known, []
            return archive.index(self.source, file.name, place, self.options, is_whole=not self.is_divisible)


def _inner_shards(stored: dict[str, Any]) -> list[Inner]:
    return [Inner(key, Member(*member), allowance) for key, member, allowance in stored.get("inner", ())]
