"""Which files a SRC names."""

import glob
import os
from collections.abc import Iterator
from typing import Any

from braceexpand import UnbalancedBracesError, braceexpand

from sst_ray import storage
from sst_ray.data.rows import File
from sst_ray.errors import InputError


def is_litter(name: str) -> bool:
    """Whether a path below a source was left by an editor or an operating system."""
    return any(part.startswith(".") or part == "__MACOSX" for part in name.split("/") if part not in (".", ".."))


def find_files(source: str) -> list[File]:
    """The files of a path, URL, glob or brace range, in the order of their names."""
    try:
        roots = [source] if storage.exists(source) else _expand(source)
        found = {url: (size, stamp) for root in roots for url, size, stamp in _walk(root)}
        base = _base(source, roots)
    except OSError as error:
        raise InputError(f"{source} cannot be read: {error}. Check the address and your access to it.") from error
    files = (File(url, url[len(base) :].lstrip("/"), size, stamp) for url, (size, stamp) in sorted(found.items()))
    return [file for file in files if not is_litter(file.name)]


def _expand(source: str) -> list[str]:
    try:
        patterns = list(braceexpand(source, escape=False))
    except UnbalancedBracesError:
        patterns = [source]
    roots = []
    for pattern in patterns:
        fs, path = storage.filesystem(pattern)
        if fs.exists(path):
            roots.append(pattern)
        elif matches := fs.glob(path) if glob.has_magic(path) else []:
            roots += matches if storage.is_local(pattern) else [fs.unstrip_protocol(match) for match in matches]
        else:
            raise InputError(f"{pattern} does not exist. Give a folder, a file, a URL, a glob or a brace range.")
    return roots


def _base(source: str, roots: list[str]) -> str:
    """The folder that keys are relative to. For a pattern it must not depend on what matched."""
    if roots == [source]:
        fs, path = storage.filesystem(source)
        return source if fs.isdir(path) else source.rpartition("/")[0]
    literal = min(source.find(mark) for mark in "*?[{" if mark in source)
    return source[:literal].rpartition("/")[0]


def _walk(root: str) -> Iterator[tuple[str, int, str]]:
    if storage.is_local(root):
        yield from _walk_local(root, ())
        return
    fs, path = storage.filesystem(root)
    for name, info in fs.find(path, detail=True).items():
        if info["type"] == "file" and not name.endswith("/"):
            yield fs.unstrip_protocol(name), info["size"], _stamp(info)


def _walk_local(path: str, parents: tuple[str, ...]) -> Iterator[tuple[str, int, str]]:
    """fsspec's own walk does not follow links to folders, and is several times slower."""
    if not os.path.isdir(path):
        status = os.stat(path) if os.path.exists(path) else os.lstat(path)  # a broken link is listed, then skipped
        yield path, status.st_size, f"{status.st_size}-{status.st_mtime_ns}"
    elif (real := os.path.realpath(path)) not in parents:
        for name in os.listdir(path):
            if not is_litter(name):
                yield from _walk_local(os.path.join(path, name), (*parents, real))


def _stamp(info: dict[str, Any]) -> str:
    version = next((info[name] for name in ("ETag", "etag", "mtime", "LastModified", "created") if name in info), "")
    return f"{info['size']}-{version}"
