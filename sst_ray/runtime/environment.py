"""The environment variables through which Ray is configured."""

import contextlib
import os
from collections.abc import Iterator

_OF_A_LOCAL_RAY = {
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_TRAIN_ENABLE_PREEMPTION_WATCHER": "0",  # one more process to start, with nothing to watch on this machine
    "RAY_TRAIN_HEALTH_CHECK_INTERVAL_S": "0.5",
}
# A pool of model actors always fills its GPUs, which Ray Data would answer by renting a node that the pool never uses.
_OF_ANY_RAY = {"RAY_DATA_DEFAULT_CLUSTER_SCALING_UP_GPU_UTIL_THRESHOLD": "1000"}


def configure_ray(address: str | None) -> None:
    """Must be called before Ray is first imported, which is when it reads these."""
    is_local = not (address or os.environ.get("RAY_ADDRESS"))
    for name, value in (_OF_ANY_RAY | _OF_A_LOCAL_RAY if is_local else _OF_ANY_RAY).items():
        os.environ.setdefault(name, value)


@contextlib.contextmanager
def environment(**variables: str) -> Iterator[None]:
    """Sets variables until the block ends."""
    before = {name: os.environ[name] for name in variables if name in os.environ}
    os.environ.update(variables)
    try:
        yield
    finally:
        for name in variables:
            del os.environ[name]
        os.environ.update(before)
