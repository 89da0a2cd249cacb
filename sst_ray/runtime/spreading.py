"""Work on files that needs no model, as Ray Data tasks."""

from collections.abc import Callable

from sst_ray.runtime.cluster import connect, refuse_unshared_folder


def spread(
    calls: list[Callable[[], int]], address: str | None, folder: str, show: Callable[[float, int], None]
) -> None:
    """Each call writes to `folder` and returns a number of images. `show` is given the share done and their sum."""
    with connect(address, None, None):
        from sst_ray.runtime.decoding import call_each

        refuse_unshared_folder(folder)
        images = 0
        for done, count in enumerate(call_each(calls), 1):
            images += count
            show(done / len(calls), images)
