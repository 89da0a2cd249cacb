"""A model as a folder: safetensors weights beside a JSON description."""

import os

import pydantic
import safetensors.torch
import torch

from sst_ray import storage
from sst_ray.errors import InputError
from sst_ray.models.classifier import Classifier
from sst_ray.models.delivery import DESCRIPTION, WEIGHTS, model_file
from sst_ray.models.dense import dense_network
from sst_ray.models.description import Description
from sst_ray.models.network import Network, make_backbone


def tensors_to_bytes(tensors: dict[str, torch.Tensor], notes: dict[str, str] | None = None) -> bytes:
    return safetensors.torch.save({name: value.detach().cpu().contiguous() for name, value in tensors.items()}, notes)


def save_model(model: Network, folder: str) -> None:
    storage.write_bytes(f"{folder}/{WEIGHTS}", tensors_to_bytes(model.state_dict()))
    storage.write_json(f"{folder}/{DESCRIPTION}", model.description.model_dump())


def copy_model(source: str, target: str) -> None:
    """To a new folder. `delivery.replace_model` takes the place of a model that is in use."""
    for name in (WEIGHTS, DESCRIPTION):
        storage.write_bytes(f"{target}/{name}", storage.read_bytes(model_file(source, name)))


def find_model(location: str | os.PathLike[str]) -> str:
    """The model folder that a MODEL argument means."""
    url = storage.absolute(location)
    for folder in (url, f"{url}/model"):
        if storage.exists(model_file(folder, DESCRIPTION)):
            return folder
    raise InputError(f"{url} holds no model ({DESCRIPTION} is missing). Give a run folder or the model/ folder in one.")


def load_description(folder: str) -> Description:
    try:
        return Description.model_validate_json(storage.read_bytes(model_file(folder, DESCRIPTION)))
    except pydantic.ValidationError as error:
        problem = error.errors()[0]
        raise InputError(
            f"{folder}/{DESCRIPTION} is damaged or from a later version ({problem['loc']}: {problem['msg']}). "
            "Copy it again or upgrade sst-ray."
        ) from error


def model_folder(store: str, key: str) -> str:
    """Models are named by the key of the stage that made them."""
    return f"{store}/{key}/model"


def assemble(description: Description, backbone: torch.nn.Module) -> Network:
    return (dense_network if description.is_dense else Classifier)(description, backbone)


def load_model(folder: str) -> Classifier:
    model = load_network(folder)
    if not isinstance(model, Classifier):
        raise InputError(f"{folder} was trained with --task {model.description.task}, and this needs a classifier.")
    return model


def load_network(folder: str) -> Network:
    description = load_description(folder)
    try:
        weights = safetensors.torch.load(storage.read_bytes(model_file(folder, WEIGHTS)))
    except (FileNotFoundError, safetensors.SafetensorError) as error:
        raise InputError(f"{folder}/{WEIGHTS} is missing or damaged ({error}). Copy it again.") from error
    model = assemble(description, make_backbone(description))
    model.load_state_dict(weights)
    return model.eval()
