"""Refits the teacher's head on the labels and the related part of the stream, and labels that part again."""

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
from sst_ray.methods.label_propagation import LabelPropagation
from sst_ray.methods.linear import Head, Space
from sst_ray.methods.probe import tap_choices
from sst_ray.methods.relatedness import relatedness
from sst_ray.methods.review import worth_labelling
from sst_ray.recipes.classify.advice import MOST_LISTED
from sst_ray.recipes.classify.teacher import Probed, embeddings_of
from sst_ray.run.labelling import SOFT_TOP, usable_parts
from sst_ray.run.revisions import revised
from sst_ray.tasks.image_task import ImageTask

_MOST_IMAGES = 40_000  # that the head is fitted to; it then labels all the others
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


def refit_seconds(images: int, classes: int) -> float:
    """A rough upper figure, for planning."""
    return 5 + min(images, _MOST_IMAGES) / 2000 * (1 + classes / 200) + images / 8000


def refit(name: str, probe: Probed, slices: list[Predict], like: Predict) -> Refit:
    """`like` holds labelled images that were embedded exactly as the slices were."""
    run = probe.trunk.run
    columns = ["source", "key", "label", "stamp", "decoding"]
    usable = [[stage.key, *map(fingerprint, usable_parts(run, stage, columns))] for stage in slices]
    identity = revised(run, ["refit", probe.key, usable, like.key], [2])
    stage = run.here(name, identity, _Refitting(probe, slices, like).work)
    record = stage.record() or {}
    mix = np.array(record["mix"]) if "mix" in record else None
    return Refit(stage.key, stage.folder, record["images"], record["related"], mix)


class _Fitted(NamedTuple):
    head: Head
    imitation: Head
    held_out: torch.Tensor
    check: ClassScores  # the same, with each class counting as it does in the stream
    mix: torch.Tensor
    judge: Head | None  # positive for the images that it was fitted to; None for all


@dataclass
class _Refitting:
    probe: Probed
    slices: list[Predict]
    like: Predict

    def work(self, folder: str) -> Record:
        trunk = self.probe.trunk
        fitted = self._best_fit() if len(self._sample) >= _LEAST_IMAGES else None
        if fitted is None:
            return {"images": self._stride * len(self._sample), "related": 0}
        used = _related(fitted.judge, self._points).nonzero()[:, 0]
        trunk.store_head(
            folder,
            self._space.lift(fitted.head, trunk.labelled.shape[1]),
            torch.cat([trunk.labelled, self._sample[used[:: 1 + len(used) // 1000]]]),
            held_out=fitted.held_out,
            imitation=fitted.imitation(self._space(trunk.labelled)).softmax(1),
        )
        return self._relabel(folder, fitted) | {"mix": fitted.mix.tolist()}

    def _parts(self) -> Iterator[pa.Table]:
        return (part for stage in self.slices for part in usable_parts(self.probe.trunk.run, stage))

    @cached_property
    def _stride(self) -> int:
        return 1 + (sum((stage.record() or {})["images"] for stage in self.slices) - 1) // _MOST_IMAGES

    @cached_property
    def _sample(self) -> torch.Tensor:
        parts = [embeddings_of(part)[:: self._stride].clone() for part in self._parts()]
        return torch.cat(parts) if parts else torch.empty(0)

    @cached_property
    def _space(self) -> Space:
        trunk = self.probe.trunk
        groups = tap_choices(trunk.taps, trunk.labelled.shape[1])[self.probe.taps]
        return Space.of(torch.cat([trunk.labelled, self._sample[:: 1 + len(self._sample) // 8000]]), groups)

    @cached_property
    def _points(self) -> torch.Tensor:
        return self._space(self._sample)

    def _best_fit(self) -> _Fitted | None:
        stream = self._points
        judge = relatedness(self._space(embeddings_of(self.like.result(["embedding"]))), stream)
        kept = stream[_related(judge, stream)]
        enough = len(kept) >= max(_LEAST_IMAGES, 0.03 * len(stream))  # fewer are the judge's own mistakes
        best = self._fit(kept, judge) if enough else None
        if len(kept) < len(stream) / 2:  # images from another camera look unrelated, and may still help
            whole = self._fit(stream, None)
            rivals = [self.probe.trunk.held_out(self.probe.key), *([best.check] if best else [])]
            if all(whole.check.beats(rival, 2) for rival in rivals):
                return whole
        return best

    def _fit(self, stream: torch.Tensor, judge: Head | None) -> _Fitted:
        trunk = self.probe.trunk
        spreader = LabelPropagation(self._space(trunk.labelled), stream)
        (head, soft, mix), held_out = spreader.checked(trunk.run.labels)
        check = trunk.run.labels.scored(held_out).mixed(mix.numpy())
        return _Fitted(head, spreader.imitation(soft), held_out, check, mix, judge)

    def _relabel(self, folder: str, fitted: _Fitted) -> Record:
        head = fitted.head.scaled(1 / fitted.check.best_temperature())
        classes, tables, first, seen = self.probe.trunk.run.inputs.classes, [], [], 0
        for part in self._parts():
            points = self._space(embeddings_of(part))
            related = _related(fitted.judge, points)
            rows = part.select(SCHEMA.names).filter(related.numpy())
            task = ImageTask.named("classify", classes)
            tables.append(task.with_predictions(rows, task.scores(head(points[related])).numpy(), SOFT_TOP))
            if seen < _MOST_IMAGES:
                first.append(points[related])
            seen += len(part)
        labels, points = pa.concat_tables(tables).combine_chunks(), torch.cat(first)
        storage.write_table(f"{folder}/labels.parquet", labels)
        suggested = worth_labelling(points, head(points).softmax(1), MOST_LISTED)
        storage.write_table(f"{folder}/label_next.parquet", labels.take(pa.array(suggested, pa.int64())))
        return {"images": seen, "related": len(labels)}


def _related(judge: Head | None, points: torch.Tensor) -> torch.Tensor:
    return torch.ones(len(points), dtype=torch.bool) if judge is None else judge(points)[:, 0] > 0
