"""Work on files that needs no model, as Ray Data tasks."""

from collections.abc import Callable

from sst_ray.runtime.cluster import connect
from sst_ray.runtime.shared_paths import refuse_unshared


def spread(
    calls: list[Callable[[], int]],
    address: str | None,
    folder: str,
    show: Callable[[float, int], None],
    say: Callable[[str], None],
) -> None:
    """Each call writes to `folder` and returns a number of images. `show` is given the share done and their sum."""
    with connect(address, None) as local:
        from sst_ray.runtime.autoscaling import wait_for_devices
        from sst_ray.runtime.decoding import call_each

        if not local:
            wait_for_devices(1, 1, say, "CPU")
        refuse_unshared([], folder)
        images = 0
        for done, count in enumerate(call_each(calls), 1):
            images += count
            show(done / len(calls), images)
