"""Gives workers the signatures and tokens of addresses, from memory to memory.

A job's environment would show them to anyone who can list the cluster's jobs, and in Ray's logs.
"""

import sys
from typing import Any

from sst_ray.stores import addresses
from sst_ray.stores.addresses import Key, Secret

_keepers: list[Any] = []  # an actor ends with the handle that started it


class _Keeper:
    def __init__(self) -> None:
        self._secrets: dict[Key, Secret] = {}

    def add(self, secrets: dict[Key, Secret]) -> None:
        self._secrets |= secrets

    def find(self, key: Key) -> Secret | None:
        return self._secrets.get(key)


def share_secrets() -> None:
    """With every worker of this Ray job, for as long as this process lives."""
    import ray

    if secrets := addresses.known_secrets():
        here = {"ray.io/node-id": ray.get_runtime_context().get_node_id()}  # other nodes may be lost
        actor: Any = ray.remote(num_cpus=0, label_selector=here, scheduling_strategy="DEFAULT")(_Keeper)
        _keepers.append(actor.options(name=_keeper_name(), get_if_exists=True).remote())
        ray.get(_keepers[-1].add.remote(secrets))


def shared_secret(key: Key) -> Secret | None:
    """Asked for each request, as a worker may outlive a signature."""
    ray = sys.modules.get("ray")
    if not (ray and ray.is_initialized()):
        return None
    try:
        keeper = ray.get_actor(_keeper_name())
    except ValueError:  # nothing was shared
        return None
    secret: Secret | None = ray.get(keeper.find.remote(key))
    return secret


def _keeper_name() -> str:
    import ray

    return f"sst-ray-secrets-{ray.get_runtime_context().get_job_id()}"
