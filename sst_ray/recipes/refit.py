"""Refits the teacher's head on the labels and the related part of the stream, and labels that part again."""

from collections.abc import Iterator
from dataclasses import dataclass

import pyarrow as pa
import torch
import torch.nn.functional as F

from sst_ray import storage
from sst_ray.data.rows import SCHEMA, fingerprint
from sst_ray.recipes.board import Candidate, Scored
from sst_ray.recipes.labelling import SOFT_TOP, usable_parts
from sst_ray.recipes.teacher import Trunk, embeddings_of, true_classes
from sst_ray.stages.predict import Predict
from sst_ray.stages.stage import Record
from sst_ray.tasks.metrics import best_temperature
from sst_ray.tasks.targets import with_scores
from sst_ray.teaching.linear import Head, Space, folds
from sst_ray.teaching.probe import FOLDS, tap_choices
from sst_ray.teaching.relatedness import relatedness
from sst_ray.teaching.review import worth_labelling
from sst_ray.teaching.spread import Spreader

MOST_IMAGES = 40_000  # that the head is fitted to; it then labels all the others
_LEAST_IMAGES = 20
_SUGGESTIONS = 100


@dataclass
class Refit:
    key: str
    seen: int
    related: int  # none: there is no head and there are no labels
    folder: str

    def labels(self) -> pa.Table:
        return storage.read_table(f"{self.folder}/labels.parquet")


@dataclass
class _Attempt:
    head: Head
    imitation: Head
    candidate: Candidate


def refit_seconds(images: int, classes: int) -> float:
    """A rough upper figure, for planning."""
    return 5 + min(images, MOST_IMAGES) / 2000 * (1 + classes / 300) + images / 8000


def refit(name: str, trunk: Trunk, taps: str, baseline: Candidate, slices: list[Predict], like: Predict) -> Refit:
    """`like` holds labelled images that were embedded exactly as the slices were."""
    run = trunk.run

    def parts() -> Iterator[pa.Table]:
        return (part for stage in slices for part in usable_parts(run, stage))

    def work(folder: str) -> Record:
        stride = 1 + (sum((stage.record() or {})["images"] for stage in slices) - 1) // MOST_IMAGES
        sample = [embeddings_of(part)[::stride].clone() for part in parts()]
        if sum(map(len, sample)) < _LEAST_IMAGES:
            return {"images": sum(map(len, sample)), "related": 0}
        embeddings, width = torch.cat(sample), trunk.labelled.shape[1]
        del sample
        space = Space.of(
            torch.cat([trunk.labelled, embeddings[:: 1 + len(embeddings) // 8000]]),
            tap_choices(trunk.taps, width)[taps],
        )
        labelled, stream = space(trunk.labelled), space(embeddings)
        judge = relatedness(space(embeddings_of(like.result(["embedding"]))), stream)
        kept = stream if judge is None else stream[judge(stream)[:, 0] > 0]

        enough = len(kept) >= max(_LEAST_IMAGES, 0.03 * len(stream))  # fewer are the filter's own mistakes
        best = _attempt(trunk, space, labelled, kept) if enough else None
        if len(kept) < len(stream) / 2:  # images from another camera look unrelated, and may still help
            whole = _attempt(trunk, space, labelled, stream)
            if whole.candidate.beats(baseline, 2) and (best is None or whole.candidate.beats(best.candidate, 2)):
                best, judge = whole, None
        if best is None:
            return {"images": stride * len(stream), "related": 0}

        check = best.candidate.check
        assert check
        head = best.head.scaled(1 / best_temperature(check.scores, check.truth))
        tables, points, seen = [], [], 0
        for part in parts():
            seen += len(part)
            mine = space(embeddings_of(part))
            related = torch.ones(len(part), dtype=torch.bool) if judge is None else judge(mine)[:, 0] > 0
            rows = part.select(SCHEMA.names).filter(related.numpy())
            tables.append(with_scores(rows, head(mine[related]).softmax(1).numpy(), run.inputs.classes, SOFT_TOP))
            if sum(map(len, points)) < MOST_IMAGES:
                points.append(mine[related])
        labels, first = pa.concat_tables(tables).combine_chunks(), torch.cat(points)
        storage.write_table(f"{folder}/labels.parquet", labels)
        storage.write_table(
            f"{folder}/label_next.parquet", labels.take(worth_labelling(first, head(first).softmax(1), _SUGGESTIONS))
        )
        imitation = best.imitation(labelled).softmax(1)
        trunk.store_head(
            folder, space.lift(best.head, width), held_out=torch.from_numpy(check.scores), imitation=imitation
        )
        return {"images": seen, "related": len(labels)}

    usable = [
        [
            stage.key,
            [fingerprint(part) for part in usable_parts(run, stage, ["key", "label", "stamp", "decoding", "source"])],
        ]
        for stage in slices
    ]
    stage = run.here(name, ["refit", baseline.model, taps, usable, like.key], work)
    record = stage.record() or {}
    return Refit(stage.key, record["images"], record["related"], stage.folder)


def _attempt(trunk: Trunk, space: Space, labelled: torch.Tensor, stream: torch.Tensor) -> _Attempt:
    truth = true_classes(trunk.run)
    targets = F.one_hot(truth, len(trunk.run.inputs.classes)).float()
    spreader = Spreader(labelled, stream)
    held_out = torch.empty_like(targets)
    for held in folds(truth, FOLDS):
        held_out[held] = spreader.fit(targets * ~held[:, None])[0](labelled[held]).softmax(1)
    head, soft = spreader.fit(targets)
    return _Attempt(head, spreader.imitation(soft), Candidate("", "", Scored(held_out.numpy(), truth.numpy())))
