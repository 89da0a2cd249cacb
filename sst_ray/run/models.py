"""The models of a run. Each is known by the key of the stage that made it."""

from dataclasses import dataclass

from sst_ray import storage
from sst_ray.config.run import RunSettings
from sst_ray.models.delivery import DESCRIPTION, WEIGHTS, model_file
from sst_ray.models.description import Description
from sst_ray.models.spec import ModelSpec
from sst_ray.models.store import copy_model, load_description, model_folder, save_model
from sst_ray.run.context import RunContext


@dataclass
class ModelStore:
    settings: RunSettings
    context: RunContext

    def create(self, spec: ModelSpec, description: Description, seed: int) -> str:
        """Stores an untrained model, so that workers need no way to the model hub. Returns its key."""
        settings = self.settings
        description = description.model_copy(update={"decoding": settings.read.decoding(), "framing": settings.framing})
        key = storage.digest([spec.identity, description.identity, seed])
        folder = self.folder(key)
        if not storage.exists(f"{folder}/{DESCRIPTION}"):
            self.context.on_driver_node(lambda: save_model(spec.build(description, seed), folder))
        return key

    def copy_of(self, source: str) -> str:
        """Stores a finished model where the workers can read it. Returns its key."""
        key = storage.digest(
            [storage.digest_bytes(storage.read_bytes(model_file(source, name))) for name in (WEIGHTS, DESCRIPTION)]
        )
        if not storage.exists(f"{self.folder(key)}/{DESCRIPTION}"):
            copy_model(source, self.folder(key))
        return key

    def folder(self, key: str) -> str:
        return model_folder(f"{self.context.home}/stages", key)

    def description(self, key: str) -> Description:
        return load_description(self.folder(key))
