"""The inputs and stages of a run that trains a network to label every pixel."""

from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import Any

import numpy as np
import pyarrow as pa
import yaml

from sst_ray import storage
from sst_ray.config.train import TrainSettings
from sst_ray.data import large
from sst_ray.data.images.encoding import Encoding
from sst_ray.data.images.near_copies import near_copy_groups
from sst_ray.data.options import Role
from sst_ray.data.rows import Listing, counts, with_columns
from sst_ray.data.sources import parts
from sst_ray.data.sources.masks.class_tables import ClassTable
from sst_ray.data.sources.masks.classes import MaskClasses, find_classes, ignored_notes
from sst_ray.data.sources.masks.pairs import Pairs, list_pairs, list_photos
from sst_ray.data.sources.masks.validation import check_eval_labels, read_mask_values, usual_shape
from sst_ray.data.streaming.slices import shuffled
from sst_ray.data.streaming.stream import Segment
from sst_ray.engine.predict import Predict
from sst_ray.engine.predictor import SCREENING, Outputs
from sst_ray.errors import InputError
from sst_ray.evaluation.base import Evaluation
from sst_ray.models.delivery import DESCRIPTION, model_file
from sst_ray.models.description import Description
from sst_ray.models.spec import ModelSpec
from sst_ray.models.store import load_description
from sst_ray.planning.plan import RoundPlan
from sst_ray.recipes.task import TaskStages, TrainInputs, read_sets
from sst_ray.reporting.examples import side_by_side
from sst_ray.reporting.stored_run import EXAMPLES
from sst_ray.run.inputs import Sources, joined
from sst_ray.run.labelling import pseudo_labels
from sst_ray.run.migration import began_in_format_1

_EVAL_ROLES: tuple[Role, ...] = ("val", "test")
_LARGEST_SIZE = 512
_LEAST_PATCHES = 18  # along the short side. A transformer's patches are coarse, so it sees images enlarged


