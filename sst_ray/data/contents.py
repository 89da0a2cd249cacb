"""Finds the images in a source's files, looking into each shard once."""

from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import pyarrow as pa

from sst_ray import storage
from sst_ray.data.files import reading
from sst_ray.data.names import distinct, is_image, is_parquet, is_shard
from sst_ray.data.options import ReadOptions
from sst_ray.data.readers import archive, packed, parquet
from sst_ray.data.readers.member import DOCUMENT, Contents
from sst_ray.data.rows import SCHEMA, File, Skipped, make_rows
from sst_ray.data.unpack import Place

_INDEX_FORMAT = 2


def find_contents(source: str, files: list[File], cache: str | None, options: ReadOptions) -> Contents:
    contents = Contents(source)
    shards, loose = [], []
    for file in files:
        if (printable := file.url.encode(errors="replace").decode()) != file.url:
            contents.skip(printable[-len(file.name) :], "its name is not valid UTF-8. Rename it")
        elif is_shard(file.name):
            shards.append(file)
        elif contents.admits(file.name, file.size, options):
            loose.append(file)
    with ThreadPoolExecutor(1 if all(storage.is_local(file.url) for file in shards) else 16) as pool:
        for found in pool.map(lambda file: _index_shard(source, file, cache, options), shards):
            contents.extend(found)
    contents.tables.append(file_rows(source, loose))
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


def _index_shard(source: str, file: File, cache: str | None, options: ReadOptions) -> Contents:
    settings = [options.image_column, options.label_column, options.max_file_bytes]
    kept = f"{cache}/{storage.digest([_INDEX_FORMAT, source, file, settings])}"
    if cache and (notes := storage.read_json(f"{kept}.json")):
        rows = storage.read_table(f"{kept}.parquet").cast(SCHEMA)
        skipped = [Skipped(*entry) for entry in notes["skipped"]]
        return Contents(source, [rows], set(notes["kinds"]), skipped, notes["doubts"], Counter(notes["other_endings"]))
    reader = parquet if is_parquet(file.name) else archive
    with reading(file.url):
        found: Contents = packed.indexed(source, file) or reader.index(
            source, file.name, Place(file.url, file.stamp, 0, file.size), options
        )
    if cache:
        storage.write_table(f"{kept}.parquet", pa.concat_tables([make_rows([]), *found.tables]))
        notes = {"skipped": found.skipped, "doubts": found.doubts, "other_endings": found.other_endings}
        storage.write_json(f"{kept}.json", {"kinds": sorted(found.kinds), **notes})
    return found
