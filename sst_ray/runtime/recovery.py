"""What to do when workers are lost: go on with the nodes that are left, and take up new ones as they come."""

import contextlib
import time
from collections.abc import Callable
from functools import partial

import ray
from ray.exceptions import RayError

from sst_ray import devices
from sst_ray.errors import RunError
from sst_ray.runtime.autoscaling import WAIT_FOR_NEEDED_SECONDS, ResourceDemand
from sst_ray.runtime.cluster import living_nodes, node_resources, on_each_node
from sst_ray.runtime.decoding import unwrapped_errors
from sst_ray.runtime.layout import WorkerLayout

_RESTARTS = 3
_FAILURES_RESET_SECONDS = 900  # without a failure, after which the count starts again
_NODE_CHECK_SECONDS = 60


class Recovery:
    """Keeps the `layout` as close to the `wanted` one as the living nodes allow, and counts failures."""

    def __init__(self, layout: WorkerLayout, say: Callable[[str], None]) -> None:
        self.wanted = self.layout = layout
        self._say = say
        self.demand = ResourceDemand()
        self._nodes = {node["NodeID"] for node in living_nodes()}
        self._failures, self._last_failure = 0, time.time()

    def possible(self) -> WorkerLayout | None:
        """What the living nodes allow. The autoscaler is asked for the rest."""
        layout = self.wanted.limited_to(node_resources())
        self.demand.ask("GPU" if self.wanted.gpus else "CPU", self.wanted.workers - (layout.workers if layout else 0))
        return layout

    def can_grow(self) -> bool:
        return (self.possible() or self.layout).workers > self.layout.workers

    def replan(self) -> None:
        """Fits the layout to the living nodes, and waits for one if none is left."""
        start = time.time()
        if self.possible() is None:
            self._say("No node is left to work on. Waiting for the cluster to add one.")
        while (layout := self.possible()) is None:
            if time.time() - start > WAIT_FOR_NEEDED_SECONDS:
                raise RunError("No node has come for 30 minutes. Add one, and the same command resumes.")
            time.sleep(2)
        if layout.workers != self.layout.workers:
            self._say(f"Going on with {layout.workers} of {self.wanted.workers} workers.")
        self.layout, self._nodes = layout, {node["NodeID"] for node in living_nodes()}

    def handle_failure(self, work: str, failure: object) -> None:
        """Prepares to run the `work` again. Raises if failures keep coming, not counting those of a lost node."""
        self._check_nodes()
        if self._nodes <= {node["NodeID"] for node in living_nodes()}:
            self._failures = 1 + self._failures * (time.time() - self._last_failure < _FAILURES_RESET_SECONDS)
            self._last_failure = time.time()
            if self._failures > _RESTARTS:
                raise RunError(f"{work} failed, also after {_RESTARTS} restarts: {failure}")
        self._say(f"{work} lost a worker, and starts again from what was saved.")
        self.replan()

    def _check_nodes(self) -> None:
        """Raises if a GPU is unusable. A lost node is listed as alive for a while, and its probe waits until then."""
        probes = [] if self.wanted.local else on_each_node(int)
        if self.wanted.gpus:
            probes += on_each_node(partial(devices.use_assigned_gpu, self.wanted.backend), gpu_share=0.01)
        answered, late = ray.wait(probes, num_returns=len(probes), timeout=_NODE_CHECK_SECONDS) if probes else ([], [])
        for probe in late:
            ray.cancel(probe)
        for probe in answered:
            with contextlib.suppress(RayError), unwrapped_errors():
                ray.get(probe)
