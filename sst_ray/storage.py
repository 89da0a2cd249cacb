"""Whole files on any fsspec filesystem, written so that a reader never sees half of one."""

import contextlib
import json
import os
import uuid
from collections.abc import Iterator
from typing import Any
from urllib.parse import urlsplit

import fsspec
import pyarrow as pa
import pyarrow.parquet as pq
import xxhash

from sst_ray.errors import InputError


def is_local(url: str) -> bool:
    return "://" not in url


def absolute(location: str | os.PathLike[str]) -> str:
    """The form of a user's path or URL that means the same in every process."""
    url = os.fspath(location).removeprefix("file://")
    if is_local(url):
        return os.path.abspath(os.path.expanduser(url))
    parts = urlsplit(url)
    if parts.password is not None:
        raise InputError(
            f"The {parts.scheme}:// address holds a password, which would be written to the run folder. "
            "Remove it and give credentials through the environment."
        )
    return url.rstrip("/")


def filesystem(url: str) -> tuple[fsspec.AbstractFileSystem, str]:
    if is_local(url):
        return fsspec.filesystem("file"), url  # not parsed: `::` and the like are legal in a file name
    try:
        # Other processes write to the same folders, so a remembered listing would be stale.
        return fsspec.url_to_fs(url, use_listings_cache=False)
    except (ImportError, ValueError) as error:
        raise InputError(f"{url}: {error}. Check the address, or install the package for its protocol.") from error


def exists(url: str) -> bool:
    fs, path = filesystem(url)
    return bool(fs.exists(path))


def names_in(url: str) -> list[str]:
    """The sorted names in a folder, and none if it is missing."""
    fs, path = filesystem(url)
    try:
        return sorted(entry.rstrip("/").rpartition("/")[2] for entry in fs.ls(path, detail=False))
    except FileNotFoundError:
        return []


def remove(url: str) -> None:
    fs, path = filesystem(url)
    if fs.exists(path):
        fs.rm(path if is_local(url) and fs.isdir(path) else [path], recursive=True)


def read_bytes(url: str) -> bytes:
    fs, path = filesystem(url)
    return bytes(fs.cat_file(path))


def write_bytes(url: str, content: bytes) -> None:
    fs, path = filesystem(url)
    if not is_local(url):
        fs.pipe_file(path, content)  # an object appears whole or not at all
        return
    folder, name = os.path.split(path)
    os.makedirs(folder, exist_ok=True)
    partial = os.path.join(folder, f".{name}.{uuid.uuid4().hex[:8]}")
    try:
        with open(partial, "wb") as file:
            file.write(content)
        os.replace(partial, path)
    finally:
        if os.path.exists(partial):
            os.unlink(partial)


@contextlib.contextmanager
def writing(out: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise InputError(f"--out {out} cannot be written: {error}. Name a folder that you can write to.") from error


def refuse_inside(out: str, source: str) -> None:
    if f"{out}/".startswith(f"{source}/"):
        raise InputError(f"--out {out} is inside the source {source}, and would be read as data. Put it elsewhere.")


def read_json(url: str) -> Any:
    """The file's content, or None if there is no such file."""
    try:
        return json.loads(read_bytes(url))
    except (FileNotFoundError, NotADirectoryError):
        return None


def write_json(url: str, content: Any) -> None:
    write_bytes(url, json.dumps(content, indent=1, ensure_ascii=False, allow_nan=False).encode())


def read_table(url: str, columns: list[str] | None = None) -> pa.Table:
    fs, path = filesystem(url)
    with fs.open(path) as file:
        return pq.ParquetFile(file).read(columns)


def write_table(url: str, table: pa.Table) -> None:
    sink = pa.BufferOutputStream()
    pq.write_table(table, sink)
    write_bytes(url, sink.getvalue().to_pybytes())


def digest(content: Any) -> str:
    """A short name for anything that JSON can hold."""
    return digest_bytes(json.dumps(content, sort_keys=True).encode())


def digest_bytes(content: bytes) -> str:
    return xxhash.xxh3_64_hexdigest(content)
