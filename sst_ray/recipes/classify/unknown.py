"""Gives a trained network a detector of the images that have no class. A head gets its own as it is stored."""

import pyarrow as pa
import torch

from sst_ray.data import large
from sst_ray.data.rows import SCHEMA
from sst_ray.engine.predictor import Outputs
from sst_ray.engine.stage import Record
from sst_ray.methods.embeddings.unknown import fit_detector
from sst_ray.models.store import load_model, save_model
from sst_ray.planning.students import DETECTOR_IMAGES
from sst_ray.recipes.candidates import Candidate
from sst_ray.recipes.classify.task import Classification, labels_of
from sst_ray.run.migration import began_in_format_1
from sst_ray.tasks.targets import matrix


def add_detector(task: Classification, network: Candidate, related: pa.Table | None, left_out: pa.Table | None) -> None:
    """A network is surer of the labels that it was trained on, so those of --val are taken where there are some."""
    run = task.run
    if began_in_format_1(run.settings.out):
        return
    sets = {"labeled": run.inputs.val or run.inputs.labeled, "related": related, "left-out": left_out}
    stages = {
        name: run.stages.prediction(
            f"{network.name}/embed-{name}",
            network.model,
            run.stages.locations.current(large.spaced(rows.select(SCHEMA.names), DETECTOR_IMAGES // len(sets))),
            Outputs(top=0, embedding=True),
        )
        for name, rows in sets.items()
        if rows
    }
    run.stages.on_one_worker(*stages.values())

    def work(folder: str) -> Record:
        tables = {name: stage.result() for name, stage in stages.items()}
        found = {name: torch.from_numpy(matrix(table, "embedding")) for name, table in tables.items()}
        labelled, model = found["labeled"], load_model(run.models.folder(network.model))
        kept, others = (found.get(name, labelled[:0]) for name in ("related", "left-out"))
        model.set_detector(fit_detector(labelled, labels_of(tables["labeled"]), kept, others, [slice(None)]))
        save_model(model, f"{folder}/model")
        return {"images": sum(map(len, tables.values()))}

    identity = ["detector", [stage.key for stage in stages.values()]]
    network.model = run.stages.on_driver(f"{network.name}/detector", identity, work).key
