"""Starting or joining Ray, and looking at its nodes."""

import contextlib
import faulthandler
import io
import logging
import os
import signal
import site
import sys
import tempfile
import threading
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import pyarrow.fs

from sst_ray import storage
from sst_ray.errors import InputError, StorageError
from sst_ray.retries import briefly, retried
from sst_ray.runtime.environment import configure_ray, environment
from sst_ray.runtime.layout import Nodes
from sst_ray.runtime.secrets import share_secrets

_RAY_LOGGERS = ("ray", "ray.data", "ray.train", "ray.tune")


@contextlib.contextmanager
def connect(address: str | None, log_url: str | None) -> Iterator[bool]:
    """Joins the cluster at `address` or the one whose job this is, or else starts one that ends with the block.

    Gives whether it started one.
    """
    address = address or os.environ.get("RAY_ADDRESS")
    configure_ray(address)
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
    return path, None if storage.is_local(url) else pyarrow.fs.PyFileSystem(_RetriedWrites(fs))


class _RetriedWrites(pyarrow.fs.FSSpecHandler):  # type: ignore[misc]
    """Train's controller lists each checkpoint in a file, and would end the workers if that write failed."""

    def open_output_stream(self, path: str, metadata: object) -> pyarrow.NativeFile:
        fs = self.fs

        class File(io.BytesIO):
            def close(self) -> None:
                if not self.closed:
                    content = self.getvalue()
                    super().close()
                    retried(lambda: fs.pipe_file(path, content), path)

        return pyarrow.PythonFile(File(), "w")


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
    """Runs a function on the node with this id."""
    import ray

    from sst_ray.runtime.decoding import unwrapped_errors

    if node == this_node():
        return function()
    task: Any = ray.remote(num_cpus=0, label_selector={"ray.io/node-id": node}, scheduling_strategy="DEFAULT")(
        lambda: function()
    )
    with unwrapped_errors():
        ray.get(task.remote())


def _join(address: str) -> None:
    import ray

    if address.startswith(("ray://", "http")):
        raise InputError(f"--address {address} is not a head node's host:port. From outside, use `ray job submit`.")
    try:
        ray.init(address, log_to_driver=False, configure_logging=False)
    except (ConnectionError, ValueError) as error:
        raise InputError(f"No Ray cluster answers at {address}: {error} Check --address, or leave it out.") from error


def _start(scratch: Path) -> None:
    """Ray asks the clouds' metadata services who they are, unless it finds a cluster file in the home folder.

    No setting turns that off, so Ray's own services get a home folder with such a file. Workers get the user's.
    """
    import ray

    home = Path.home()
    (scratch / "ray_bootstrap_config.yaml").write_text("provider: {type: local}\n")
    (home / ".ray").mkdir(parents=True, exist_ok=True)  # for the token of Ray's authentication
    (scratch / ".ray").symlink_to(home / ".ray")
    of_workers = {"env_vars": {"HOME": str(home)}}
    with environment(HOME=str(scratch), PYTHONUSERBASE=site.getuserbase()):
        ray.init("local", include_dashboard=False, log_to_driver=False, configure_logging=False, runtime_env=of_workers)


@contextlib.contextmanager
def _logs_to(path: str, url: str | None) -> Iterator[None]:
    """Sends all of Ray's output to a file, and that to `url`: Python's logging, prints, and C++'s descriptor 2."""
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
