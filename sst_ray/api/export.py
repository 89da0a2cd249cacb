"""`export`: a stored model as one file that needs no sst-ray."""

import os

from sst_ray import storage
from sst_ray.api.own_files import check_replaceable, write_own
from sst_ray.errors import InputError
from sst_ray.models.delivery import DESCRIPTION, WEIGHTS
from sst_ray.models.export_onnx import onnx_bytes
from sst_ray.models.export_timm import timm_bytes
from sst_ray.models.store import find_model, load_model
from sst_ray.tasks.image_task import ImageTask

_FORMATS = {"onnx": (".onnx", onnx_bytes), "timm": (".safetensors", timm_bytes)}
_KNOWN_ENDINGS = (".onnx", ".safetensors", ".pt", ".pth")


def export(model: str | os.PathLike[str], format: str, out: str | os.PathLike[str], overwrite: bool = False) -> str:
    """Writes the model as "onnx" or "timm", once that form has given the model's own scores. Returns where.

    Without `overwrite`, it replaces only a file that it wrote itself.
    """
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
    with storage.writing(target):
        check_replaceable(target, overwrite)
    classifier = load_model(folder)
    content = convert(classifier, ImageTask.of(classifier.description).scores)
    with storage.writing(target):
        write_own(target, content, overwrite)
    return target
