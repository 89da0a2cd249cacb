"""Runs functions that need only CPUs as the tasks of a Ray Data job."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import pyarrow as pa
import ray.data
import torch
from ray import cloudpickle

from sst_ray.runtime.base import T
from sst_ray.runtime.decoding import DECODE_CPUS, quiet_ray_data, unwrapped_errors


def on_all_cores(functions: Sequence[Callable[[], T]], cores: int) -> Iterator[T]:
    """The results in order. What the functions share is stored once, and only a few results are held at a time."""
    quiet_ray_data()
    dataset = ray.data.from_blocks([pa.table({"number": [number]}) for number in range(len(functions))]).map_batches(
        partial(_run, functions=ray.put(functions)),
        batch_size=None,
        batch_format="pyarrow",
        num_cpus=DECODE_CPUS,  # there is room for these beside idle training workers
        compute=ray.data.TaskPoolStrategy(size=cores),
    )
    dataset.context.execution_options.preserve_order = True
    with unwrapped_errors():
        for block in dataset.iter_batches(batch_size=None, batch_format="pyarrow", prefetch_batches=0):
            yield from (cloudpickle.loads(result.as_buffer()) for result in block["result"])


def _run(block: pa.Table, functions: Any) -> pa.Table:
    torch.set_num_threads(1)
    results = [cloudpickle.dumps(ray.get(functions)[number]()) for number in block["number"].to_pylist()]
    return pa.table({"result": pa.array(results, pa.large_binary())})