@dataclass(kw_only=True)
class PixelInputs(TrainInputs):
    encoding: Encoding
    shape: tuple[int, int]

    def describe(self, spec: ModelSpec, size: int | None, crop: float = 1.0) -> Description:
        wanted = max(self.side * 3 // 2, _LEAST_PATCHES * spec.patch) if spec.patch else max(self.side, 32)
        size = size or min(wanted, _LARGEST_SIZE)
        facts = {"task": self.task, "encoding": self.encoding, "label_shape": self.shape}
        return spec.describe(self.classes, max(32, self.side), size).model_copy(update=facts)


class DensePrediction(TaskStages):
    scoring_outputs = Outputs(top=0, statistics=True)

    def label(self, plan: RoundPlan, teacher: str, rows: pa.Table) -> pa.Table:
        """Stored dense labels would be far larger than the images, so the teacher labels while the student trains."""
        screen = self.pass_over(plan, f"{plan.name}/screen", teacher, rows, SCREENING)
        self.run.stages.on_workers(screen)
        return pseudo_labels(self.run, screen)

    def teacher_options(self, teacher: str) -> dict[str, Any]:
        return {"teacher": teacher, "hard": self.run.settings.pseudo_labels == "hard"}

    @cached_property
    def held_out(self) -> tuple[pa.Table, pa.Table] | None:
        train, check = hold_out(self.run.inputs.labeled, 10, self.run.settings.out)
        return None if check is None or self.run.inputs.val is not None else (train, check)

    def evaluate_held_out(self, stage: Predict) -> Evaluation:
        assert self.held_out
        return self.evaluate(stage, self.held_out[1]).grouped(near_copy_groups(self.held_out[1]))

    def illustrate(self, roles: dict[str, str], results: Evaluation) -> None:
        inputs = self.run.inputs
        rows = next(rows for rows in (inputs.test, inputs.val, inputs.labeled) if rows is not None)
        models = {role: self.run.models.folder(roles[role]) for role in ("baseline", "final")}
        self.run.summary.attach(EXAMPLES, {"trained_on": rows is inputs.labeled, "rows": side_by_side(rows, models)})


@dataclass
class _PixelSources(Sources):
    settings: TrainSettings
    format_1: bool = False
    tables: dict[Role, list[ClassTable]] = field(default_factory=dict)
    _parts: dict[str, set[str]] = field(default_factory=dict)

    def find(self, source: str, role: Role) -> Listing:
        if role == "unlabeled":
            return list_photos(source, self.index, self.settings.read, role)
        pairs = self._pairs(source, role)
        self.tables.setdefault(role, []).extend(pairs.tables)
        return pairs

    def given_or_part(self, given: str | None, whole: str, role: Role) -> str | None:
        if given or parts.take_split(whole)[1]:
            return given
        if whole not in self._parts:
            self._parts[whole] = set(counts(self._pairs(whole, None).rows["part"]))
        return whole if {"train", role} <= self._parts[whole] else None

    def stream(self, source: str, role: Role = "unlabeled") -> list[Segment]:
        segments = super().stream(source, role)
        return list(map(_with_frozen_labels, segments)) if self.format_1 else segments

    def _pairs(self, source: str, role: Role | None) -> Pairs:
        return list_pairs(source, self.settings.task, self.index, self.settings.read, role, self.format_1)


def _with_frozen_labels(segment: Segment) -> Segment:
    """Format 1 took a folder such as images/ for a class, and that is part of the keys of its stages."""
    if not storage.exists(f"{segment.url}.parquet"):
        return segment
    frozen = large.read(f"{segment.url}.parquet", ["key", "label"])
    if not frozen["key"].equals(segment.rows["key"]):
        return segment
    return replace(segment, rows=with_columns(segment.rows, label=frozen["label"]))


def read_inputs(settings: TrainSettings, plain: Sources) -> PixelInputs:
    format_1 = began_in_format_1(settings.out)
    sources = _PixelSources(settings, plain.index, plain.skipped, plain.notes, format_1=format_1)
    labeled = joined([sources.rows(source, "labeled") for source in settings.labeled], sources.skipped)
    sets = read_sets(sources, settings, sources.rows, labeled)
    eval_sets: dict[Role, pa.Table] = {role: sets[role] for role in _EVAL_ROLES if sets[role] is not None}
    found = MaskClasses(Encoding(kind="normals"), [], [])
    stored = _stored_classes(settings, labeled) if format_1 and settings.task == "segment" else None
    if settings.task == "segment":
        given = settings.ignore_label, settings.classes, sources.tables["labeled"]
        found = stored or find_classes(
            read_mask_values(labeled), *given, partial(read_mask_values, *eval_sets.values())
        )
    encoding = found.encoding
    shape = usual_shape(labeled, encoding)
    for role, rows in eval_sets.items():
        check_eval_labels(rows, sources.tables[role], encoding, found.names, format_1=bool(stored))
    sources.notes += found.notes
    if settings.hold_out and sets["val"] is None:
        sets["labeled"], sets["val"] = hold_out(sets["labeled"], 5, settings.out)
    return PixelInputs(classes=found.names, side=min(shape), encoding=encoding, shape=shape, **sets)


def _stored_classes(settings: TrainSettings, labeled: pa.Table) -> MaskClasses | None:
    """The classes that a run has found before, for as long as its settings and masks still fit them."""
    if not storage.exists(model_file(f"{settings.out}/model", DESCRIPTION)):
        return None
    before = yaml.safe_load(storage.read_bytes(f"{settings.out}/config.yaml"))
    model = load_description(f"{settings.out}/model")
    if not model.encoding or any(before.get(key) != getattr(settings, key) for key in ("ignore_label", "classes")):
        return None
    try:
        usual_shape(labeled, model.encoding)
    except InputError:
        return None
    return MaskClasses(model.encoding, model.classes, ignored_notes(model.encoding))


def hold_out(rows: pa.Table, one_in: int, out: str) -> tuple[pa.Table, pa.Table | None]:
    """Rows to train on, and rows to check on. A few labelled images cannot spare any."""
    count = int(np.clip(len(rows) // one_in, min(3, len(rows) // 4), 500))
    rows = shuffled(rows, 0)
    # Frames of one video stay on one side, unless the run in `out` has stages that were trained without that rule.
    groups = np.arange(len(rows)) if began_in_format_1(out) else near_copy_groups(rows)
    firsts = np.unique(groups)
    held = np.isin(groups, firsts[: min(count, len(firsts) // 4)])
    return rows.filter(~held), rows.filter(held) if held.any() else None
