"""Gives workers the signatures and tokens of addresses, from memory to memory.

A job's environment would show them to anyone who can list the cluster's jobs, and in Ray's logs.
"""

import sys
from typing import Any

from sst_ray.stores import addresses
from sst_ray.stores.addresses import Key, Secret

_stores: list[Any] = []  # an actor ends with the handle that started it


class _SecretStore:
    def __init__(self) -> None:
        self._secrets: dict[Key, Secret] = {}

    def add(self, secrets: dict[Key, Secret]) -> None:
        self._secrets |= secrets

    def find(self, key: Key) -> Secret | None:
        return self._secrets.get(key)


def share_secrets() -> None:
    """Lets every worker of this Ray job look up the secrets that this process knows, for as long as it lives."""
    import ray

    if secrets := addresses.known_secrets():
        here = {"ray.io/node-id": ray.get_runtime_context().get_node_id()}  # other nodes may be lost
        actor: Any = ray.remote(num_cpus=0, label_selector=here, scheduling_strategy="DEFAULT")(_SecretStore)
        _stores.append(actor.options(name=_store_name(), get_if_exists=True).remote())
        ray.get(_stores[-1].add.remote(secrets))


def shared_secret(key: Key) -> Secret | None:
    """A worker's look-up. It is not cached, as a worker may outlive a signature."""
    ray = sys.modules.get("ray")
    if not (ray and ray.is_initialized()):
        return None
    try:
        store = ray.get_actor(_store_name())
    except ValueError:  # nothing was shared
        return None
    secret: Secret | None = ray.get(store.find.remote(key))
    return secret


def _store_name() -> str:
    import ray

    return f"sst-ray-secrets-{ray.get_runtime_context().get_job_id()}"
