"""Trains one model on one or more tables of images."""

import contextlib
import copy
import math
import time
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pyarrow as pa
import torch

from sst_ray import devices, distributed, storage
from sst_ray.config.schedule import Schedule
from sst_ray.data import large
from sst_ray.data.images.load import shape_in
from sst_ray.data.rows import fingerprint, places
from sst_ray.data.streaming.batches import Batch, BatchStream, LoadPieces
from sst_ray.devices import Precision
from sst_ray.engine.interrupts import request_url
from sst_ray.engine.loop import Loop
from sst_ray.engine.memory import MemoryLimit
from sst_ray.engine.pace import Pace
from sst_ray.engine.stage import WorkerStage
from sst_ray.errors import InputError, RunError, StorageError
from sst_ray.keys import keyed
from sst_ray.methods.objective import CARRIED, Setup
from sst_ray.methods.registry import OBJECTIVES
from sst_ray.models.store import load_network, model_folder, save_model, tensors_to_bytes
from sst_ray.tasks.targets import top_arrays

_CURVE_POINTS = 200


@dataclass(kw_only=True)
class Fit(WorkerStage):
    kind = "Fit"

    model: str  # the key of the model to start from
    tables: list[pa.Table]  # rows with targets; epochs are passes over the first
    shares: list[float] = field(default_factory=lambda: [1.0])  # of each batch
    schedule: Schedule
    objective: str = "supervised"
    options: dict[str, Any] = field(default_factory=dict)  # the objective's own, as JSON
    seconds: float = math.inf  # what the plan allows it. Like the deadline, this is no part of the key
    seed: int
    precision: Precision = "auto"
    checkpoint_seconds: float = 120
    memory: int = 1 << 31
    compiled: bool = False

    def identity(self) -> Any:
        training = [keyed(self.schedule), self.objective, self.options, self.seed, self.precision]
        return [self.model, list(map(_content, self.tables)), self.shares, *training]

    @property
    def sizes(self) -> list[int]:
        """The images that each table gives to a batch."""
        return [max(1, round(share * self.schedule.batch)) for share in self.shares]

    @property
    def steps(self) -> int:
        return self.schedule.but(batch=self.sizes[0]).step_count(len(self.tables[0]))

    def check_workers(self, workers: int) -> None:
        if min(self.sizes) < workers:
            raise InputError(
                f"{self.name} takes {min(self.sizes)} images a step from one of its sets, too few for {workers} "
                "workers. Raise its `batch` or lower --workers."
            )

    def hand_over(self) -> None:
        """Moves the tables to the stage's folder, where workers on any node find them."""
        for number, table in enumerate(self.tables):
            columns = [*places(table), *({"top", "top_scores"} & set(table.column_names))]
            large.write(f"{self.folder}/input/{number}.parquet", table.select(columns))
        self.tables = []
        self.ask_to_go_on()

    def ask_to_go_on(self) -> None:
        storage.remove(request_url(self._checkpoint_url))

    def ask_to_save(self) -> bool:
        """Has the workers write a checkpoint and stop, if they are at this stage."""
        if under_way := self.progress() is not None:
            storage.write_bytes(request_url(self._checkpoint_url), b"")
        return under_way

    @property
    def _checkpoint_url(self) -> str:
        return f"{self.folder}/checkpoint.safetensors"

    def work(self, load: LoadPieces) -> None:
        start = time.time()
        stage = copy.copy(self)
        stage.key = self.key
        stage.tables = [large.read(f"{self.folder}/input/{n}.parquet") for n in range(len(self.shares))]
        while True:
            model = load_network(model_folder(self.store, self.model))
            setup = Setup(
                model, stage.tables, self.sizes, self.schedule, self.options, self.seed, self.store, self.model
            )
            shapes = [shape_in(model.description.frame, table) for table in stage.tables]
            limit = MemoryLimit(self.name, self.objective, setup, shapes, self.precision)
            setup.micro_batches = limit.micro_batches()
            try:
                return stage._train(setup, load, start)
            except torch.OutOfMemoryError:
                limit.lower(setup.micro_batches)
                if distributed.world() > 1:  # the others are waiting for this one, so all must start again
                    raise
            del model, setup, limit
            devices.free_memory()
            start = time.time()

    def _train(self, setup: Setup, load: LoadPieces, start: float) -> None:
        model, sizes, steps = setup.model, self.sizes, self.steps
        objective = OBJECTIVES[self.objective](setup)
        feeds = [
            BatchStream(
                table,
                model.description.frame,
                size,
                self.seed + number,
                self.memory,
                load,
                reused=steps * size > 1.5 * len(table),
                shuffle_bytes=self.schedule.shuffle_mb << 20,
            )
            for number, (table, size) in enumerate(zip(self.tables, sizes, strict=True))
        ]
        earlier = self.progress() or {}
        curve: list[list[float]] = earlier.get("curve", [])
        start -= earlier.get("seconds", 0)  # work lost to a failure was paid for too

        def report(pace: Pace, losses: dict[str, float], rate: float) -> None:
            loss = sum(losses.values())
            while curve and curve[-1][0] >= pace.step:
                curve.pop()
            if not curve or pace.finished or pace.done - curve[-1][1] >= 1 / _CURVE_POINTS:
                curve.append([pace.step, pace.done, loss, rate, time.time()])
            self.report(
                pace.done, pace.step * sum(sizes), loss=loss, losses=losses, seconds=time.time() - start, curve=curve
            )

        loop = Loop(
            objective=objective,
            schedule=self.schedule,
            steps=steps,
            compiled=self.compiled,
            seed=self.seed,
            checkpoint_url=self._checkpoint_url,
            checkpoint_seconds=self.checkpoint_seconds,
            precision=self.precision,
            deadline=self.deadline,
            seconds=min(self.seconds, self.schedule.seconds or math.inf),
        )
        with contextlib.ExitStack() as streams:

            def batches_from(step: int) -> Iterator[list[Batch]]:
                each = [feed.batches(step, distributed.share(feed.batch), steps) for feed in feeds]
                return map(list, zip(*(streams.enter_context(contextlib.closing(s)) for s in each), strict=True))

            try:
                pace = loop.run(batches_from, report)
            except StorageError:
                raise
            except RunError as error:
                raise type(error)(f"{self.name} stopped: {error}.") from error

        skipped = set().union(*distributed.gather(set().union(*(feed.skipped for feed in feeds))))
        if distributed.rank() == 0:
            save_model(model, model_folder(self.store, self.key))
            if carried := objective.carried_state():
                storage.write_bytes(f"{self.folder}/{CARRIED}", tensors_to_bytes(carried))
            self.finish(
                pace.step * sum(sizes),
                time.time() - start,
                distributed.world(),
                steps=pace.step,
                micro_batches=setup.micro_batches,
                architecture=model.description.architecture,
                curve=np.array(curve).round(8).tolist(),
                skipped=sorted(skipped),
            )
            for leftover in ("checkpoint.safetensors", "input"):
                storage.remove(f"{self.folder}/{leftover}")
            storage.remove_partial_files(self.folder)
        distributed.gather(None)  # the next stage may need this one's model


def _content(table: pa.Table) -> list[str]:
    targets = map(top_arrays, large.parts(table)) if "top" in table.column_names else ()
    return [fingerprint(table), *(storage.digest_bytes(array.tobytes()) for pair in targets for array in pair)]
