"""A continual run's tasks and probe sets, listed and checked before anything is started."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from sst_ray import storage
from sst_ray.config.continual import ContinualSettings
from sst_ray.config.resolve import read_settings
from sst_ray.data.rows import counts
from sst_ray.data.streaming import shots
from sst_ray.data.streaming.stream import Segment, is_same_source
from sst_ray.errors import InputError
from sst_ray.models.delivery import run_file
from sst_ray.reporting.summary import SUMMARY
from sst_ray.run.inputs import Inputs, Sources, classes_of, refuse_unknown_classes, with_labels
from sst_ray.run.run import Run


@dataclass
class ProbeSet:
    classes: list[str]
    train: pa.Table
    val: pa.Table | None
    test: pa.Table | None

    @property
    def parts(self) -> dict[str, pa.Table]:
        named = {"train": self.train, "val": self.val, "test": self.test}
        return {name: rows for name, rows in named.items() if rows is not None}


@dataclass(kw_only=True)
class ContinualInputs(Inputs):
    """Each segment of the stream is one task."""

    probe: ProbeSet | None
    transfer: dict[str, ProbeSet]

    @property
    def headline(self) -> str:
        images = sum(len(segment.rows) for segment in self.stream)
        probe = f"; a probe of {len(self.classes):,} classes" if self.probe else ""
        return f"{images:,} images in {len(self.stream)} task{'s' * (len(self.stream) > 1)}{probe}"

    @property
    def identity(self) -> list[str]:
        """Probes only watch, so another probe set must not plan the training again: old tasks may be gone."""
        return []


ContinualRun = Run[ContinualSettings, ContinualInputs]


def read_inputs(settings: ContinualSettings, sources: Sources) -> ContinualInputs:
    stream = [segment for source in settings.task for segment in sources.stream(source)]
    _refuse_to_forget(settings, stream)
    if settings.data:
        stream = _split_by_class(settings, sources)
    if few := [segment for segment in stream if len(segment.rows) < 2]:
        raise InputError(f"A task from {few[0].source} has one image, and learning needs at least two. Add more.")
    probe = None
    if train := settings.probe_train or settings.data:
        val = sources.given_or_part(settings.probe_val, train, "val")
        probe = read_probe(sources, train, val, sources.given_or_part(settings.probe_test, train, "test"), "--probe-")
        if settings.probe_shots:
            probe.train = shots.draw(probe.train, settings.probe_shots, 0)[0]
    transfer = {
        name: read_probe(sources, pair.train, None, pair.test, f"transfer.{name}.")
        for name, pair in settings.transfer.items()
    }
    return ContinualInputs(
        stream=stream,
        labeled=probe and probe.train,
        val=probe and probe.val,
        test=probe and probe.test,
        classes=probe.classes if probe else [],
        probe=probe,
        transfer=transfer,
    )


def read_probe(sources: Sources, train: str, val: str | None, test: str | None, prefix: str) -> ProbeSet:
    sources = replace(sources, classes=[])  # each probe has classes of its own
    rows = sources.labelled(train, "labeled", f"{prefix}train")
    probe = ProbeSet(classes_of(rows, f"{prefix}train"), rows, None, None)
    for role, source in (("val", val), ("test", test)):
        if source:
            setattr(probe, role, sources.labelled(source, role, prefix + role))  # type: ignore[arg-type]
            refuse_unknown_classes(probe.parts[role], probe.classes, prefix + role)
    return probe


def _split_by_class(settings: ContinualSettings, sources: Sources) -> list[Segment]:
    assert settings.data and settings.split_classes
    segments = sources.stream(settings.data, "labeled")
    rows = with_labels(pa.concat_tables([part.rows for part in segments]), settings.data, "--data", sources.skipped)
    classes = list(counts(rows["label"]))
    if len(classes) < settings.split_classes:
        raise InputError(
            f"--split-classes {settings.split_classes} asks for more tasks than the {len(classes)} classes of "
            f"{settings.data}. Ask for at most {len(classes)}."
        )
    groups = np.array_split(np.random.default_rng(settings.seed).permutation(classes), settings.split_classes)
    tables = (rows.filter(pc.is_in(rows["label"], pa.array(group.tolist()))) for group in groups)
    return [
        Segment(settings.data, number, table, f"{settings.out}/streams/task-{number}")
        for number, table in enumerate(tables)
    ]


def _refuse_to_forget(settings: ContinualSettings, stream: list[Segment]) -> None:
    """A user who leaves out an old task means to go on, and would get a model that knows nothing of that task."""
    out, summary = settings.out, storage.read_json(run_file(settings.out, SUMMARY)) or {}
    if not summary.get("final"):
        return
    learned = summary["tasks"] if "tasks" in summary else _tasks_in_format_1(out, summary)
    if not learned and settings.task:
        raise InputError(f"{out} has learned from --data. To go on from its model, give --init {out} and a new --out.")
    named = [segment for segment in stream if segment.number == 0]
    if len(named) < len(learned) or not all(
        is_same_source(source, first, out, settings.read) for source, first in zip(learned, named, strict=False)
    ):
        raise InputError(
            f"{out} has learned {', '.join(learned)}. To go on from there, repeat each as a --task, in that order and "
            "before any new one; their images need not exist any more. To start over, name a new --out."
        )


def _tasks_in_format_1(out: str, summary: dict[str, Any]) -> list[str]:
    return list(read_settings(f"{out}/config.yaml")["task"][: len(summary["models"]) - 1])
