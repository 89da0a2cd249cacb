"""Keys for stages whose method has changed since format 1."""

from typing import Any

from sst_ray.run.run import BaseRun, Computed


def revised(run: BaseRun, identity: list[Any], revision: list[Any]) -> list[Any]:
    """The stage's identity with the revision added, unless the run has already finished it in the earlier way."""
    return identity if Computed(name="", store=run.store, inputs=identity).record() else [*identity, *revision]
