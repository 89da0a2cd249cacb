"""Which files a SRC names."""

import contextlib
import glob
import itertools
import os
from collections import defaultdict
from collections.abc import Iterable, Iterator
from functools import partial
from typing import Any

from braceexpand import braceexpand

from sst_ray import storage
from sst_ray.data.names import is_litter, safe_key
from sst_ray.data.rows import File
from sst_ray.errors import InputError
from sst_ray.retries import briefly, retried

_WEB = ("http:", "https:")


def find_files(source: str) -> list[File]:
    """The files of a path, URL, glob or brace range, in the order of their names."""
    with reading(source):
        with briefly():
            is_literal = storage.exists(source)
        roots = [source] if is_literal else _expand(source)
        found = {url: (size, stamp) for root in roots for url, size, stamp in _walk(root)}
        base = source.rpartition("/")[0] if list(found) == [source] else _base(source, roots)
    files = (File(url, _name_below(base, url), size, stamp) for url, (size, stamp) in sorted(found.items()))
    return [file for file in files if file.url == source or not is_litter(file.name)]


def look_up(urls: Iterable[str], base: str) -> list[File]:
    """Those of the files that exist. A store is asked for a listing, not about each file."""
    found, by_bucket = {}, defaultdict(set)
    for url in urls:
        if not storage.is_local(url):
            by_bucket[tuple(url.split("/")[:3])].add(url)
        elif os.path.isfile(url):
            found[url] = _describe(url)
    for (protocol, *_), wanted in by_bucket.items():
        if protocol not in _WEB:  # a web server cannot be listed
            folder = _shared_folder(min(wanted), max(wanted))
            with reading(folder):
                found |= {entry[0]: entry for entry in _walk(folder) if entry[0] in wanted}
    return [File(url, _name_below(base, url), size, stamp) for url, size, stamp in sorted(found.values())]


@contextlib.contextmanager
def reading(location: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        if not (isinstance(error, OSError) or "Credential" in type(error).__name__):
            raise
        cause = str(error) or type(error).__name__
        raise InputError(f"{location} cannot be read: {cause}. Check the address and your access to it.") from error


def _name_below(base: str, url: str) -> str:
    if url.startswith(_WEB):
        url = url.partition("?")[0]
    shared = base if url.startswith(f"{base}/") else _shared_folder(f"{base}/", url)
    return safe_key(url[len(shared) :].lstrip("/"))


def _shared_folder(first: str, second: str) -> str:
    steps = zip(first.split("/")[:-1], second.split("/")[:-1], strict=False)
    return "/".join(step for step, _ in itertools.takewhile(lambda pair: pair[0] == pair[1], steps))


def _expand(source: str) -> list[str]:
    try:
        patterns = list(braceexpand(source, escape=False))
    except ValueError:  # unbalanced braces are part of a name
        patterns = [source]
    roots = []
    for pattern in patterns:
        fs, path = storage.filesystem(pattern)
        if storage.exists(pattern):
            roots.append(pattern)
        elif matches := retried(partial(fs.glob, path), pattern) if glob.has_magic(path) else []:
            roots += matches if storage.is_local(pattern) else [fs.unstrip_protocol(match) for match in matches]
        else:
            raise InputError(f"{pattern} does not exist. Give a folder, a file, a URL, a glob or a brace range.")
    return roots


def _base(source: str, roots: list[str]) -> str:
    """The folder that keys are relative to. For a pattern it must not depend on what matched."""
    if roots == [source]:
        return source
    literal = min(source.find(mark) for mark in "*?[{" if mark in source)
    return source[:literal].rpartition("/")[0]


def _walk(root: str) -> Iterator[tuple[str, int, str]]:
    if storage.is_local(root):
        yield from _walk_local(root, ())
        return
    fs, path = storage.filesystem(root)
    if root.startswith(_WEB):
        info = retried(lambda: fs.info(path), root)
        yield root, info["size"] or len(storage.read_bytes(root)), _stamp(info)
        return
    for name, info in retried(lambda: fs.find(path, detail=True), root).items():
        if info["type"] == "file" and not name.endswith("/"):
            yield fs.unstrip_protocol(name), info["size"], _stamp(info)


def _walk_local(path: str, parents: tuple[str, ...]) -> Iterator[tuple[str, int, str]]:
    """fsspec's own walk does not follow links to folders, and is several times slower."""
    if not os.path.isdir(path):
        yield _describe(path)
    elif (real := os.path.realpath(path)) not in parents:
        for entry in list(os.scandir(path)):
            if not is_litter(entry.name):
                yield from _walk_local(entry.path, (*parents, real)) if entry.is_dir() else [_describe(entry.path)]


def _describe(path: str) -> tuple[str, int, str]:
    try:
        status = os.stat(path)
    except FileNotFoundError:
        status = os.lstat(path)  # a broken link is listed, then skipped
    return path, status.st_size, f"{status.st_size}-{status.st_mtime_ns}"


def _stamp(info: dict[str, Any]) -> str:
    version = next((info[name] for name in ("ETag", "etag", "mtime", "LastModified", "created") if name in info), "")
    return f"{info['size']}-{version}"
