"""sst-ray, through the functions that `sst-ray train` calls."""

import contextlib
import itertools
import time
import uuid
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from benchmarks.speed.peer_parts import MEAN, STD
from benchmarks.speed.timing import Mark, rate_of, steady_rate
from benchmarks.speed.turns import Turns
from benchmarks.speed.workloads import ARCHITECTURE, CLASSES, LEARNING_RATE, OURS, Workload
from sst_ray import storage
from sst_ray.config.resolve import continual_settings
from sst_ray.config.schedule import Schedule
from sst_ray.data.images.load import Signed
from sst_ray.data.options import DEFAULTS
from sst_ray.data.rows import split
from sst_ray.data.sources.masks.classes import find_classes
from sst_ray.data.sources.masks.pairs import list_pairs
from sst_ray.data.sources.masks.validation import read_mask_values, usual_shape
from sst_ray.data.sources.source import list_source
from sst_ray.data.streaming.batches import BatchStream, LoadPieces
from sst_ray.engine.fit import Fit
from sst_ray.engine.predict import pieces_of
from sst_ray.engine.predictor import Job, Outputs, Predictor
from sst_ray.models.description import Description
from sst_ray.models.spec import ModelSpec
from sst_ray.models.store import load_network, model_folder, save_model
from sst_ray.planning.continual import objective_options
from sst_ray.run.labelling import SOFT_TOP
from sst_ray.runtime.base import PredictRequest, Runtime
from sst_ray.runtime.decoding import load_with_ray_data
from sst_ray.tasks.targets import with_hard_targets


class Ours:
    def __init__(self, workload: Workload, store: str, trained: str | None = None) -> None:
        self.workload, self.store, size = workload, store, workload.size
        by_pixel, source = workload.task == "segment", str(workload.folder)
        rows = (
            list_pairs(source, "segment", None, DEFAULTS, None) if by_pixel else list_source(source, role="labeled")
        ).rows
        self.rows = rows.filter(pc.is_in(rows["key"], pa.array(workload.keys(workload.images[OURS]))))
        # `split` changes only a smoke run, whose images would all fit in one piece.
        self.pieces = [part for piece in pieces_of(self.rows, size) for part in split(piece, len(self.rows) // 8)]
        self.model = model_folder(store, workload.name)
        description = Description(
            architecture=ARCHITECTURE, classes=CLASSES, read_size=size, size=size, mean=MEAN, std=STD
        )
        if by_pixel:
            encoding = find_classes(read_mask_values(self.rows)).encoding
            facts = {"encoding": encoding, "label_shape": usual_shape(self.rows, encoding)}
            description = description.model_copy(
                update={"task": "segment", "classes": list(map(str, encoding.values)), **facts}
            )
        network = ModelSpec(ARCHITECTURE, "scratch").build(description, seed=0)
        if trained:
            network = load_network(trained)
            network.description = network.description.model_copy(update={"size": size, "read_size": size})
        save_model(network, self.model)

    def decode(self) -> float:
        size, cores = self.workload.size, self.workload.cores
        list(load_with_ray_data(self.pieces[: 2 * cores], size))  # starts the worker processes
        return rate_of(len(loaded.pixels) for loaded in load_with_ray_data(self.pieces, size))

    def later_epoch(self) -> float:
        """Of a set that does not fit the feed's memory."""
        batch, rows = self.workload.batch, self.rows.slice(0, len(self.rows) // 4)
        memory = len(rows) // 4 * 3 * self.workload.size**2
        feed = BatchStream(
            rows, self.workload.size, batch, 0, memory, load_with_ray_data, reused=True, shuffle_bytes=memory // 2
        )
        with contextlib.closing(feed.batches(0, slice(None))) as batches:
            for _ in itertools.islice(batches, len(rows) // batch):
                pass
            return rate_of(len(batch.rows) for batch in itertools.islice(batches, 8 * len(rows) // batch))

    def label(self, runtime: Runtime) -> float:
        """Soft labels and signatures, written to Parquet as in a round."""
        outputs = Outputs(top=SOFT_TOP, signature=True)
        pieces = [
            PredictRequest(0, rows, outputs, partial(storage.write_table, f"{self.store}/labels/{n}.parquet"))
            for n, rows in enumerate(self.pieces)
        ]
        job = Job.of(self.rows, runtime.workers)._replace(images=10**6)  # a steady rate is that of a long job
        results = runtime.predict(partial(Predictor, self.model, job=job), Signed(self.workload.size), pieces)
        return rate_of(len(table) for _, table in results)

    def new_fit(self, method: str = "ft") -> Fit:
        workload, schedule, kind = self.workload, {}, {}
        if workload.task == "barlow":  # BatchNorm learns, as in the peer
            settings = continual_settings({"task": "none", "out": "none", "freeze_norms": False})
            schedule = {"augment": settings.schedule.augment}
            kind = {"objective": "self_supervised", "options": objective_options(settings, method, True)}
        elif workload.task == "segment":
            kind = {"objective": "pixelwise"}
        # Room for half the images, so that they are streamed and decoded while the clock runs, as the peers' are.
        memory = len(self.rows) // 2 * 3 * workload.size**2
        stage = _TimedFit(
            name=workload.name,
            store=self.store,
            model=workload.name,
            tables=[self.rows if kind else with_hard_targets(self.rows, CLASSES)],
            schedule=Schedule(
                epochs=1, batch=workload.batch, lr=LEARNING_RATE, shuffle_mb=max(1, memory >> 21), **schedule
            ),
            **kind,
            seed=uuid.uuid4().int >> 80,  # a new stage for each pass
            memory=memory,
        )
        stage.store_inputs()
        return stage


def fit(runtime: Runtime, turns: Turns) -> None:
    """Each request is a stage from `Ours.new_fit`."""
    runtime.train([_Relay(turns)])


@dataclass(kw_only=True)
class _TimedFit(Fit):
    marks: list[Mark] = field(default_factory=list)

    def report(self, done: float, images: int, **details: Any) -> None:
        self.marks.append((time.perf_counter(), images))
        super().report(done, images, **details)


@dataclass
class _Relay:
    """Stands in the worker's list of stages, and runs those that it is sent."""

    turns: Turns

    def record(self) -> None:
        """Never finished, so the worker always runs it."""

    def work(self, load: LoadPieces) -> None:
        def measure(stage: _TimedFit) -> float:
            stage.work(load)
            return steady_rate(stage.marks)

        self.turns.serve(measure)
