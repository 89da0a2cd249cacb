"""Runs work on files that needs no model, such as indexing and packing, as Ray tasks."""

from collections.abc import Callable, Iterator
from typing import Any

from sst_ray.runtime.cluster import connect, node_resources
from sst_ray.runtime.layout import cores_of
from sst_ray.runtime.shared_paths import refuse_unshared


def run_file_tasks(
    calls: list[Callable[[], int]],
    address: str | None,
    folder: str,
    show: Callable[[float, int], None],
    say: Callable[[str], None],
) -> None:
    """Each call writes to `folder` and returns a number of images. `show` is given the share done and their sum."""
    with connect(address, None) as local:
        import ray

        from sst_ray.runtime.autoscaling import wait_for_devices
        from sst_ray.runtime.decoding import unwrapped_errors

        if not local:
            wait_for_devices(1, 1, say, "CPU")
        refuse_unshared([], folder)
        task: Any = ray.remote(max_retries=-1, scheduling_strategy="SPREAD")(_call)  # a lost node's are run again
        at_once = 2 * sum(cores_of(node_resources()))  # the autoscaler adds nodes for those that wait
        counts: Iterator[Any] = ray.util.map_unordered(task, calls, backpressure_size=at_once, chunk_size=1)
        images = 0
        with unwrapped_errors():
            for done, count in enumerate(counts, 1):
                images += count
                show(done / len(calls), images)


def _call(function: Callable[[], int]) -> int:
    """No lambda: a worker must import this package, to find the secrets of addresses."""
    return function()
