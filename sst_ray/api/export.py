"""`export`: a stored model as one file that needs no sst-ray."""

import os

from sst_ray import storage
from sst_ray.errors import InputError
from sst_ray.models.export_onnx import onnx_bytes
from sst_ray.models.export_timm import timm_bytes
from sst_ray.models.store import DESCRIPTION, WEIGHTS, find_model, load_model

_FORMATS = {"onnx": (".onnx", onnx_bytes), "timm": (".safetensors", timm_bytes)}
_KNOWN_ENDINGS = (".onnx", ".safetensors", ".pt", ".pth")


def export(model: str | os.PathLike[str], format: str, out: str | os.PathLike[str]) -> str:
    """Writes the model as "onnx" or "timm", once that form has given the model's own scores. Returns where."""
    if format not in _FORMATS:
        raise InputError(f"--format {format} is unknown. Give {' or '.join(_FORMATS)}.")
    folder, target, (ending, convert) = find_model(model), storage.absolute(out), _FORMATS[format]
    parent, _, name = target.rpartition("/")
    if name in (WEIGHTS, DESCRIPTION) and storage.exists(f"{parent}/{DESCRIPTION}"):
        raise InputError(f"--out {target} is part of a stored model, and would be replaced. Name another file.")
    if name.endswith(_KNOWN_ENDINGS) and not name.endswith(ending):
        raise InputError(f"--out {target} has the ending of another format. End it with {ending}.")
    if os.path.isdir(target):
        raise InputError(f"--out {target} is a folder. Name a file, such as {target}/exported{ending}.")
    content = convert(load_model(folder))
    with storage.writing(target):
        storage.write_bytes(target, content)
    return target
