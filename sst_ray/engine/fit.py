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
from sst_ray.engine.interrupts import pause_request_url
from sst_ray.engine.loop import Loop, StepLog
from sst_ray.engine.memory import MemoryLimit
from sst_ray.engine.stage import Record, WorkerStage
from sst_ray.errors import InputError, RunError, StorageError
from sst_ray.keys import keyed
from sst_ray.methods.objective import CARRIED, Setup
from sst_ray.methods.registry import OBJECTIVES
from sst_ray.models.classifier import Classifier
from sst_ray.models.store import load_network, model_folder, save_model, tensors_to_bytes
from sst_ray.tasks.targets import top_arrays

_CURVE_POINTS = 200
_CALLBACK_SECONDS = 10  # between reports; Ray Train takes up one every two seconds


@dataclass(kw_only=True)
class Fit(WorkerStage):
    """The stage that trains. Its folder holds a checkpoint while it runs, and then the model."""

    kind = "Fit"

    model: str  # the key of the model to start from
    tables: list[pa.Table]  # rows with targets; epochs are passes over the first
    shares: list[float] = field(default_factory=lambda: [1.0])  # of each batch
    schedule: Schedule
    objective: str = "supervised"
    options: dict[str, Any] = field(default_factory=dict)  # the objective's own, as JSON
    seed: int
    precision: Precision = "auto"
    checkpoint_seconds: float = 120
    memory: int = 1 << 31  # bytes for each table's decoded images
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

    def store_inputs(self) -> None:
        """Moves the tables to the stage's folder, where workers on any node find them."""
        for number, table in enumerate(self.tables):
            columns = [*places(table), *({"top", "top_scores"} & set(table.column_names))]
            large.write(f"{self.folder}/input/{number}.parquet", table.select(columns))
        self.tables = []
        self.cancel_pause()

    def cancel_pause(self) -> None:
        storage.remove(pause_request_url(self._checkpoint_url))

    def request_pause(self) -> bool:
        """Has the workers write a checkpoint and stop, if they are at this stage. Returns whether they are."""
        if under_way := self.progress() is not None:
            storage.write_bytes(pause_request_url(self._checkpoint_url), b"")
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
            if isinstance(model, Classifier):
                model.set_detector(None)  # it was fitted to the weights as they are now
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
        streams = [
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

        reported = StepLog(0, 0, {}, 0, 0, None)  # the last that went to the callback

        def log(now: StepLog) -> None:
            nonlocal reported
            if distributed.rank() == 0:
                _extend_curve(curve, now)
                details = {"loss": now.loss, "losses": now.losses, "seconds": time.time() - start, "curve": curve}
                self.report(now.done, now.step * sum(sizes), **details)
            if now.done >= 1:
                reported = now  # once the model is stored
            elif now.seconds - reported.seconds >= _CALLBACK_SECONDS:
                is_new = now.checkpoint_step != reported.checkpoint_step
                self.callback(self._metrics(now), self._checkpoint_url if is_new else None)
                reported = now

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
            seconds=self.schedule.seconds or math.inf,
        )
        with contextlib.ExitStack() as stack:

            def batches_from(step: int) -> Iterator[list[Batch]]:
                each = [stream.batches(step, distributed.share(stream.batch), steps) for stream in streams]
                return map(list, zip(*(stack.enter_context(contextlib.closing(s)) for s in each), strict=True))

            try:
                taken = loop.run(batches_from, log)
            except StorageError:
                raise
            except RunError as error:
                raise type(error)(f"{self.name} stopped: {error}.") from error

        skipped = set().union(*distributed.gather(set().union(*(stream.skipped for stream in streams))))
        if distributed.rank() == 0:
            save_model(model, model_folder(self.store, self.key))
            if carried := objective.carried_state():
                storage.write_bytes(f"{self.folder}/{CARRIED}", tensors_to_bytes(carried))
            self.finish(
                taken * sum(sizes),
                time.time() - start,
                distributed.world(),
                steps=taken,
                micro_batches=setup.micro_batches,
                architecture=model.description.architecture,
                curve=np.array(curve).round(8).tolist(),
                skipped=sorted(skipped),
            )
            for leftover in ("checkpoint.safetensors", "input"):
                storage.remove(f"{self.folder}/{leftover}")
            storage.remove_partial_files(self.folder)
        self.callback(self._metrics(reported), model_folder(self.store, self.key) if distributed.rank() == 0 else None)
        distributed.gather(None)  # the next stage may need this one's model

    def _metrics(self, log: StepLog) -> Record:
        losses = {"loss": log.loss} | {f"loss/{name}": value for name, value in log.losses.items()}
        return {"stage": self.name, "step": log.step, "images": log.step * sum(self.sizes), "lr": log.rate, **losses}


def _extend_curve(curve: list[list[float]], log: StepLog) -> None:
    while curve and curve[-1][0] >= log.step:  # steps that are repeated after a resume
        curve.pop()
    if not curve or log.done >= 1 or log.done - curve[-1][1] >= 1 / _CURVE_POINTS:
        curve.append([log.step, log.done, log.loss, log.rate, time.time()])


def _content(table: pa.Table) -> list[str]:
    targets = map(top_arrays, large.parts(table)) if "top" in table.column_names else ()
    return [fingerprint(table), *(storage.digest_bytes(array.tobytes()) for pair in targets for array in pair)]
