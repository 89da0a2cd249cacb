"""The state of a stage in mid-training, as one file that is replaced whole."""

import safetensors.torch
import torch

from sst_ray import storage
from sst_ray.engine.pace import Pace
from sst_ray.models.store import tensors_to_bytes


def snapshot(module: torch.nn.Module, optimizer: torch.optim.Optimizer, pace: Pace) -> bytes:
    tensors = {f"module/{name}": value for name, value in module.state_dict().items()}
    for number, state in optimizer.state_dict()["state"].items():
        tensors |= {f"optimizer/{number}/{name}": value for name, value in state.items() if value is not None}
    tensors["pace"] = torch.tensor([pace.step, pace.done], dtype=torch.float64)
    return tensors_to_bytes(tensors)


def restore(url: str, module: torch.nn.Module, optimizer: torch.optim.Optimizer, pace: Pace) -> None:
    if not storage.exists(url):
        return
    tensors = safetensors.torch.load(storage.read_bytes(url))
    step, pace.done = tensors.pop("pace").tolist()
    pace.step = int(step)
    module.load_state_dict({name: tensors.pop(f"module/{name}") for name in module.state_dict()})
    saved = optimizer.state_dict()
    parameters = [parameter for group in optimizer.param_groups for parameter in group["params"]]
    for path, value in tensors.items():
        _, number, name = path.split("/")
        parameter = parameters[int(number)]
        if value.shape == parameter.shape:  # fused optimizers need the state in the parameter's memory layout
            value = torch.empty_like(parameter).copy_(value)
        saved["state"].setdefault(int(number), {})[name] = value
    optimizer.load_state_dict(saved)
