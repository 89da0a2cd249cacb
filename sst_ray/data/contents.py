"""Finds the images in a source's files, looking into each shard once."""

import contextlib
from collections import Counter
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from dataclasses import dataclass
from functools import cached_property

import pyarrow as pa

from sst_ray import storage
from sst_ray.data import large
from sst_ray.data.files import reading
from sst_ray.data.names import distinct, is_image, is_parquet, is_shard
from sst_ray.data.options import ReadOptions
from sst_ray.data.readers import archive, packed, parquet
from sst_ray.data.readers.member import DOCUMENT, Contents
from sst_ray.data.rows import SCHEMA, File, Skipped, make_rows
from sst_ray.data.unpack import Place
from sst_ray.threads import map_ahead

_INDEX_FORMAT = 3
_FEW_SHARDS = 256  # up to this many, each has an index of its own
_GROUP_BYTES, _GROUP_SHARDS = 2 << 30, 128  # on average
WORTH_SPREADING_BYTES = 2 << 30
_THREADS = 16

Spread = Callable[[list[Callable[[], int]]], None]  # makes calls that each return a number of images
_spread: ContextVar[Spread | None] = ContextVar("who indexes large sources", default=None)


@contextlib.contextmanager
def indexing_by(spread: Spread) -> Iterator[None]:
    """Inside this, a long pass over shards whose indexes are kept is handed to `spread`."""
    token = _spread.set(spread)
    try:
        yield
    finally:
        _spread.reset(token)


def find_contents(source: str, files: list[File], cache: str | None, options: ReadOptions) -> Contents:
    """Its rows are one table."""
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
    if groups and cache and (spread := _spread.get()):
        kept = {f"{cache}/{name}" for name in storage.names_in(cache)}
        missing = [group for group in groups if f"{group.url}.json" not in kept]
        if len(missing) > 1 and sum(file.size for group in missing for file in group.files) > WORTH_SPREADING_BYTES:
            spread([group.count for group in missing])

    def tables() -> Iterator[pa.Table]:
        is_local = all(storage.is_local(url) for url in [cache or "", *(file.url for file in shards)])
        for found in map_ahead(Group.contents, groups, 1 if is_local else _THREADS):
            contents.extend(found)
            yield from contents.tables
            contents.tables.clear()
        yield from large.parts(file_rows(source, loose))

    contents.tables = [large.gathered(tables())]
    return contents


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
    """Shards that share one index, which is kept in the folder `cache`."""

    source: str
    files: list[File]
    cache: str | None
    options: ReadOptions

    @cached_property
    def url(self) -> str:
        settings = [self.options.image_column, self.options.label_column, self.options.max_file_bytes]
        return f"{self.cache}/{storage.digest([_INDEX_FORMAT, self.source, self.files, settings])}"

    def count(self) -> int:
        return sum(map(len, self.contents().tables))

    def contents(self) -> Contents:
        if self.cache and (notes := storage.read_json(f"{self.url}.json")):
            rows = storage.read_table(f"{self.url}.parquet").cast(SCHEMA)
            skipped, endings = [Skipped(*entry) for entry in notes["skipped"]], Counter(notes["other_endings"])
            return Contents(self.source, [rows], set(notes["kinds"]), skipped, notes["doubts"], endings)
        found = Contents(self.source)
        for file in self.files:
            found.extend(self._index(file))
        if self.cache:
            self.keep(found)
        return found

    def keep(self, found: Contents) -> None:
        storage.write_table(f"{self.url}.parquet", large.compact(pa.concat_tables([make_rows([]), *found.tables])))
        notes = {"skipped": found.skipped, "doubts": found.doubts, "other_endings": found.other_endings}
        storage.write_json(f"{self.url}.json", {"kinds": sorted(found.kinds), **notes})

    def _index(self, file: File) -> Contents:
        reader = parquet if is_parquet(file.name) else archive
        with reading(file.url):
            found: Contents = packed.indexed(self.source, file) or reader.index(
                self.source, file.name, Place(file.url, file.stamp, 0, file.size), self.options
            )
        return found
