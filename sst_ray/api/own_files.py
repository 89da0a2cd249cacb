"""Output files that replace only what sst-ray wrote and nobody has changed since.

A CSV file has no place for a mark, so each file's digest is kept in a hidden file beside it.
"""

import os

from sst_ray import storage
from sst_ray.data.sources.files import find_files
from sst_ray.errors import InputError

REMEDY = "Name another place, or add --overwrite."


def check_replaceable(target: str, overwrite: bool) -> None:
    if os.path.isdir(target):
        raise InputError(f"--out {target} is a folder. Name a file.")
    try:
        if overwrite or not storage.exists(target) or not any(file.size for file in find_files(target)):
            return
    except PermissionError as error:  # some places can be written but not read
        raise InputError(f"--out {target} cannot be checked for a file of yours: {error}. {REMEDY}") from error
    if not storage.exists(_digest_url(target)):
        raise InputError(f"--out {target} is not known as sst-ray's own, and would be replaced. {REMEDY}")
    if storage.read_bytes(_digest_url(target)) != _digest(storage.read_bytes(target)):
        raise InputError(f"--out {target} has been changed since sst-ray wrote it, and would be replaced. {REMEDY}")


def write_own(target: str, content: bytes, overwrite: bool) -> None:
    check_replaceable(target, overwrite)  # again, as the work may have taken hours
    storage.write_bytes(target, content)
    storage.write_bytes(_digest_url(target), _digest(content))


def _digest(content: bytes) -> bytes:
    return storage.digest_bytes(content).encode()


def _digest_url(target: str) -> str:
    folder, _, name = target.rpartition("/")
    return f"{folder}/.{name}.sst-ray"
