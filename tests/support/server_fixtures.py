"""A Ray cluster and S3 servers."""

import os
import shutil
import tempfile

import fsspec
import pytest

from benchmarks.scale.store import s3_server

# One process fewer to start with each trainer, and an earlier notice of its end.
QUICK_TRAINER = {"RAY_TRAIN_ENABLE_PREEMPTION_WATCHER": "0", "RAY_TRAIN_HEALTH_CHECK_INTERVAL_S": "0.5"}


@pytest.fixture
def cluster(monkeypatch):
    """A cluster with a head of one CPU, to which nodes can be added."""
    from ray.cluster_utils import Cluster

    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as scratch:
        for name, value in (QUICK_TRAINER | {"RAY_TMPDIR": scratch}).items():
            monkeypatch.setenv(name, value)
        quick_verdicts = {"health_check_period_ms": 1000, "health_check_initial_delay_ms": 1000}
        head = {"num_cpus": 1, "include_dashboard": False, "_system_config": quick_verdicts}
        cluster = Cluster(initialize_head=True, head_node_args=head)
        try:
            yield cluster
        finally:
            cluster.shutdown()


@pytest.fixture(scope="session")
def weed():
    if not shutil.which("weed") and not os.environ.get("SST_RAY_REQUIRE_ALL"):
        pytest.skip("needs SeaweedFS's `weed` on the PATH")


@pytest.fixture
def s3(tmp_path, weed):
    with s3_server(tmp_path / "weed") as served:
        yield served


@pytest.fixture(scope="module")  # an idle SeaweedFS can keep a core busy
def shared_s3(tmp_path_factory, weed):
    with s3_server(tmp_path_factory.mktemp("s3") / "weed") as (fs, _, _):
        yield fs


@pytest.fixture(params=["local", "s3"])
def place(request, tmp_path, monkeypatch):
    """A new folder, as a path or in a store that this process can reach."""
    if request.param == "local":
        return str(tmp_path / "place")
    fs = request.getfixturevalue("shared_s3")
    monkeypatch.setitem(fsspec.config.conf, "s3", {"key": fs.key, "secret": fs.secret, "endpoint_url": fs.endpoint_url})
    return f"s3://bucket/{tmp_path.name}"
