"""Refits the frozen backbone's head on the labels and the embedded stream, and labels that stream again."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import torch

from sst_ray import storage
from sst_ray.data import large
from sst_ray.data.rows import SCHEMA, fingerprint
from sst_ray.data.streaming.slices import shuffled
from sst_ray.engine.embed import Embed
from sst_ray.engine.predictor import Outputs
from sst_ray.engine.stage import Record
from sst_ray.methods.embeddings.linear import Head
from sst_ray.methods.embeddings.stream import EmbeddedStream
from sst_ray.methods.embeddings.stream_head import SAMPLE_IMAGES, fit_to_nearest, fit_to_stream
from sst_ray.models.store import load_model
from sst_ray.recipes.classify import stream_lists
from sst_ray.recipes.classify.backbone import FrozenBackbone, embeddings_of
from sst_ray.recipes.label_next import write_label_next
from sst_ray.recipes.task import TrainRun
from sst_ray.run.labelling import usable_parts, usable_pieces
from sst_ray.run.stages import Computed

_COMPARED_IN_FORMAT_1 = 256


@dataclass
class Refit:
    key: str
    folder: str
    seen: int
    related: int  # the images that have pseudo-labels
    retrieved: int  # those that the head has learned from as being similar to a class, where none are related
    borderline: int  # those that were left out, but that a larger teacher should look at
    mix: np.ndarray | None  # the share of the related images that each class is estimated to have

    @classmethod
    def of(cls, stage: Computed) -> "Refit":
        record = stage.record() or {}
        counts = (record.get(name, 0) for name in ("images", "related", "retrieved", "borderline"))
        return cls(stage.key, stage.folder, *counts, mix=np.array(record["mix"]) if record.get("mix") else None)  # type: ignore[call-arg, misc]

    @property
    def has_head(self) -> bool:
        return bool(self.related or self.retrieved)

    def labels(self) -> pa.Table | None:
        return self._table([stream_lists.LABELS])

    def candidates(self) -> pa.Table:
        rows = self._table([stream_lists.LABELS, stream_lists.BORDERLINE], SCHEMA.names)
        assert rows
        return shuffled(rows, 0)

    def left_out(self) -> pa.Table | None:
        return self._table([stream_lists.LEFT_OUT, stream_lists.BORDERLINE], SCHEMA.names)

    def worth_labelling(self) -> pa.Table:
        return storage.read_table(f"{self.folder}/{stream_lists.LABEL_NEXT}")

    def _table(self, names: list[str], columns: list[str] | None = None) -> pa.Table | None:
        files = [file for name in names for file in storage.parquet_files(f"{self.folder}/{name}")]
        return large.read_all(files, columns) if files else None


def refit(name: str, backbone: FrozenBackbone, slices: list[Embed], labelled: Embed, only_nearest: bool) -> Refit:
    """`labelled` embeds the labelled images exactly as the slices were. It is run here if it is needed.

    `only_nearest` is for slices that were retrieved as relatives: chosen by the labels, they would pass for related.
    """
    run = backbone.run
    identity = _finished_in_format_1(backbone, slices)
    pieces = [] if identity else [usable_pieces(run, stage) for stage in slices]
    if identity is None:
        usable = [
            [stage.key, [[piece.images, piece.left_out] for piece in own]]
            for stage, own in zip(slices, pieces, strict=True)
        ]
        identity = ["refit", backbone.probe.key, usable, labelled.key, 3]
        run.stages.on_one_worker(labelled)

    def work(folder: str) -> Record:
        stream = EmbeddedStream(
            [piece for own in pieces for piece in own if len(piece)], run.stages.runtime.map, f"{folder}/scratch"
        )
        record = _refit(backbone, embeddings_of(labelled, run.inputs.labeled), stream, folder, only_nearest)
        storage.remove(stream.scratch)
        return record

    return Refit.of(run.stages.on_driver(name, identity, work))


def describe_stream(run: TrainRun, screening: Refit, last: Refit) -> None:
    """Says what became of the stream. `last` is the refit on the candidates of `screening`, or that itself."""
    content = run.summary.content
    if last.related:
        write_label_next(run, run.stages.locations.current(last.worth_labelling()))
        content["pseudo_labels"] = f"stages/{last.key}/{stream_lists.LABELS}"
        content["pseudo_labelled"] = last.related
    if not (unused := screening.seen - last.related):
        return
    lists = [(screening, stream_lists.LEFT_OUT), (last, stream_lists.LEFT_OUT), (last, stream_lists.BORDERLINE)]
    paths = [f"stages/{each.key}/{name}" for each, name in lists if storage.exists(f"{each.folder}/{name}")]
    groups = f"stages/{screening.key}/{stream_lists.GROUPS}"
    content["left_out"] = {"images": unused, "lists": list(dict.fromkeys(paths)), "groups": groups}
    ending = (
        f"The head has learned from the {last.retrieved:,} of them that are most like a class."
        if last.retrieved
        else "They were not used."
    )
    run.monitor.note(f"{unused:,} of {screening.seen:,} stream images look unrelated to the classes. {ending}")


def _refit(
    backbone: FrozenBackbone, labelled: torch.Tensor, stream: EmbeddedStream, folder: str, only_nearest: bool
) -> Record:
    labels, probe = backbone.task.labels, backbone.probe
    if only_nearest:
        fitted = fit_to_nearest(labelled, labels, probe.choice, stream)
    else:
        fitted = fit_to_stream(labelled, labels, probe.choice, backbone.held_out(probe.key), stream)
    related = fitted.related if fitted else ~stream.everything
    used, unused = (stream.sample(marks, SAMPLE_IMAGES) if marks.any() else None for marks in (related, ~related))
    is_candidate: Callable[[torch.Tensor], torch.Tensor] | None = None
    if fitted:
        tensors = {"held_out": fitted.held_out} | ({} if fitted.imitation is None else {"imitation": fitted.imitation})
        backbone.store_head(folder, fitted.head, used and used.embeddings, unused and unused.embeddings, **tensors)
        head = fitted.head.scaled(1 / labels.scored(fitted.held_out).mixed(fitted.mix).best_temperature())
        detector = load_model(f"{folder}/model").unknown
        is_candidate = fitted.is_candidate or (detector and detector.is_near)
    else:
        stored = backbone.stored_head(probe.key)
        head = Head(stored["weight"], stored["bias"])
    lists = stream_lists.StreamLists(folder, backbone.run.inputs.classes, head, is_candidate)
    return {
        "images": len(stream),
        "related": int(related.sum()),
        "retrieved": fitted.retrieved if fitted else 0,
        "borderline": lists.write(stream, related, used, unused, probe.choice.with_stream),
        "mix": None if fitted is None or fitted.mix is None else fitted.mix.tolist(),
    }


def _finished_in_format_1(backbone: FrozenBackbone, slices: list[Embed]) -> list[object] | None:
    """The identity of that format's refit on these slices, if the run has one."""
    run = backbone.run
    if not all(stage.holds_embeddings for stage in slices):
        return None
    columns = ["source", "key", "label", "stamp", "decoding"]
    usable = [[stage.key, *map(fingerprint, usable_parts(run, stage, columns))] for stage in slices]
    sample, last = shuffled(run.inputs.labeled, 0).slice(0, _COMPARED_IN_FORMAT_1), slices[-1]
    compared = run.stages.prediction("", last.model, sample, Outputs(embedding=True), int8=last.int8)
    identity: list[object] = ["refit", backbone.probe.key, usable, compared.key]
    return identity if Computed(name="", store=run.stages.store, inputs=identity).record() else None
