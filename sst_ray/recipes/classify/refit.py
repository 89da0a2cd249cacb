"""Refits the frozen backbone's head on the labels and the related part of the stream, and labels that part again."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import torch

from sst_ray import storage
from sst_ray.data.rows import SCHEMA, fingerprint
from sst_ray.engine.predict import Predict
from sst_ray.engine.stage import Record
from sst_ray.evaluation.class_scores import ClassScores
from sst_ray.methods.embeddings.active_learning import worth_labelling
from sst_ray.methods.embeddings.label_propagation import LabelPropagation
from sst_ray.methods.embeddings.linear import Head, Projection
from sst_ray.methods.embeddings.probe import block_choices
from sst_ray.methods.embeddings.relatedness import relatedness
from sst_ray.planning.pretrained import MOST_FITTED_IMAGES
from sst_ray.recipes.classify.advice import MOST_LISTED
from sst_ray.recipes.classify.backbone import FrozenBackbone, embeddings_of
from sst_ray.run.labelling import SOFT_TOP, usable_parts
from sst_ray.tasks.image_task import ImageTask

_LEAST_IMAGES = 20


@dataclass
class Refit:
    key: str
    folder: str
    seen: int
    related: int  # if none, there is no head and there are no labels
    mix: np.ndarray | None  # the share of the related images that each class is estimated to have

    def labels(self) -> pa.Table:
        return storage.read_table(f"{self.folder}/labels.parquet")

    def worth_labelling(self) -> pa.Table:
        return storage.read_table(f"{self.folder}/label_next.parquet")


def refit(name: str, backbone: FrozenBackbone, slices: list[Predict], labelled: Predict) -> Refit:
    """`labelled` holds labelled images that were embedded exactly as the slices were."""
    run = backbone.run
    columns = ["source", "key", "label", "stamp", "decoding"]
    usable = [[stage.key, *map(fingerprint, usable_parts(run, stage, columns))] for stage in slices]
    identity = run.stages.revised(["refit", backbone.probe.key, usable, labelled.key], [2])
    stage = run.stages.on_driver(name, identity, _Refitting(backbone, slices, labelled).work)
    record = stage.record() or {}
    mix = np.array(record["mix"]) if "mix" in record else None
    return Refit(stage.key, stage.folder, record["images"], record["related"], mix)


class _Fitted(NamedTuple):
    head: Head
    imitation: Head
    held_out: torch.Tensor
    check: ClassScores  # the same, with each class counting as it does in the stream
    mix: torch.Tensor
    relatedness_head: Head | None  # positive for the images that it was fitted to; None for all


@dataclass
class _Refitting:
    backbone: FrozenBackbone
    slices: list[Predict]
    labelled: Predict

    def work(self, folder: str) -> Record:
        backbone = self.backbone
        fitted = self._best_fit() if len(self._sample) >= _LEAST_IMAGES else None
        if fitted is None:
            return {"images": self._stride * len(self._sample), "related": 0}
        used = _related(fitted.relatedness_head, self._points).nonzero()[:, 0]
        backbone.store_head(
            folder,
            self._projection.absorbed(fitted.head, backbone.labelled.shape[1]),
            torch.cat([backbone.labelled, self._sample[used[:: 1 + len(used) // 1000]]]),
            held_out=fitted.held_out,
            imitation=fitted.imitation(self._projection(backbone.labelled)).softmax(1),
        )
        return self._relabel(folder, fitted) | {"mix": fitted.mix.tolist()}

    def _parts(self) -> Iterator[pa.Table]:
        return (part for stage in self.slices for part in usable_parts(self.backbone.run, stage))

    @cached_property
    def _stride(self) -> int:
        return 1 + (sum((stage.record() or {})["images"] for stage in self.slices) - 1) // MOST_FITTED_IMAGES

    @cached_property
    def _sample(self) -> torch.Tensor:
        parts = [embeddings_of(part)[:: self._stride].clone() for part in self._parts()]
        return torch.cat(parts) if parts else torch.empty(0)

    @cached_property
    def _projection(self) -> Projection:
        backbone = self.backbone
        groups = block_choices(backbone.taps, backbone.labelled.shape[1])[self.backbone.probe.taps]
        return Projection.of(torch.cat([backbone.labelled, self._sample[:: 1 + len(self._sample) // 8000]]), groups)

    @cached_property
    def _points(self) -> torch.Tensor:
        return self._projection(self._sample)

    def _best_fit(self) -> _Fitted | None:
        stream = self._points
        relatedness_head = relatedness(self._projection(embeddings_of(self.labelled.result(["embedding"]))), stream)
        kept = stream[_related(relatedness_head, stream)]
        enough = len(kept) >= max(_LEAST_IMAGES, 0.03 * len(stream))  # fewer are the filter's own mistakes
        best = self._fit(kept, relatedness_head) if enough else None
        if len(kept) < len(stream) / 2:  # images from another camera look unrelated, and may still help
            whole = self._fit(stream, None)
            others = [self.backbone.held_out(self.backbone.probe.key), *([best.check] if best else [])]
            if all(whole.check.beats(other, 2) for other in others):
                return whole
        return best

    def _fit(self, stream: torch.Tensor, relatedness_head: Head | None) -> _Fitted:
        backbone = self.backbone
        propagation = LabelPropagation(self._projection(backbone.labelled), stream)
        (head, soft, mix), held_out = propagation.cross_validate(backbone.task.labels)
        check = backbone.task.labels.scored(held_out).mixed(mix.numpy())
        return _Fitted(head, propagation.student_head(soft), held_out, check, mix, relatedness_head)

    def _relabel(self, folder: str, fitted: _Fitted) -> Record:
        head = fitted.head.scaled(1 / fitted.check.best_temperature())
        classes, tables, first, seen = self.backbone.run.inputs.classes, [], [], 0
        for part in self._parts():
            points = self._projection(embeddings_of(part))
            related = _related(fitted.relatedness_head, points)
            rows = part.select(SCHEMA.names).filter(related.numpy())
            task = ImageTask.named("classify", classes)
            tables.append(task.with_predictions(rows, task.scores(head(points[related])).numpy(), SOFT_TOP))
            if seen < MOST_FITTED_IMAGES:
                first.append(points[related])
            seen += len(part)
        labels, points = pa.concat_tables(tables).combine_chunks(), torch.cat(first)
        storage.write_table(f"{folder}/labels.parquet", labels)
        suggested = worth_labelling(points, head(points).softmax(1), MOST_LISTED)
        storage.write_table(f"{folder}/label_next.parquet", labels.take(pa.array(suggested, pa.int64())))
        return {"images": seen, "related": len(labels)}


def _related(relatedness_head: Head | None, points: torch.Tensor) -> torch.Tensor:
    return torch.ones(len(points), dtype=torch.bool) if relatedness_head is None else relatedness_head(points)[:, 0] > 0
