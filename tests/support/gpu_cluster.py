"""A GPU cluster without GPUs: a head of no CPUs, and nodes of one logical GPU that an autoscaler adds on demand.

The store is SeaweedFS behind a relay that adds delay and errors. The nodes do not see the head's folders.
"""

import contextlib
import ctypes
import os
import subprocess
import sys
import tempfile
import threading
from collections import Counter
from dataclasses import dataclass
from pathlib import Path
from unittest import mock

from huggingface_hub.constants import HF_HUB_CACHE
from ray._raylet import GcsClient
from ray.autoscaler.v2.instance_manager.config import NodeTypeConfig
from ray.autoscaler.v2.scheduler import ResourceDemandScheduler, SchedulingRequest
from ray.autoscaler.v2.schema import AutoscalerInstance
from ray.autoscaler.v2.sdk import get_cluster_resource_state
from ray.cluster_utils import Cluster
from ray.core.generated.autoscaler_pb2 import AutoscalingState, NodeStatus
from ray.core.generated.instance_manager_pb2 import Instance, NodeKind
from s3fs import S3FileSystem
from server_fixtures import QUICK_TRAINER

from benchmarks.scale.store import Relay, free_port, s3_server

BIN = Path(sys.executable).parent
_NEW_MOUNT_NAMESPACE = 0x20000


def can_hide_folders():
    return sys.platform == "linux" and subprocess.run(["unshare", "--mount", "true"]).returncode == 0


class Autoscaler(threading.Thread):
    """Ray's own scheduler decides which nodes to start, and they are added to the cluster."""

    def __init__(self, cluster, node, most, hidden=()):
        super().__init__(daemon=True)
        self.cluster, self.node, self.hidden, self.nodes = cluster, node, hidden, []
        self.types = {
            "head": NodeTypeConfig("head", 0, 0),
            "worker": NodeTypeConfig("worker", 0, most, resources=node),
        }
        self.most_requested_gpus = 0  # by Ray Data and Ray Train together
        self.gcs, self.stopping, self.has_reported = GcsClient(cluster.address), threading.Event(), threading.Event()

    def pending(self):
        """The resources that tasks are waiting for."""
        return _total(get_cluster_resource_state(self.gcs).pending_resource_requests)

    def requested(self):
        constraints = get_cluster_resource_state(self.gcs).cluster_resource_constraints
        return _total(request for constraint in constraints for request in constraint.resource_requests)

    def run(self):
        if self.hidden:  # from this thread alone, and so from the nodes that it starts
            assert ctypes.CDLL(None).unshare(_NEW_MOUNT_NAMESPACE) == 0
            subprocess.run(["mount", "--make-rprivate", "/"], check=True)
            for folder in self.hidden:
                subprocess.run(["mount", "-t", "tmpfs", "none", folder], check=True)
        version = 0
        while not self.stopping.wait(0.5):
            self.most_requested_gpus = max(self.most_requested_gpus, self.requested()["GPU"])
            reply, version = self._schedule(), version + 1
            state = AutoscalingState(autoscaler_state_version=version)
            state.infeasible_resource_requests.extend(reply.infeasible_resource_requests)
            self.gcs.report_autoscaling_state(state.SerializeToString())
            self.has_reported.set()
            if reply.to_launch:
                resources = {"num_cpus": self.node["CPU"], "num_gpus": self.node.get("GPU", 0)}
                self.nodes.append(self.cluster.add_node(**resources, dashboard_agent_listen_port=0))

    def _schedule(self):
        state, instances = get_cluster_resource_state(self.gcs), []
        for node in (node for node in state.node_states if node.status != NodeStatus.DEAD):
            is_head, name = "node:__internal_head__" in node.total_resources, node.node_id.hex()
            kind = {"instance_type": "head", "node_kind": NodeKind.HEAD} if is_head else {"instance_type": "worker"}
            instance = Instance(
                instance_id=name, node_id=name, status=Instance.RAY_RUNNING, **{"node_kind": NodeKind.WORKER, **kind}
            )
            instances.append(AutoscalerInstance(name, node, instance))
        request = SchedulingRequest(
            disable_launch_config_check=True,
            node_type_configs=self.types,
            resource_requests=state.pending_resource_requests,
            gang_resource_requests=state.pending_gang_resource_requests,
            cluster_resource_constraints=state.cluster_resource_constraints,
            current_instances=instances,
        )
        return ResourceDemandScheduler().schedule(request)


def _total(requests):
    total = Counter()
    for counted in requests:
        total.update({name: counted.count * amount for name, amount in counted.request.resources_bundle.items()})
    return total


@contextlib.contextmanager
def autoscaling_cluster(node, most, hidden=(), **head):
    with (
        tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as scratch,
        mock.patch.dict(os.environ, RAY_TMPDIR=scratch),
    ):
        system = {"enable_autoscaler_v2": True, "health_check_period_ms": 1000, "health_check_initial_delay_ms": 1000}
        head = {"num_cpus": 0, "include_dashboard": False, "no_monitor": True, "_system_config": system, **head}
        cluster = Cluster(initialize_head=True, head_node_args=head)
        cluster._shutdown_at_exit = False  # or adding a node sets a signal handler, which no other thread may do
        autoscaler = Autoscaler(cluster, node, most, hidden)
        autoscaler.start()
        try:
            assert autoscaler.has_reported.wait(60)
            yield autoscaler
        finally:
            autoscaler.stopping.set()
            autoscaler.join()
            cluster.shutdown()


@dataclass
class GpuCluster:
    autoscaler: Autoscaler
    fs: S3FileSystem
    relay: Relay
    dashboard: str
    head_only: Path  # a folder that is empty on the other nodes

    def upload(self, folder, name):
        self.fs.put(str(folder), f"bucket/{name}", recursive=True)
        return f"s3://bucket/{name}"

    def submit(self, *arguments, backend="gloo", fails=False, seconds=600):
        """What `sst-ray` printed in a Ray job."""
        command = ["ray", "job", "submit", "--address", self.dashboard, "--", "sst-ray", *map(str, arguments)]
        result = subprocess.run(
            [*command, "--set", f"backend={backend}"], capture_output=True, text=True, timeout=seconds
        )
        assert bool(result.returncode) == fails and "Traceback" not in result.stdout, result.stdout + result.stderr
        return result.stdout


@contextlib.contextmanager
def gpu_cluster(folder):
    (head_only := folder / "head").mkdir()
    with s3_server(folder / "weed") as (fs, environment, relay):
        relay.delay, relay.trouble, port = 0.005, 0.005, free_port()
        environment |= QUICK_TRAINER | {
            "PATH": f"{BIN}:{os.environ['PATH']}",
            "CUDA_VISIBLE_DEVICES": "0",
            "RAY_DATA_MIN_GAP_BETWEEN_AUTOSCALING_REQUESTS": "0",  # so that short pools make their requests too
        }
        hidden = [head_only, *filter(os.path.exists, [HF_HUB_CACHE])]
        with (
            mock.patch.dict(os.environ, environment),
            autoscaling_cluster(
                {"CPU": 2, "GPU": 1},
                2,
                hidden,
                include_dashboard=True,
                dashboard_port=port,
                dashboard_agent_listen_port=free_port(),
            ) as scaler,
        ):
            yield GpuCluster(scaler, fs, relay, f"http://127.0.0.1:{port}", head_only)
