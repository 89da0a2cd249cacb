"""Which files a SRC names."""

import bisect
import contextlib
import glob
import itertools
import os
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from functools import partial
from typing import Any

from fsspec.utils import glob_translate

from sst_ray import storage
from sst_ray.data.rows import File
from sst_ray.data.sources import braces
from sst_ray.data.sources.names import is_litter, safe_key, shared_start
from sst_ray.errors import InputError
from sst_ray.retries import REQUESTS_AT_ONCE, retried
from sst_ray.storage import reading
from sst_ray.stores.addresses import is_signed, is_web
from sst_ray.threads import map_ahead

_PATTERN_MARK = re.compile(r"[*?\[{]")
_FEW_NAMES = 16  # a store is asked about so many at once, and for a listing if more differ only in their numbers

Entry = tuple[str, int, str]  # a file's URL, size and stamp


def find_files(source: str) -> list[File]:
    """The files of a path, URL, glob or brace range, in the order of their names."""
    is_literal = storage.exists_or_refuse(source)
    with reading(source):
        folder, pattern = (source, None) if is_literal else _split(source)
        entries = _walk(source) if pattern is None else _matches(folder, pattern)
        found = {url: (size, stamp) for url, size, stamp in entries}
        base = source.rpartition("/")[0] if list(found) == [source] else folder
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
    for wanted in by_bucket.values():
        if not is_web(min(wanted)):  # a web server cannot be listed
            storage.exists_or_refuse(storage.absolute(min(wanted)))  # which refuses a password
            folder = _shared_folder(min(wanted), max(wanted))
            with reading(folder):
                found |= {entry[0]: entry for entry in _walk(folder) if entry[0] in wanted}
    return [File(url, _name_below(base, url), size, stamp) for url, size, stamp in sorted(found.values())]


def look_up_on_web(names: dict[str, str]) -> list[File]:
    """Those of one server's files that exist, under the name that is given for each URL. It takes a request each."""

    def look_up_one(url: str) -> list[File]:
        with reading(url), contextlib.suppress(FileNotFoundError):
            return [File(url, names[url], size, stamp) for _, size, stamp in _walk(url)]
        return []

    urls = sorted(names, key=names.__getitem__)
    storage.exists_or_refuse(urls[0])
    return [file for found in map_ahead(look_up_one, urls, REQUESTS_AT_ONCE) for file in found]


def _name_below(base: str, url: str) -> str:
    if is_web(url):
        url = url.partition("?")[0]
    shared = base if url.startswith(f"{base}/") else _shared_folder(f"{base}/", url)
    return safe_key(url[len(shared) :].lstrip("/"))


def _shared_folder(first: str, second: str) -> str:
    return "/".join(shared_start([first.split("/")[:-1], second.split("/")[:-1]]))


def _split(source: str) -> tuple[str, str]:
    """The folder that keys are relative to, and the pattern below it. A folder that exists is no pattern: `exp[1]/`."""
    start = 0
    while mark := _PATTERN_MARK.search(source, start):
        start = source.find("/", mark.end())
        if start < 0 or is_web(source) or not storage.exists(source[:start]):
            folder = source[: mark.start()].rpartition("/")[0]
            return folder, source[len(folder) + 1 :]
    raise _missing(source)


def _matches(folder: str, pattern: str) -> Iterator[Entry]:
    """Each name that the braces make must be a file, a folder or a glob that matches."""
    names, one = iter(braces.expand(pattern)), partial(_matches_of_name, folder)
    if storage.is_local(folder):
        yield from itertools.chain.from_iterable(map(one, names))
        return
    yield from one(next(names))  # a wrong pattern is refused before all its names are made
    if not (is_web(folder) or folder.endswith(":/")):  # neither can be listed; the second has no bucket
        alike = defaultdict(list)
        for name in names:
            alike[re.sub(r"\d+", "0", name)].append(name)
        for many in (group for group in alike.values() if len(group) > _FEW_NAMES):
            yield from _matches_in_listing(folder, many)
        names = (name for group in alike.values() if len(group) <= _FEW_NAMES for name in group)
    yield from itertools.chain.from_iterable(map_ahead(one, names, _FEW_NAMES))


