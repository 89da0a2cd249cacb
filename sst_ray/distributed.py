"""Collectives that also work with one process."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch.overrides import TorchFunctionMode

T = TypeVar("T")
_alone = False


def rank() -> int:
    return dist.get_rank() if dist.is_initialized() and not _alone else 0


def world() -> int:
    return dist.get_world_size() if dist.is_initialized() and not _alone else 1


@contextlib.contextmanager
def alone() -> Iterator[None]:
    """Inside this, the worker acts as if it were the only one."""
    global _alone
    before, _alone = _alone, True
    try:
        yield
    finally:
        _alone = before


def share(count: int) -> slice:
    """This worker's part of `count` things. The parts cover all of them once."""
    return slice(count * rank() // world(), count * (rank() + 1) // world())


def gather(value: T) -> list[T]:
    """Every worker's value, on every worker."""
    values = [value] * world()
    if world() > 1:
        dist.all_gather_object(values, value)
    return values


def total(tensor: torch.Tensor) -> torch.Tensor:
    """The sum over all workers, which gradients flow through."""
    return _Total.apply(tensor) if world() > 1 else tensor


def everyones(rows: torch.Tensor) -> torch.Tensor:
    """All workers' rows in the order of the workers, which gradients flow through."""
    if world() == 1:
        return rows
    counts = gather(len(rows))
    before, after = (rows.new_zeros(sum(part), *rows.shape[1:]) for part in (counts[: rank()], counts[rank() + 1 :]))
    return total(torch.cat([before, rows, after]))


class _Total(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tensor: torch.Tensor) -> torch.Tensor:
        summed = tensor.clone(memory_format=torch.contiguous_format)
        dist.all_reduce(summed)
        return summed

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> torch.Tensor:  # type: ignore[override]
        return total(gradient)


def batch_norm_scope(device: torch.device) -> contextlib.AbstractContextManager[object]:
    """What a forward pass needs so that BatchNorm sees all workers' images."""
    return GlobalBatchNorm() if world() > 1 and not has_sync_batch_norm(device) else contextlib.nullcontext()


def has_sync_batch_norm(device: torch.device) -> bool:
    return world() > 1 and device.type == "cuda"


class GlobalBatchNorm(TorchFunctionMode):
    """Inside this, BatchNorm sees all workers' images. torch's own SyncBatchNorm runs on GPUs only."""

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func is F.batch_norm and kwargs["training"]:
            return _global_batch_norm(*args, **kwargs)
        return func(*args, **kwargs)


def _global_batch_norm(
    values: torch.Tensor,
    running_mean: torch.Tensor | None,
    running_var: torch.Tensor | None,
    weight: torch.Tensor | None,
    bias: torch.Tensor | None,
    training: bool,
    momentum: float,
    eps: float,
) -> torch.Tensor:
    last = values.movedim(1, -1).to(torch.promote_types(values.dtype, torch.float32))
    axes = tuple(range(last.ndim - 1))
    sums = total(torch.cat([last.sum(axes), last.new_tensor([last[..., 0].numel()])]))
    count = sums[-1].detach()
    mean = sums[:-1] / count
    centred = last - mean
    variance = total(centred.square().sum(axes)) / count
    if running_mean is not None and running_var is not None:
        running_mean.lerp_(mean.detach(), momentum)
        running_var.lerp_(variance.detach() * count / (count - 1), momentum)
    result = centred * torch.rsqrt(variance + eps)
    if weight is not None and bias is not None:
        result = result * weight + bias
    return result.movedim(-1, 1).to(values.dtype)
