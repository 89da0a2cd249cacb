"""Asks a cluster for the devices that a job needs, and waits until they are up."""

import math
import time
import uuid
from collections.abc import Callable
from typing import Any, Literal

import ray
from ray.core.generated.autoscaler_pb2 import GetClusterStatusReply  # type: ignore[attr-defined]
from ray.experimental.internal_kv import internal_kv_get_gcs_client

from sst_ray.errors import InputError
from sst_ray.runtime.cluster import living_nodes, node_resources
from sst_ray.runtime.layout import Nodes, cores_of, gpus_of

Resource = Literal["GPU", "CPU"]

MOST_GPUS = 256  # asked for when the user names no number
WAIT_FOR_NEEDED_SECONDS = 1800  # like the next three, counted from the last node that joined
_WAIT_FOR_MORE_SECONDS = 300  # the job could start, and the autoscaler is still trying
_WAIT_UNANNOUNCED_SECONDS = 120  # there are too few devices, and no autoscaler announces more
_WAIT_FOR_MANUAL_NODES_SECONDS = 20  # nodes that are started by hand join one after another
_SHARE_FOR_MORE = 0.25  # of a budget, spent waiting for devices that the job could do without
_SILENT_SECONDS = 15  # the autoscaler answers every five


class ResourceDemand:
    """Asks the autoscaler for nodes, through tasks that only a new node can run.

    They end with the job, however it ends. A `request_resources` would outlive a killed job, and Ray Data and Ray
    Train overwrite it.
    """

    def __init__(self) -> None:
        self._asked: tuple[Resource, int, list[str]] | None = None
        self._tasks: list[Any] = []
        self._name = ""

    def ask(self, resource: Resource, count: int) -> None:
        """Replaces the demand by one for so many devices beside those that are up."""
        asked = resource, count, sorted(node["NodeID"] for node in living_nodes())
        if asked == self._asked:
            return
        self.release()
        self._asked, self._name = asked, uuid.uuid4().hex  # listed with the nodes, to find it in the answer
        task: Any = ray.remote(
            num_cpus=int(resource == "CPU"),
            num_gpus=int(resource == "GPU"),
            max_calls=0,
            scheduling_strategy="DEFAULT",  # and not the placement group of a sweep's trial
            label_selector={"ray.io/node-id": f"!in({','.join([self._name, *asked[2]])})"},
        )(lambda: None)
        self._tasks = [task.remote() for _ in range(count)]

    def refused(self) -> int | None:
        """How many of the devices the autoscaler says that it cannot give. None if no autoscaler answers."""
        state = GetClusterStatusReply.FromString(internal_kv_get_gcs_client().get_cluster_status()).autoscaling_state
        if not state.autoscaler_state_version:
            return None
        return sum(self._name in str(request) for request in state.infeasible_resource_requests)

    def release(self) -> None:
        for task in self._tasks:
            ray.cancel(task)
        self._asked, self._tasks = None, []


def wait_for_devices(
    least: int, most: int, say: Callable[[str], None], resource: Resource = "GPU", budget: float = math.inf
) -> float:
    """Waits until `most` GPUs are up, or all that the cluster can give. Where that is none, waits for `least` CPUs.

    It gives up if no node comes for a long time or the `budget` of seconds runs out, and leaves the caller to refuse
    what is there. Returns the seconds that it took.
    """
    demand, first, said = ResourceDemand(), node_resources(), ""
    known, start, changed = first, time.time(), time.time()
    try:
        while (up := _count(resource, nodes := node_resources())) < most:
            if nodes != known:
                known, changed = nodes, time.time()
            demand.ask(resource, most - up)
            refused, devices = demand.refused(), gpus_of(nodes) or _count("CPU", nodes)
            possible = most - (refused or 0)
            if resource == "GPU" and possible == 0:
                resource, most = "CPU", least
                continue
            if 0 < possible < least:
                raise InputError(
                    f"--workers {least} needs {least} {resource}s, but the cluster can grow to {possible}. "
                    "Ask for fewer, or raise its limit."
                )
            if refused is not None and up < possible:
                patience = _WAIT_FOR_MORE_SECONDS if up >= least else WAIT_FOR_NEEDED_SECONDS
            elif devices >= least:
                patience = _WAIT_FOR_MANUAL_NODES_SECONDS if refused is None and nodes != first else 0
            else:
                patience = _WAIT_UNANNOUNCED_SECONDS if devices else WAIT_FOR_NEEDED_SECONDS
            allowed = budget * (_SHARE_FOR_MORE if up >= least else 1)
            if time.time() - changed >= patience or time.time() - start >= allowed:
                break
            line = f"Waiting for the cluster's nodes to join. {resource}s so far: {up}."
            if line != said and (devices < least or time.time() - start > _SILENT_SECONDS):
                say(said := line)
            time.sleep(0.5)
    finally:
        demand.release()
    return time.time() - start


def _count(resource: Resource, nodes: Nodes) -> int:
    return gpus_of(nodes) if resource == "GPU" else sum(cores_of(nodes))
