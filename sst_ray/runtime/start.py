"""Opens the runtime that the settings ask for."""

import contextlib
from collections.abc import Callable, Iterator

from sst_ray.runtime.base import Runtime
from sst_ray.runtime.cluster import connect, refuse_unshared_folder
from sst_ray.runtime.inline import Inline


@contextlib.contextmanager
def open_runtime(
    inline: bool,
    address: str | None,
    workers: int | None,
    run: str | None = None,
    actors_per_gpu: int = 1,
    say: Callable[[str], None] = lambda line: None,
) -> Iterator[Runtime]:
    """`run` is the folder for Ray's log and Ray Train's own files. `say` hears of workers that are lost."""
    if inline:
        yield Inline()
        return
    with connect(address, workers, run and f"{run}/ray.log") as layout:
        from sst_ray.runtime.on_ray import OnRay

        if run:
            refuse_unshared_folder(run)
        runtime, interrupted = OnRay(layout, f"{run}/ray", actors_per_gpu, say), False
        try:
            yield runtime
        except KeyboardInterrupt:
            interrupted = True
            raise
        finally:
            runtime.close(wait=not interrupted)
