"""The tables that a refit makes of the stream: pseudo-labels, images left out, their groups, and images to label."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import numpy as np
import pyarrow as pa
import torch
import torch.nn.functional as F
from sklearn.cluster import KMeans

from sst_ray import storage
from sst_ray.data import large
from sst_ray.data.rows import SCHEMA
from sst_ray.methods.embeddings.active_learning import worth_labelling
from sst_ray.methods.embeddings.linear import Head, Projection
from sst_ray.methods.embeddings.stream import EmbeddedStream, Images, Part
from sst_ray.recipes.classify.advice import MOST_LISTED
from sst_ray.run.labelling import SOFT_TOP
from sst_ray.tasks.image_task import ImageTask
from sst_ray.tasks.targets import with_columns

LABELS, LEFT_OUT, BORDERLINE = "labels.parquet", "left_out.parquet", "borderline.parquet"  # folders, with a file a task
GROUPS, LABEL_NEXT = "groups.parquet", "label_next.parquet"
_MOST_GROUPS, _LEAST_IN_A_GROUP, _SHOWN_OF_A_GROUP = 8, 10, 10


@dataclass
class StreamLists:
    folder: str
    classes: list[str]
    head: Head
    is_candidate: Callable[[torch.Tensor], torch.Tensor] | None

    def write(
        self,
        stream: EmbeddedStream,
        related: np.ndarray,
        used: Images | None,
        unused: Images | None,
        groups: list[slice],
    ) -> int:
        """`used` and `unused` are samples of the related images and of the others. Returns how many are borderline."""
        parts = stream.parts(stream.everything)
        borderline = sum(
            stream.map([partial(self._write_part, at, part, related[part.places]) for at, part in enumerate(parts)])
        )
        if used:
            points = Projection.of(used.embeddings, groups)(used.embeddings)
            suggested = worth_labelling(points, self.head(used.embeddings.float()).softmax(1), MOST_LISTED)
            storage.write_table(f"{self.folder}/{LABEL_NEXT}", self._rows(stream, used, np.array(suggested)))
        if unused:
            chosen, numbers, shares = _typical_of_groups(Projection.of(unused.embeddings, groups)(unused.embeddings))
            rows = with_columns(self._rows(stream, unused, chosen), group=pa.array(numbers), share=pa.array(shares))
            storage.write_table(f"{self.folder}/{GROUPS}", rows)
        return int(borderline)

    def _write_part(self, number: int, part: Part, related: np.ndarray) -> int:
        embeddings = part.read().embeddings
        rows, borderline = self._labelled(_rows_of(part), embeddings), np.zeros(len(related), bool)
        if self.is_candidate and not related.all():
            left_out = embeddings[torch.from_numpy(~related)].split(2048)
            borderline[~related] = torch.cat([self.is_candidate(each.float()) for each in left_out]).numpy()
        for name, marks in {LABELS: related, BORDERLINE: borderline, LEFT_OUT: ~related & ~borderline}.items():
            if marks.any():
                storage.write_table(f"{self.folder}/{name}/{number:06}.parquet", rows.filter(marks))
        return int(borderline.sum())

    def _rows(self, stream: EmbeddedStream, sample: Images, chosen: np.ndarray) -> pa.Table:
        places, marks = sample.places[chosen], ~stream.everything
        marks[places] = True
        rows = large.compact(pa.concat_tables(map(_rows_of, stream.parts(marks))))
        return self._labelled(rows.take(places.argsort().argsort()), sample.embeddings[chosen])

    def _labelled(self, rows: pa.Table, embeddings: torch.Tensor) -> pa.Table:
        task = ImageTask.named("classify", self.classes)
        scores = torch.cat([task.scores(self.head(part.float())) for part in embeddings.split(2048)])
        return task.with_predictions(rows, scores.numpy(), SOFT_TOP)


def _rows_of(part: Part) -> pa.Table:
    tables = (piece.read(SCHEMA.names).filter(marks) for piece, marks in zip(part.pieces, part.marks, strict=True))
    return large.compact(pa.concat_tables(table.cast(SCHEMA) for table in tables))


def _typical_of_groups(points: torch.Tensor) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """By k-means, the largest group first: some images near each centre, their groups and those groups' shares."""
    unit = F.normalize(points).numpy()
    count = int(np.clip(len(np.unique(unit, axis=0)) // _LEAST_IN_A_GROUP, 1, _MOST_GROUPS))
    distances = KMeans(count, n_init=1, random_state=0).fit_transform(unit)
    sizes = np.bincount(nearest := distances.argmin(1))
    members = [np.flatnonzero(nearest == group) for group in np.argsort(-sizes)]
    chosen = [own[distances[own].min(1).argsort()[:_SHOWN_OF_A_GROUP]] for own in members]
    numbers = np.repeat(np.arange(len(chosen)), list(map(len, chosen)))
    return np.concatenate(chosen), numbers + 1, np.sort(sizes)[::-1][numbers] / len(unit)
