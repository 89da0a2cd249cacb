"""Opens the runtime that the settings ask for."""

import contextlib
import math
import os
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

from sst_ray import storage
from sst_ray.config.run import Backend, RunSettings
from sst_ray.runtime.base import Runtime
from sst_ray.runtime.cluster import connect, node_resources
from sst_ray.runtime.inline import Inline
from sst_ray.runtime.layout import cores_of, plan_layout
from sst_ray.runtime.shared_paths import refuse_unshared, unshared


@dataclass(frozen=True)
class Placement:
    """Where stages run. The fields are the settings of the same names."""

    inline: bool = False
    address: str | None = None
    workers: int | None = None
    backend: Backend = "auto"
    label_actors_per_gpu: int = 1

    @classmethod
    def of(cls, settings: RunSettings) -> "Placement":
        return cls(settings.inline, settings.address, settings.workers, settings.backend, settings.label_actors_per_gpu)


@contextlib.contextmanager
def open_runtime(
    placement: Placement,
    run: str | None = None,
    say: Callable[[str], None] = lambda line: None,
    reads: Sequence[str] = (),
    writes: str | None = None,
    budget: float = math.inf,
) -> Iterator[Runtime]:
    """`run` is the folder for Ray's log and Ray Train's own files. `say` hears of nodes that are awaited or lost.

    Workers must be able to reach the files `reads`, and the folder `writes`, which is `run` unless it is given.
    """
    if placement.inline:
        yield Inline()
        return
    with connect(placement.address, run and f"{run}/ray.log") as local:
        from sst_ray.runtime.autoscaling import MOST_GPUS, wait_for_devices
        from sst_ray.runtime.on_ray import OnRay

        workers = placement.workers
        waited = 0 if local else wait_for_devices(workers or 1, workers or MOST_GPUS, say, budget=budget)
        layout = plan_layout(node_resources(), workers, local, placement.backend)
        refuse_unshared(reads, writes or run)
        runtime, interrupted = OnRay(layout, f"{run}/ray", placement.label_actors_per_gpu, say), False
        runtime.waited_seconds = waited
        try:
            yield runtime
        except KeyboardInterrupt:
            interrupted = True
            raise
        finally:
            runtime.close(wait=not interrupted)
            runtime.release()


def can_use_jobs_cluster(reads: Sequence[str], writes: str | None, say: Callable[[str], None]) -> bool:
    """Whether this is a Ray job, on a cluster whose nodes can reach these paths."""
    if "RAY_JOB_CONFIG_JSON_ENV_VAR" not in os.environ:
        return False
    if not (local := [path for path in [*reads, writes] if path and storage.is_local(path)]):
        return True
    with connect(None, None):
        cause = unshared(reads, writes) if cores_of(node_resources()) else f"{local[0]} is on this node's own disk."
    if cause:
        say(f"{cause} So this node works alone. To use the cluster, give URLs such as s3://bucket/folder.")
    return not cause
