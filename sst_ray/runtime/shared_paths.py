"""Whether a local path leads to the same files on every node of the cluster."""

import os
import tempfile
from collections.abc import Iterable

from sst_ray import storage
from sst_ray.errors import InputError
from sst_ray.runtime.cluster import living_nodes, on_each_node


def unshared(reads: Iterable[str], out: str | None, flag: str = "--out") -> str | None:
    """Says which file that workers read, or the folder that they write to, some node cannot reach."""
    if len(living_nodes()) < 2:
        return None
    if out and storage.is_local(out):
        os.makedirs(out, exist_ok=True)
        with tempfile.NamedTemporaryFile(dir=out, prefix=".") as marker:
            if missing := _missing([marker.name]):
                return f"{flag} {out} is on this node's own disk, and {missing[1]} cannot reach it."
    if missing := _missing([path for path in reads if storage.is_local(path)]):
        return f"{missing[0]} is on this node's own disk, and {missing[1]} cannot reach it."
    return None


def refuse_unshared(reads: Iterable[str], out: str | None, flag: str = "--out") -> None:
    if cause := unshared(reads, out, flag):
        raise InputError(f"{cause} Give a URL such as s3://bucket/folder, or a folder that all nodes mount.")


def _missing(paths: list[str]) -> tuple[str, str] | None:
    """The first path that some nodes lack, and how many do."""
    import ray

    seen = ray.get(on_each_node(lambda: list(map(os.path.exists, paths)))) if paths else []
    for path, found in zip(paths, zip(*seen, strict=True), strict=True):
        if not all(found):
            return path, f"{found.count(False)} of the cluster's {len(found)} nodes"
    return None
