"""The hidden index that `pack` writes beside each shard, which spares a pass over the shard."""

import re
from typing import Any

from sst_ray import storage
from sst_ray.data.fetching.ranges import read_range
from sst_ray.data.rows import File, Skipped, make_rows
from sst_ray.data.sources.readers.member import Contents, Member

_NAME = re.compile(r"packed-\d{6}\.tar$")
_CHECKED_BYTES = 4096


def shard_name(number: int) -> str:
    return f"packed-{number:06}.tar"


def write_index(
    url: str, shard: bytes, members: list[Member], labels: dict[str, str | None], skipped: list[Skipped]
) -> None:
    index = {
        "shard": [len(shard), storage.digest_bytes(shard[:_CHECKED_BYTES])],
        "names": [member.name for member in members],
        "columns": {
            "label": [labels[member.name] for member in members],
            "offset": [member.offset for member in members],
            "size": [member.size for member in members],
        },
        "skipped": skipped,
    }
    storage.write_json(_index_url(url), index)


def read_index(url: str) -> Any:
    return storage.read_json(_index_url(url))


def indexed(source: str, file: File) -> Contents | None:
    """None unless the file is a packed shard that is as its index says."""
    index = read_index(file.url) if _NAME.search(file.name) else None
    if not index or index["shard"] != [file.size, storage.digest_bytes(read_range(file.url, 0, _CHECKED_BYTES))]:
        return None
    keys = [f"{file.name}/{name}" for name in index["names"]]
    rows = make_rows(keys, source=source, container="tar", file=file.url, stamp=file.stamp, **index["columns"])
    return Contents(source, [rows], {"WebDataset shards" if any(index["columns"]["label"]) else "tar archives"})


def _index_url(url: str) -> str:
    folder, _, name = url.rpartition("/")
    return f"{folder}/.{name}.json"
