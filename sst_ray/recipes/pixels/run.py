"""A run that trains a network to label every pixel."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa

from sst_ray import storage
from sst_ray.config.train import TrainSettings
from sst_ray.data import parts
from sst_ray.data.options import Role
from sst_ray.data.pixels.encoding import Encoding
from sst_ray.data.pixels.pairs import list_pairs, list_photos
from sst_ray.data.pixels.survey import mask_encoding, usual_shape
from sst_ray.data.rows import Listing, counts
from sst_ray.data.slices import shuffled
from sst_ray.models.description import Description
from sst_ray.models.origins import Origin
from sst_ray.models.store import model_folder
from sst_ray.recipes.inputs import Sources, joined
from sst_ray.recipes.labelling import in_order_of, pseudo_labels
from sst_ray.recipes.self_training import SelfTraining, TrainInputs, read_sets
from sst_ray.reporting.examples import side_by_side
from sst_ray.reporting.stored_run import EXAMPLES
from sst_ray.stages.predict import Predict
from sst_ray.stages.predictor import SCREENING, Outputs
from sst_ray.tasks.judged import Judged
from sst_ray.tasks.pixelwise import Tallied, task_of
from sst_ray.tasks.targets import matrix

_LARGEST_SIZE = 512
_LEAST_PATCHES = 18  # along the short side. A transformer's patches are coarse, so it sees images enlarged


@dataclass(kw_only=True)
class PixelInputs(TrainInputs):
    encoding: Encoding
    shape: tuple[int, int]

    def describe(self, origin: Origin, size: int | None, crop: float = 1.0) -> Description:
        wanted = max(self.side * 3 // 2, _LEAST_PATCHES * origin.patch) if origin.patch else max(self.side, 32)
        size = size or min(wanted, _LARGEST_SIZE)
        task = "normals" if self.encoding.kind == "normals" else "segment"
        facts = {"task": task, "encoding": self.encoding, "label_shape": self.shape}
        return origin.describe(self.classes, max(32, self.side), size).model_copy(update=facts)


@dataclass
class Run(SelfTraining):
    inputs: PixelInputs
    scoring_outputs = Outputs(top=0, tally=True)

    @property
    def on_labels(self) -> dict[str, Any]:
        return {"objective": "pixelwise", "options": {"as_in_paper": self.settings.preset == "paper"}}

    def teach(self, name: str, teacher: str, rows: pa.Table, deadline: float | None) -> tuple[pa.Table, dict[str, Any]]:
        """Stored dense labels would be far larger than the images, so the teacher labels while the student trains."""
        options = self.on_labels["options"] | {"teacher": teacher, "hard": self.settings.pseudo_labels == "hard"}
        return self.screened(name.replace("/label", "/screen"), teacher, rows), self.on_labels | {"options": options}

    def screened(self, name: str, model: str, rows: pa.Table) -> pa.Table:
        screen = self.prediction(name, model, rows, SCREENING)
        self.on_workers(screen)
        return pseudo_labels(self, screen)

    def judged(self, stage: Predict, rows: pa.Table) -> Tallied:
        tallies = matrix(in_order_of(rows, stage.result(["key", "tally"])), "tally")
        return Tallied(task_of(self.description(stage.model)), tallies)

    def illustrate(self, roles: dict[str, str], judged: Judged) -> None:
        inputs = self.inputs
        rows = next(rows for rows in (inputs.test, inputs.val, inputs.labeled) if rows is not None)
        models = {role: model_folder(self.store, roles[role]) for role in ("baseline", "final")}
        examples = {"trained_on": rows is inputs.labeled, "rows": side_by_side(rows, models)}
        storage.write_json(f"{self.settings.out}/{EXAMPLES}", examples)


@dataclass
class _PixelSources(Sources):
    settings: TrainSettings

    def find(self, source: str, role: Role) -> Listing:
        if role == "unlabeled":
            return list_photos(source, self.index, self.settings.read, role)
        return list_pairs(source, self.settings.task, self.index, self.settings.read, role)

    def given_or_part(self, given: str | None, whole: str, role: Role) -> str | None:
        if given or parts.take_split(whole)[1]:
            return given
        held = counts(list_pairs(whole, self.settings.task, self.index, self.settings.read, None).rows["part"])
        return whole if {"train", role} <= held.keys() else None


def read_inputs(settings: TrainSettings, plain: Sources) -> PixelInputs:
    sources = _PixelSources(settings, plain.index, plain.skipped, plain.notes)
    labeled = joined([sources.rows(source, "labeled") for source in settings.labeled], sources.skipped)
    encoding = Encoding(kind="normals")
    if settings.task == "segment":
        encoding = mask_encoding(labeled, settings.ignore_label, len(settings.classes or []) or None)
    shape = usual_shape(labeled, encoding)
    sets = read_sets(sources, settings, sources.rows, labeled)
    for role in ("val", "test"):
        if sets[role] is not None:
            usual_shape(sets[role], encoding)
    if encoding.ignored:
        sources.notes.append(f"Any pixels of value {', '.join(map(encoding.name_of, encoding.ignored))} are ignored.")
    if settings.hold_out and sets["val"] is None:
        sets["labeled"], sets["val"] = hold_out(sets["labeled"], 5)
    classes = settings.classes or list(map(encoding.name_of, encoding.values))
    return PixelInputs(classes=classes, side=min(shape), encoding=encoding, shape=shape, **sets)


def hold_out(rows: pa.Table, one_in: int) -> tuple[pa.Table, pa.Table | None]:
    """Rows to train on, and rows to check on. A few labelled images cannot spare any."""
    count = int(np.clip(len(rows) // one_in, min(3, len(rows) // 4), 500))
    rows = shuffled(rows, 0)
    return rows.slice(count), rows.slice(0, count) if count else None
