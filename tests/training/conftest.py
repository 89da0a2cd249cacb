import os
import shutil
import tempfile

import pytest

from benchmarks.scale.store import s3_server


@pytest.fixture
def cluster(monkeypatch):
    """A cluster with a head of one CPU, to which nodes can be added."""
    from ray.cluster_utils import Cluster

    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as scratch:
        monkeypatch.setenv("RAY_TMPDIR", scratch)
        quick_verdicts = {"health_check_period_ms": 1000, "health_check_initial_delay_ms": 1000}
        head = {"num_cpus": 1, "include_dashboard": False, "_system_config": quick_verdicts}
        cluster = Cluster(initialize_head=True, head_node_args=head)
        try:
            yield cluster
        finally:
            cluster.shutdown()


@pytest.fixture
def weed():
    if not shutil.which("weed") and not os.environ.get("SST_RAY_REQUIRE_ALL"):
        pytest.skip("needs SeaweedFS's `weed` on the PATH")


@pytest.fixture
def s3(tmp_path, weed):
    with s3_server(tmp_path / "weed") as served:
        yield served
