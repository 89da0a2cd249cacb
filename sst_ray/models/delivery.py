"""Replaces a run's `model/` together with the files that describe it, all or nothing, on any filesystem.

The new files are first written to `model/` with a prefix, and then a marker names that prefix. From then on they are
the run's files, and readers look for them there until each has been moved to its place.
"""

import os
import uuid

from sst_ray import storage
from sst_ray.retries import retried

WEIGHTS, DESCRIPTION = "model.safetensors", "model.json"
_NEXT = "sst-ray-next."  # a name that no file of the user's has
_MARKER = f"{_NEXT}json"


def replace_model(run: str, weights: bytes, description: bytes, beside: dict[str, bytes]) -> None:
    """`beside` are files of the run folder itself. After a failure, `settle` tidies up."""
    settle(run)
    # A store may still carry out a write that timed out, so no name is used twice.
    prefix = f"{_NEXT}{uuid.uuid4().hex[:8]}."
    for name, content in {WEIGHTS: weights, DESCRIPTION: description, **beside}.items():
        storage.write_bytes(f"{run}/model/{prefix}{name}", content)
    storage.write_json(f"{run}/model/{_MARKER}", prefix)
    settle(run)


def settle(run: str) -> None:
    """Completes a replacement whose files were all written, and discards any other."""
    folder = f"{run}/model"
    present = storage.names_in(folder)
    prefix = storage.read_json(f"{folder}/{_MARKER}") if _MARKER in present else None
    for name in sorted(present, key=lambda name: name == _MARKER):
        if prefix and name.startswith(prefix):
            own = name.removeprefix(prefix)
            _move(f"{folder}/{name}", f"{folder if own in (WEIGHTS, DESCRIPTION) else run}/{own}")
        elif name.removeprefix(".").startswith(_NEXT):  # with a dot, it was half written when its process was killed
            storage.remove(f"{folder}/{name}")


def model_file(folder: str, name: str) -> str:
    """Where a model folder's weights or description are to be read."""
    return _not_yet_moved(folder, name) or f"{folder}/{name}"


def run_file(run: str, name: str) -> str:
    """Where a file that describes the run's model is to be read."""
    return _not_yet_moved(f"{run}/model", name) or f"{run}/{name}"


def _not_yet_moved(folder: str, name: str) -> str | None:
    prefix = storage.exists(f"{folder}/{_MARKER}") and storage.read_json(f"{folder}/{_MARKER}")
    return f"{folder}/{prefix}{name}" if prefix and storage.exists(f"{folder}/{prefix}{name}") else None


def _move(source: str, target: str) -> None:
    if storage.is_local(source):
        os.replace(source, target)
    else:
        (fs, path), (_, new_path) = storage.filesystem(source), storage.filesystem(target)
        retried(lambda: fs.cp_file(path, new_path), target)
        storage.remove(source)
