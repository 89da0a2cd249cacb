"""Whole files on any fsspec filesystem, written so that a reader never sees half of one. Requests are retried."""

import contextlib
import errno
import glob
import json
import os
import tempfile
import uuid
from collections.abc import Iterable, Iterator
from functools import partial
from typing import Any, BinaryIO

import fsspec
import pyarrow as pa
import pyarrow.parquet as pq
import xxhash

from sst_ray.errors import InputError, StorageError
from sst_ray.retries import answer_seconds, briefly, retried
from sst_ray.stores import addresses

_S3 = ("s3://", "s3a://")


def is_local(url: str) -> bool:
    return "://" not in url


def absolute(location: str | os.PathLike[str]) -> str:
    """The form of a user's path or URL that means the same in every process, and holds no secret."""
    url = os.fspath(location).removeprefix("file://")
    if is_local(url):
        return os.path.abspath(os.path.expanduser(url))
    return addresses.without_secret(url).rstrip("/")


def filesystem(url: str) -> tuple[fsspec.AbstractFileSystem, str]:
    """Other processes write to the same folders, so it remembers no listing.

    fsspec's `rm`, `cat`, `get`, `put`, `copy` and `mv` expand globs in a path. Use this module's functions instead.
    """
    # fsspec does not parse these three kinds, as `::` and the like are legal in their names.
    if is_local(url):
        return fsspec.filesystem("file"), url
    if url.startswith(_S3):
        from sst_ray.stores.s3 import S3

        return S3(use_listings_cache=False), url.partition("://")[2].rstrip("/")
    if addresses.is_web(url):
        from sst_ray.stores.web import Web

        return Web(), url
    try:
        return fsspec.url_to_fs(url, use_listings_cache=False)
    except (ImportError, ValueError) as error:
        raise InputError(f"{url}: {error}. Check the address, or install the package for its protocol.") from error


def exists(url: str) -> bool:
    if is_local(url):
        return os.path.exists(url)
    fs, path = filesystem(url)
    limit = {"timeout": answer_seconds()} if fs.async_impl and not url.startswith(_S3) else {}  # S3 sets its own
    try:  # fsspec's `exists` takes a store that is down for a no
        return bool(retried(lambda: fs.info(path, **limit), url))
    except FileNotFoundError:
        return False


def names_in(url: str) -> list[str]:
    """The sorted names in a folder, and none if it is missing."""
    fs, path = filesystem(url)
    try:
        return sorted(entry.rstrip("/").rpartition("/")[2] for entry in retried(lambda: fs.ls(path, detail=False), url))
    except FileNotFoundError:
        return []


def remove(url: str) -> None:
    """A file, or a folder with all that it holds."""
    fs, path = filesystem(url)
    with contextlib.suppress(FileNotFoundError):
        if is_local(url) or url.startswith(_S3) or not glob.has_magic(path):
            retried(lambda: fs.rm([path], recursive=True), url)
        else:  # `rm` would take `exp[1]` for a glob that matches `exp1`
            for file in retried(lambda: fs.find(path), url):
                retried(partial(fs.rm_file, file), url)


def read_bytes(url: str) -> bytes:
    fs, path = filesystem(url)
    return bytes(retried(lambda: fs.cat_file(path), url))


def write_bytes(url: str, content: bytes) -> None:
    if is_local(url):
        with _new_file(url) as file:
            file.write(content)
    else:
        fs, path = filesystem(url)
        retried(lambda: fs.pipe_file(path, content), url)  # an object appears whole or not at all


def create(url: str, content: bytes) -> bool:
    """Writes a small object unless there is one. Of callers that race, each with its own content, one gets True."""
    fs, path = filesystem(url)

    def attempt() -> bool:
        try:
            fs.pipe_file(path, content, mode="create")
        except OSError as refusal:  # stores word it differently, and the object may be ours, with its answer lost
            try:
                return bool(fs.cat_file(path) == content)
            except FileNotFoundError:
                raise refusal from None
        return True

    return retried(attempt, url)


@contextlib.contextmanager
def _new_file(url: str) -> Iterator[BinaryIO]:
    """A local file that takes the place of `url` once it is complete."""
    folder, name = os.path.split(url) if is_local(url) else (tempfile.gettempdir(), "sst-ray")
    unfinished = os.path.join(folder, f".{name}.{uuid.uuid4().hex[:8]}")
    try:
        os.makedirs(folder, exist_ok=True)
        with open(unfinished, "wb") as file:
            yield file
        if is_local(url):
            os.replace(unfinished, url)
        else:
            fs, path = filesystem(url)
            retried(lambda: fs.put_file(unfinished, path), url)
    except OSError as error:
        if error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
            raise StorageError(f"there is no room to write to {folder} ({error.strerror})") from error
        raise
    finally:
        if os.path.exists(unfinished):
            os.unlink(unfinished)


def remove_partial_files(folder: str) -> None:
    """Those that a killed process left of files that it was writing."""
    for name in names_in(folder):
        if name.startswith("."):
            remove(f"{folder}/{name}")


@contextlib.contextmanager
def reading(location: str) -> Iterator[None]:
    """Turns a failure to read what the user has named into an InputError."""
    try:
        yield
    except Exception as error:
        if not (isinstance(error, OSError) or "Credential" in type(error).__name__):
            raise
        cause = str(error) or type(error).__name__
        raise InputError(f"{location} cannot be read: {cause}. Check the address and your access to it.") from error


def exists_or_refuse(url: str) -> bool:
    """As the first request to a store: one that cannot be reached is refused in seconds, and not after minutes."""
    with reading(url), briefly():
        return exists(url)


@contextlib.contextmanager
def writing(out: str) -> Iterator[None]:
    """Around the work that ends in `out`. A store that does not answer is refused before that work begins."""
    try:
        with briefly(), contextlib.suppress(PermissionError):  # some places can be written but not read
            exists(out)
        yield
    except OSError as error:
        raise InputError(f"--out {out} cannot be written: {error}. Name a place that you can write to.") from error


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
    write_bytes(url, json_bytes(content))


def json_bytes(content: Any) -> bytes:
    return json.dumps(content, indent=1, ensure_ascii=False, allow_nan=False).encode()


def read_table(url: str, columns: list[str] | None = None) -> pa.Table:
    return pa.concat_tables(read_row_groups(url, columns))


def parquet_files(url: str) -> list[str]:
    """Of a table that is one file or a folder of them."""
    name = url.rpartition("/")[2]
    inside = [each for each in names_in(url) if each.endswith(".parquet")]
    return [url] if inside == [name] else [f"{url}/{each}" for each in inside]


def read_row_groups(url: str, columns: list[str] | None = None) -> Iterator[pa.Table]:
    fs, path = filesystem(url)
    with retried(lambda: fs.open(path), url) as file:
        parquet = retried(lambda: pq.ParquetFile(file), url)
        for group in range(parquet.num_row_groups):
            yield retried(partial(parquet.read_row_group, group, columns, use_threads=False), url)


def write_table(url: str, table: pa.Table) -> None:
    write_row_groups(url, [table])


def write_row_groups(url: str, tables: Iterable[pa.Table]) -> None:
    with _new_file(url) as file, contextlib.ExitStack() as stack:
        writer = None
        for table in tables:
            writer = writer or stack.enter_context(pq.ParquetWriter(file, table.schema))
            writer.write_table(table)


def digest(content: Any) -> str:
    """A short name for anything that JSON can hold."""
    return digest_bytes(json.dumps(content, sort_keys=True).encode())


def digest_bytes(content: bytes) -> str:
    return xxhash.xxh3_64_hexdigest(content)
