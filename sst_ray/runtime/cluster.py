"""Starting or joining Ray, and looking at its nodes."""

import contextlib
import faulthandler
import logging
import os
import signal
import sys
import tempfile
import threading
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any
from unittest import mock

import pyarrow.fs

from sst_ray import storage
from sst_ray.errors import InputError, StorageError
from sst_ray.retries import briefly
from sst_ray.runtime.layout import Nodes
from sst_ray.runtime.secrets import share_secrets

# Ray reads these when it is first imported.
_LOCAL_ENVIRONMENT = {
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_TRAIN_ENABLE_PREEMPTION_WATCHER": "0",  # one more process to start, with nothing to watch on this machine
    "RAY_TRAIN_HEALTH_CHECK_INTERVAL_S": "0.5",
}
# A pool of model actors always fills its GPUs, which Ray Data would answer by renting a node that the pool never uses.
_ENVIRONMENT = {"RAY_DATA_DEFAULT_CLUSTER_SCALING_UP_GPU_UTIL_THRESHOLD": "1000"}
_RAY_LOGGERS = ("ray", "ray.data", "ray.train", "ray.tune")


@contextlib.contextmanager
def connect(address: str | None, log_url: str | None) -> Iterator[bool]:
    """Joins the cluster at `address` or the one whose job this is, or else starts one that ends with the block.

    Gives whether it started one.
    """
    address = address or os.environ.get("RAY_ADDRESS")
    for name, value in (_ENVIRONMENT if address else _ENVIRONMENT | _LOCAL_ENVIRONMENT).items():
        os.environ.setdefault(name, value)
    import ray
    import ray.data
    import ray.train

    ours = not ray.is_initialized()
    with tempfile.TemporaryDirectory() as scratch, _logs_to(f"{scratch}/ray.log", log_url):
        try:
            on_sigterm = signal.getsignal(signal.SIGTERM)
            if ours and address:
                _join(address)
            elif ours:
                _start(Path(scratch))
            if ours and on_sigterm and threading.current_thread() is threading.main_thread():
                signal.signal(signal.SIGTERM, on_sigterm)  # Ray's own handler aborts, before anything is saved
            share_secrets()
            yield ours and not address
        finally:
            if ours:
                ray.shutdown()


def storage_for_ray(url: str) -> tuple[str, pyarrow.fs.FileSystem | None]:
    """A folder as Train and Tune take it, so that they reach it as the rest of the run does."""
    fs, path = storage.filesystem(url)
    return path, None if storage.is_local(url) else pyarrow.fs.PyFileSystem(pyarrow.fs.FSSpecHandler(fs))


def living_nodes() -> list[dict[str, Any]]:
    import ray

    return [node for node in ray.nodes() if node["Alive"]]


def node_resources() -> Nodes:
    return [node["Resources"] for node in living_nodes()]


def node_kinds() -> list[tuple[str | None, bool]]:
    """Each node's group, as the autoscaler or KubeRay names it, and whether it has a GPU."""
    return [(node["Labels"].get("ray.io/node-group"), "GPU" in node["Resources"]) for node in living_nodes()]


def on_each_node(function: Callable[[], object], gpu_share: float = 0) -> list[Any]:
    """Starts it once on every living node that has this share of a GPU, and gives the references to its results."""
    import ray
    from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

    task: Any = ray.remote(num_cpus=0, num_gpus=gpu_share, max_retries=0)(lambda: function())
    nodes = [node["NodeID"] for node in living_nodes() if node["Resources"].get("GPU", 0) >= gpu_share]
    places = (NodeAffinitySchedulingStrategy(node, soft=False) for node in nodes)
    return [task.options(scheduling_strategy=place).remote() for place in places]


def this_node() -> str:
    import ray

    return str(ray.get_runtime_context().get_node_id())


def call_on(node: str, function: Callable[[], None]) -> None:
    import ray

    from sst_ray.runtime.decoding import own_errors

    if node == this_node():
        return function()
    task: Any = ray.remote(num_cpus=0, label_selector={"ray.io/node-id": node}, scheduling_strategy="DEFAULT")(
        lambda: function()
    )
    with own_errors():
        ray.get(task.remote())


def _join(address: str) -> None:
    import ray

    if address.startswith(("ray://", "http")):
        raise InputError(f"--address {address} is not a head node's host:port. From outside, use `ray job submit`.")
    try:
        ray.init(address, log_to_driver=False, configure_logging=False)
    except (ConnectionError, ValueError) as error:
        raise InputError(f"No Ray cluster answers at {address}: {error} Check --address, or leave it out.") from error


def _start(home: Path) -> None:
    import ray

    # Ray asks the clouds' metadata services who they are, unless it finds a cluster file in the home folder.
    (home / "ray_bootstrap_config.yaml").write_text("provider: {type: local}\n")
    start_dashboard = ray._private.services.start_api_server

    def start_quietly(*arguments: object, **options: object) -> object:
        token = Path.home() / ".ray"
        if token.exists():
            (home / ".ray").symlink_to(token)
        with mock.patch.dict(os.environ, HOME=str(home)):
            return start_dashboard(*arguments, **options)  # type: ignore[arg-type]

    with mock.patch.object(ray._private.services, "start_api_server", start_quietly):
        ray.init("local", include_dashboard=False, log_to_driver=False, configure_logging=False)


@contextlib.contextmanager
def _logs_to(path: str, url: str | None) -> Iterator[None]:
    """Ray talks through Python's logging, through print and, from C++, straight to descriptor 2."""
    loggers = [logging.getLogger(name) for name in _RAY_LOGGERS]
    before = [(logger.handlers, logger.propagate) for logger in loggers]
    with open(path, "a", buffering=1) as log, open(os.dup(2), "w", buffering=1, errors="backslashreplace") as terminal:
        handler = logging.StreamHandler(log)
        handler.setLevel(logging.INFO)
        handler.setFormatter(logging.Formatter("%(asctime)s %(levelname)s %(name)s: %(message)s"))
        for logger in loggers:
            logger.handlers, logger.propagate = [handler], False
        os.dup2(log.fileno(), 2)
        try:
            own = terminal if sys.stderr is sys.__stderr__ else sys.stderr
            with contextlib.redirect_stderr(own), contextlib.redirect_stdout(log):
                yield
        finally:
            faulthandler.disable()  # Ray pointed it at the descriptor that is about to close
            os.dup2(terminal.fileno(), 2)
            for logger, (handlers, propagate) in zip(loggers, before, strict=True):
                logger.handlers, logger.propagate = handlers, propagate
            if url:
                with briefly(), contextlib.suppress(StorageError):  # which may be what ended the run
                    storage.write_bytes(url, Path(path).read_bytes())
