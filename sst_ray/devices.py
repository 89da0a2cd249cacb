"""What this process computes on, and in which precision."""

import contextlib
import ctypes
import functools
import gc
import os
import platform
import sys
from collections.abc import Callable, Iterator
from typing import Literal, get_args

import numpy as np
import torch

from sst_ray.errors import InputError, RunError

Precision = Literal["auto", "fp32", "bf16", "fp16"]
_DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}
_cpu_stands_in_for_gpu = False


def check_precision(precision: str) -> None:
    if precision not in get_args(Precision):
        raise InputError(f"The precision {precision!r} is unknown. Give one of {', '.join(get_args(Precision))}.")


def best_device() -> torch.device:
    if torch.cuda.is_available():
        return torch.device("cuda", torch.cuda.current_device())
    return torch.device("mps" if torch.backends.mps.is_available() else "cpu")


def use_assigned_gpu(backend: str) -> None:
    """Called by a process that Ray gave a GPU. Only with the backend gloo may its CPU stand in."""
    global _cpu_stands_in_for_gpu
    _cpu_stands_in_for_gpu = backend == "gloo" and not torch.cuda.is_available()
    if _cpu_stands_in_for_gpu:
        return
    try:
        torch.ones(1, device="cuda").add(1).item()  # a visible GPU may still be one that torch has no kernels for
    except (AssertionError, RuntimeError) as error:
        raise RunError(
            f"Ray gave a GPU on the node {platform.node()}, but torch {torch.__version__} cannot use it: "
            f"{str(error).strip().splitlines()[0].rstrip('.')}. Mend that node's driver or torch, "
            "or compute on its CPU with --set backend=gloo."
        ) from None


def has_gpu() -> bool:
    return _cpu_stands_in_for_gpu or best_device().type == "cuda"


def compute_dtype(device: torch.device, precision: Precision = "auto") -> torch.dtype:
    """Half precision only where the hardware has instructions for it: emulated, it is slower than fp32."""
    if precision != "auto":
        return _DTYPES[precision]
    if device.type == "cuda":
        return torch.bfloat16 if torch.cuda.is_bf16_supported(including_emulation=False) else torch.float16
    if device.type == "cpu" and torch.cpu._is_avx512_bf16_supported():
        return torch.bfloat16
    return torch.float32


def moved(array: np.ndarray, device: torch.device) -> torch.Tensor:
    """To a GPU, the copy goes from pinned memory on a stream of its own, while earlier work is still computed."""
    tensor = torch.from_numpy(np.require(array, requirements=["C", "W"]))
    if device.type != "cuda":
        return tensor.to(device)
    computing, copying = torch.cuda.current_stream(device), _copy_stream(device)
    with torch.cuda.stream(copying):
        tensor = tensor.pin_memory().to(device, non_blocking=True)
    computing.wait_stream(copying)
    tensor.record_stream(computing)
    return tensor


@functools.cache
def _copy_stream(device: torch.device) -> torch.cuda.Stream:
    return torch.cuda.Stream(device)


@contextlib.contextmanager
def reserved(share: float) -> Iterator[None]:
    """Keeps a share of a GPU's memory from the block."""
    device = best_device()
    total = torch.cuda.get_device_properties(device).total_memory if device.type == "cuda" else 0
    held = torch.empty(int(share * total), dtype=torch.uint8, device=device)
    yield
    del held


def free_memory() -> None:
    gc.collect()
    torch.cuda.empty_cache()


def core_claimer(threads: int) -> Callable[[], None]:
    """What each of a pool's threads calls to get a core of its own, if there is exactly one thread per core.

    Left alone, the scheduler can keep two busy threads on one core while another is idle.
    """
    if sys.platform != "linux" or len(os.sched_getaffinity(0)) != threads:
        return lambda: None
    cores = list(os.sched_getaffinity(0))
    return lambda: os.sched_setaffinity(0, {cores.pop()})


def keep_freed_memory() -> None:
    """By default glibc returns each freed activation to the kernel, and the next batch pays to fault it in again."""
    if platform.libc_ver()[0] == "glibc":
        trim_threshold, mmap_threshold = -1, -3
        libc = ctypes.CDLL(None)
        libc.mallopt(trim_threshold, 1 << 30)
        libc.mallopt(mmap_threshold, 1 << 28)
