"""What a job asks of a cluster's autoscaler, and how long it waits. The nodes are real, and their GPUs logical."""

import contextlib
import threading

import pytest
from gpu_cluster import autoscaling_cluster

from benchmarks.scale.store import wait_for
from sst_ray import InputError
from sst_ray.runtime import autoscaling
from sst_ray.runtime.autoscaling import MOST_GPUS, wait_for_devices
from sst_ray.runtime.cluster import connect, node_resources
from sst_ray.runtime.layout import gpus_of, plan_layout
from sst_ray.runtime.recovery import Recovery

pytestmark = pytest.mark.xdist_group("ray")


@contextlib.contextmanager
def joined(node, most, **head):
    with autoscaling_cluster(node, most, **head) as autoscaler, connect(autoscaler.cluster.address, None):
        yield autoscaler


def test_a_job_does_not_settle_for_cpus_and_asks_again_for_a_lost_gpu():
    with joined({"CPU": 1, "GPU": 1}, 2, num_cpus=4) as autoscaler:
        wait_for_devices(1, 1, print)
        assert gpus_of(node_resources()) == 1
        wait_for(lambda: autoscaler.nodes and not autoscaler.pending())
        assert len(autoscaler.nodes) == 1
        with pytest.raises(InputError, match="--workers 3 needs 3 GPUs, but the cluster can grow to 2"):
            wait_for_devices(3, 3, print)
        wait_for_devices(1, MOST_GPUS, print)
        recovery = Recovery(plan_layout(node_resources(), None, local=False), print)
        assert recovery.layout.workers == 2

        autoscaler.cluster.remove_node(autoscaler.nodes[0])
        wait_for(lambda: recovery.possible().workers == 2 and len(autoscaler.nodes) == 3)
        wait_for(lambda: recovery.possible() and not autoscaler.pending())


def test_a_cluster_that_can_give_no_gpu_is_asked_for_cpus():
    with joined({"CPU": 2}, 3):
        wait_for_devices(3, 3, print)
        assert plan_layout(node_resources(), 3, local=False).gpus is False and len(node_resources()) == 3


def test_without_an_autoscaler_a_job_waits_for_nodes_that_are_started_by_hand(cluster, monkeypatch):
    asked, said = threading.Event(), []
    with connect(cluster.address, None):
        wait_for_devices(1, MOST_GPUS, said.append)
        assert not said  # the head has a CPU, and nothing says that GPUs will come
        waiting = threading.Thread(target=wait_for_devices, args=(2, 2, lambda line: asked.set()))
        waiting.start()
        assert asked.wait(60) and waiting.is_alive()
        cluster.add_node(num_gpus=2)
        waiting.join(60)
        assert not waiting.is_alive()

        monkeypatch.setattr(autoscaling, "_WAIT_UNANNOUNCED_SECONDS", 1)
        wait_for_devices(3, 3, said.append)
        with pytest.raises(InputError, match="needs 3 GPUs, but the cluster has 2"):
            plan_layout(node_resources(), 3, local=False)
