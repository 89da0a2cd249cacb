"""`pack`: any source as shuffled, resized, indexed shards."""

import os
from functools import partial
from typing import Any

import pyarrow.compute as pc

from sst_ray import storage
from sst_ray.data.images.load import typical_side
from sst_ray.data.options import DEFAULTS, ReadOptions
from sst_ray.data.rows import Skipped, fingerprint, split
from sst_ray.data.sources import parts
from sst_ray.data.sources.readers.packed import read_index, shard_name
from sst_ray.data.sources.source import list_source
from sst_ray.data.streaming.packing import Shard
from sst_ray.data.streaming.slices import shuffled
from sst_ray.errors import InputError
from sst_ray.reporting.progress import Display
from sst_ray.runtime.file_tasks import run_file_tasks

_SHARD_PIXELS = 1 << 28  # at 256 px, about 4,000 images and 100 MB
_MOST_IN_A_SHARD = 4096
_PLAN = ".pack.json"


def pack(
    source: str | os.PathLike[str],
    out: str | os.PathLike[str],
    size: int = 256,
    address: str | None = None,
    read: ReadOptions = DEFAULTS,
) -> dict[str, Any]:
    """Images keep their labels, parts and proportions, with a short side of at most `size`. The same call resumes."""
    source, out, display = storage.absolute(source), storage.absolute(out), Display()
    storage.refuse_inside(out, source)
    listing = list_source(source, None, read)
    if listing.problems:
        raise InputError(listing.problems[0])
    typical_side(listing.rows)  # refuses a source that is mostly unreadable
    rows, shards = shuffled(listing.rows, 0), []
    divided = parts.sizes_of(rows)
    for part in divided:
        folder = out if len(divided) == 1 else f"{out}/{part}"
        pieces = split(
            rows.filter(pc.equal(parts.part_of(rows), part)), max(16, min(_MOST_IN_A_SHARD, _SHARD_PIXELS // size**2))
        )
        shards += [Shard(f"{folder}/{shard_name(number)}", piece, size) for number, piece in enumerate(pieces)]
    _reserve_folder(out, [fingerprint(rows), size])

    missing = [shard for shard in shards if not (storage.exists(shard.url) and read_index(shard.url))]
    if len(missing) > 1 or (missing and address):
        run_file_tasks([shard.write for shard in missing], address, out, partial(display.show, "pack"), display.say)
        display.clear()
    elif missing:  # done before Ray would have started
        missing[0].write()
    unreadable = [Skipped(*entry) for shard in shards for entry in read_index(shard.url)["skipped"]]
    skipped = [entry._asdict() for entry in listing.skipped + unreadable]
    return {"out": out, "images": len(rows) - len(unreadable), "shards": len(shards), "skipped": skipped}


def _reserve_folder(out: str, plan: list[Any]) -> None:
    with storage.writing(out):
        if storage.read_json(f"{out}/{_PLAN}") != plan:
            if storage.names_in(out):
                raise InputError(
                    f"--out {out} holds other files, or shards of other images or another size. Name a new folder."
                )
            storage.write_json(f"{out}/{_PLAN}", plan)
