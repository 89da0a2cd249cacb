"""Whole files on any fsspec filesystem, written so that a reader never sees half of one. Requests are retried."""

import contextlib
import errno
import json
import os
import tempfile
import uuid
from collections.abc import Iterable, Iterator
from functools import cache, partial
from typing import Any, BinaryIO
from urllib.parse import urlsplit

import fsspec
import pyarrow as pa
import pyarrow.parquet as pq
import xxhash

from sst_ray.errors import InputError, StorageError
from sst_ray.retries import briefly, retried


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
        unsigned = {"anon": True} if url.startswith("s3://") and not _has_aws_credentials() else {}
        return fsspec.url_to_fs(url, use_listings_cache=False, **unsigned)
    except (ImportError, ValueError) as error:
        raise InputError(f"{url}: {error}. Check the address, or install the package for its protocol.") from error


@cache
def _has_aws_credentials() -> bool:
    """Without any, a public bucket can still be read."""
    import botocore.session

    return bool(fsspec.config.conf.get("s3") or botocore.session.get_session().get_credentials())


def exists(url: str) -> bool:
    if is_local(url):
        return os.path.exists(url)
    fs, path = filesystem(url)
    try:
        return bool(retried(lambda: fs.info(path), url))  # fsspec's `exists` takes a store that is down for a no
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
    fs, path = filesystem(url)
    with contextlib.suppress(FileNotFoundError):
        retried(lambda: fs.rm(path if is_local(url) and fs.isdir(path) else [path], recursive=True), url)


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
    write_bytes(url, json.dumps(content, indent=1, ensure_ascii=False, allow_nan=False).encode())


def read_table(url: str, columns: list[str] | None = None) -> pa.Table:
    return pa.concat_tables(read_row_groups(url, columns))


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