def _matches_of_name(folder: str, name: str) -> list[Entry]:
    url = f"{folder}/{name}"
    if storage.exists(url):
        return list(_walk(url))
    is_glob = glob.has_magic(name.partition("?")[0] if is_web(url) else name)
    fs, path = storage.filesystem(f"{glob.escape(folder)}/{name}")
    if not (matches := retried(lambda: fs.glob(path, detail=True), url) if is_glob else {}):
        raise _missing(url)
    if storage.is_local(url) or is_web(url):
        return [entry for match in matches for entry in _walk(match)]
    folders = [fs.unstrip_protocol(match) for match, info in matches.items() if info["type"] == "directory"]
    return [*_entries(fs, matches), *(entry for match in folders for entry in _walk(match))]


def _matches_in_listing(folder: str, names: list[str]) -> Iterator[Entry]:
    """One listing, of the keys that begin as all the names do."""
    shared = _PATTERN_MARK.split(os.path.commonprefix(names))[0]  # noqa: RUF071 (a store lists by prefix)
    below, _, stem = f"{folder}/{shared}".rpartition("/")
    fs, path = storage.filesystem(below)
    prefix = {"prefix": stem} if fs.async_impl and stem else {}  # S3, Google and Azure take one
    listed = retried(lambda: fs.find(path, detail=True, **prefix), below)
    # The store may spell the folder in its own way, as s3:// for s3a://.
    skipped, kept = len(fs.unstrip_protocol(path)) + 1, shared.removesuffix(stem)
    entries = {kept + entry[0][skipped:]: entry for entry in _entries(fs, listed)}
    keys = sorted(entries)
    for name in names:
        found = [name] if name in entries else _starting_with(f"{name}/", keys)
        if not found and glob.has_magic(name):
            fits = re.compile(f"{glob_translate(name)}|{glob_translate(f'{name}/**')}").match
            found = list(filter(fits, _starting_with(_PATTERN_MARK.split(name)[0], keys)))
        if not found:
            raise _missing(f"{folder}/{name}")
        yield from (entries[key] for key in found)


def _starting_with(start: str, keys: list[str]) -> list[str]:
    return keys[bisect.bisect_left(keys, start) : bisect.bisect_left(keys, f"{start}\U0010ffff")]


def _missing(url: str) -> InputError:
    finding = "does not exist, or is not public" if is_web(url) and not is_signed(url) else "does not exist"
    return InputError(f"{url} {finding}. Give a folder, a file, a URL, a glob or a brace range.")


def _walk(root: str) -> Iterator[Entry]:
    if storage.is_local(root):
        yield from _walk_local(root, ())
        return
    fs, path = storage.filesystem(root)
    if is_web(root):
        info = retried(lambda: fs.info(path), root)
        yield root, info["size"] or len(storage.read_bytes(root)), _stamp(info)
    else:
        yield from _entries(fs, retried(lambda: fs.find(path, detail=True), root))


def _entries(fs: Any, listed: dict[str, dict[str, Any]]) -> Iterator[Entry]:
    for name, info in listed.items():
        if info["type"] == "file" and not name.endswith("/"):
            yield fs.unstrip_protocol(name), info["size"], _stamp(info)


def _walk_local(path: str, parents: tuple[str, ...]) -> Iterator[Entry]:
    """fsspec's own walk does not follow links to folders, and is several times slower."""
    if not os.path.isdir(path):
        yield _describe(path)
    elif (real := os.path.realpath(path)) not in parents:
        for entry in list(os.scandir(path)):
            if not is_litter(entry.name):
                yield from _walk_local(entry.path, (*parents, real)) if entry.is_dir() else [_describe(entry.path)]


def _describe(path: str) -> Entry:
    try:
        status = os.stat(path)
    except FileNotFoundError:
        status = os.lstat(path)  # a broken link is listed, then skipped
    return path, status.st_size, f"{status.st_size}-{status.st_mtime_ns}"


def _stamp(info: dict[str, Any]) -> str:
    version = next((info[name] for name in ("ETag", "etag", "mtime", "LastModified", "created") if name in info), "")
    return f"{info['size']}-{version}"
