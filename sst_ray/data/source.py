"""Recognises a source's layout and lists its images."""

from concurrent.futures import ThreadPoolExecutor

import pyarrow as pa

from sst_ray import storage
from sst_ray.data.files import find_files
from sst_ray.data.options import DEFAULTS, ReadOptions, Role
from sst_ray.data.readers import loose, parquet, tar
from sst_ray.data.rows import File, Listing, Skipped
from sst_ray.errors import InputError

_SHARD_READERS = {"tar": tar.index, "parquet": parquet.index}


def list_source(
    source: str, cache: str | None = None, options: ReadOptions = DEFAULTS, role: Role | None = None
) -> Listing:
    """Every image of an absolute SRC. Shard indexes are kept in the folder `cache`, if one is given."""
    files = find_files(source)
    shards = [file for file in files if _ending(file) in _SHARD_READERS]
    with ThreadPoolExecutor(1 if storage.is_local(source) else 16) as pool:
        parts = list(pool.map(lambda file: _index_shard(source, file, cache), shards))
    parts.append(loose.index(source, [file for file in files if loose.is_image(file.name)]))
    skipped = [entry for part in parts for entry in part.skipped]
    parts = [part for part in parts if len(part.rows)]
    if not parts:
        cause = f"{skipped[0].key}: {skipped[0].cause}" if skipped else f"it has {len(files)} files"
        raise InputError(f"{source} holds no images ({cause}). Point to image files, tar shards or Parquet files.")
    layout = " and ".join(sorted({part.layout for part in parts}))
    return Listing(layout, pa.concat_tables(part.rows for part in parts).combine_chunks(), skipped)


def own_split(source: str, role: Role, options: ReadOptions = DEFAULTS) -> bool:
    """Whether a source holds a part of its own for this role."""
    return any(file.name.startswith(f"{role}/") for file in find_files(source))


def _ending(file: File) -> str:
    return file.name.rpartition(".")[2].lower()


def _index_shard(source: str, file: File, cache: str | None) -> Listing:
    kept = f"{cache}/{storage.digest([source, file])}"
    if cache and (notes := storage.read_json(f"{kept}.json")):
        skipped = [Skipped(*entry) for entry in notes["skipped"]]
        return Listing(notes["layout"], storage.read_table(f"{kept}.parquet"), skipped)
    listing = _SHARD_READERS[_ending(file)](source, file)
    if cache:
        storage.write_table(f"{kept}.parquet", listing.rows)
        storage.write_json(f"{kept}.json", {"layout": listing.layout, "skipped": listing.skipped})
    return listing
