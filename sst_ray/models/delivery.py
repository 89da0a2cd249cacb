"""Replaces a run's `model/` together with the files that describe it, all or nothing, on any filesystem.

The new files are first written to `model/` with a prefix, the description last. From then on they are the run's
files, and readers look for them there until each has been moved to its place.
"""

import os

from sst_ray import storage
from sst_ray.retries import retried

WEIGHTS, DESCRIPTION = "model.safetensors", "model.json"
_NEXT = "sst-ray-next."  # a name that no file of the user's has


def replace_model(run: str, weights: bytes, description: bytes, beside: dict[str, bytes]) -> None:
    """`beside` are files of the run folder itself. After a failure, `settle` tidies up."""
    settle(run)
    for name, content in {WEIGHTS: weights, **beside, DESCRIPTION: description}.items():
        storage.write_bytes(f"{run}/model/{_NEXT}{name}", content)
    settle(run)


def settle(run: str) -> None:
    """Completes a replacement whose files were all written, and discards any other."""
    folder = f"{run}/model"
    present = storage.names_in(folder)
    names = [name.removeprefix(_NEXT) for name in present if name.startswith(_NEXT)]
    for name in sorted(names, key=lambda name: (name == DESCRIPTION, name == WEIGHTS)):
        if DESCRIPTION in names:
            _move(f"{folder}/{_NEXT}{name}", f"{folder if name in (WEIGHTS, DESCRIPTION) else run}/{name}")
        else:
            storage.remove(f"{folder}/{_NEXT}{name}")
    for name in present:
        if name.startswith(f".{_NEXT}"):  # half written when its process was killed
            storage.remove(f"{folder}/{name}")


def model_file(folder: str, name: str) -> str:
    """Where a model folder's weights or description are to be read."""
    return _not_yet_moved(folder, name) or f"{folder}/{name}"


def run_file(run: str, name: str) -> str:
    """Where a file that describes the run's model is to be read."""
    return _not_yet_moved(f"{run}/model", name) or f"{run}/{name}"


def _not_yet_moved(folder: str, name: str) -> str | None:
    url = f"{folder}/{_NEXT}{name}"
    return url if storage.exists(f"{folder}/{_NEXT}{DESCRIPTION}") and storage.exists(url) else None


def _move(source: str, target: str) -> None:
    if storage.is_local(source):
        os.replace(source, target)
    else:
        (fs, path), (_, new_path) = storage.filesystem(source), storage.filesystem(target)
        retried(lambda: fs.cp_file(path, new_path), target)
        storage.remove(source)
