"""The state of a stage in mid-training, as one file that is replaced whole."""

import time
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Self

import safetensors.torch
import torch

from sst_ray import storage
from sst_ray.engine.training_progress import TrainingProgress
from sst_ray.models.store import tensors_to_bytes


class Writer:
    """Writes checkpoints from another thread, one at a time. Leaving its block waits for the last."""

    def __init__(self, url: str, every_seconds: float) -> None:
        self.written_step: int | None = None
        self._url, self._every_seconds, self._saved = url, every_seconds, time.time()
        self._thread = ThreadPoolExecutor(1)
        self._writing: Future[None] | None = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, error_type: object, *_: object) -> None:
        self._thread.shutdown()
        if self._writing and not error_type:
            self._writing.result()

    def is_due(self) -> bool:
        return time.time() - self._saved > self._every_seconds

    def save(self, module: torch.nn.Module, optimizer: torch.optim.Optimizer, progress: TrainingProgress) -> None:
        if self._writing:
            self._writing.result()
        self._writing = self._thread.submit(self._write, snapshot(module, optimizer, progress), progress.step)
        self._saved = time.time()

    def _write(self, content: bytes, step: int) -> None:
        storage.write_bytes(self._url, content)
        self.written_step = step


def snapshot(module: torch.nn.Module, optimizer: torch.optim.Optimizer, progress: TrainingProgress) -> bytes:
    tensors = {f"module/{name}": value for name, value in module.state_dict().items()}
    for number, state in optimizer.state_dict()["state"].items():
        tensors |= {f"optimizer/{number}/{name}": value for name, value in state.items() if value is not None}
    tensors["pace"] = torch.tensor([progress.step, progress.done], dtype=torch.float64)
    return tensors_to_bytes(tensors)


def restore(url: str, module: torch.nn.Module, optimizer: torch.optim.Optimizer, progress: TrainingProgress) -> None:
    if not storage.exists(url):
        return
    tensors = safetensors.torch.load(storage.read_bytes(url))
    step, progress.done = tensors.pop("pace").tolist()
    progress.step = int(step)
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
