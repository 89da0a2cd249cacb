"""The one training loop. An objective is a module that maps a step's batches and random numbers to losses."""

import contextlib
import copy
import itertools
import math
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass

import numpy as np
import torch
from timm.layers import convert_sync_batchnorm
from torch import nn

from sst_ray import devices, distributed, storage
from sst_ray.config.schedule import Schedule
from sst_ray.data.streaming.batches import Batch
from sst_ray.engine import checkpoint
from sst_ray.engine.interrupts import deferred_interrupts
from sst_ray.engine.pace import Pace
from sst_ray.engine.threads import ThreadChooser
from sst_ray.errors import Paused, RunError
from sst_ray.methods.objective import Losses, Objective


@dataclass
class Loop:
    objective: Objective
    schedule: Schedule
    steps: int
    seed: int
    checkpoint_url: str
    checkpoint_seconds: float
    precision: devices.Precision = "auto"
    compiled: bool = False
    deadline: float = math.inf  # as `time.time()`
    seconds: float = math.inf  # for all of the training, also what was done before a resume

    def run(
        self,
        batches_from: Callable[[int], Iterator[list[Batch]]],
        report: Callable[[Pace, dict[str, float], float], None],
    ) -> Pace:
        """Trains to the end of the schedule, from the checkpoint if there is one. Reports pace, losses and rate."""
        devices.keep_freed_memory()
        device = devices.best_device()
        dtype = devices.compute_dtype(device, self.precision)
        torch.backends.cudnn.benchmark = True
        module = self._shared(device, dtype)
        optimizer = self._optimizer()
        scaler = torch.amp.GradScaler(device.type, enabled=dtype == torch.float16)
        pace = Pace(self.steps)
        checkpoint.restore(self.checkpoint_url, self.objective, optimizer, pace)
        pace.steps = pace.step + max(1, round((1 - pace.done) * self.steps))  # the batch may have been another

        deadline = min(self.deadline, time.time() + (1 - pace.done) * self.seconds)
        clock = _Clock(pace.step)
        unreported: list[Losses] = []
        writing: Future[None] | None = None
        batches = batches_from(pace.step)

        def losses_of(module: nn.Module, batches: list[Batch], random: np.random.Generator) -> Losses:
            with (
                torch.autocast(device.type, dtype, enabled=dtype != torch.float32),
                distributed.batch_norm_scope(device),
            ):
                return module(batches, random)  # type: ignore[no-any-return]

        def accumulate_gradients(random: np.random.Generator) -> Losses:
            sums: Losses = {}
            for parts, share, is_last in self.objective.split_batches(next(batches)):
                with _syncing_gradients(module, is_last):
                    losses = losses_of(module, parts, random if is_last else copy.deepcopy(random))
                    scaler.scale(share * torch.stack(list(losses.values())).sum()).backward()
                sums = {name: sums.get(name, 0) + share * loss.detach() for name, loss in losses.items()}
            return sums

        # The number of threads changes the rounding, so it varies only where the clock decides the result anyway.
        free_threads = device.type == "cpu" and distributed.world() == 1 and self.schedule.seconds
        stopping, look_every = False, 1
        with (
            deferred_interrupts(self.checkpoint_url) as asked_to_stop,
            ThreadPoolExecutor(1) as writer,
            contextlib.closing(ThreadChooser()) as threads,
        ):
            while not (pace.finished or stopping):
                random = np.random.default_rng([self.seed, pace.step])
                _seed_dropout(device, int(random.integers(1 << 62)) + distributed.rank())
                rate = self.schedule.rate(*pace.advance())
                for group in optimizer.param_groups:
                    group["lr"] = rate * group["share"]
                unreported.append(accumulate_gradients(random))
                scaler.step(optimizer)
                scaler.update()
                optimizer.zero_grad()
                self.objective.on_step_end(pace.step)
                if free_threads:
                    threads.step_ended()

                # Reading the loss waits for the device, and agreeing on the time waits for the other workers.
                if pace.step % look_every and not pace.finished:
                    continue
                mine = {name: torch.stack([one[name] for one in unreported]).mean().item() for name in unreported[0]}
                unreported.clear()
                stopping = distributed.rank() == 0 and not pace.finished and asked_to_stop()
                due = stopping or (time.time() - clock.saved > self.checkpoint_seconds and not pace.finished)
                views = distributed.gather((mine, deadline - time.time(), clock.step_seconds(pace.step), due, stopping))
                losses = {name: sum(view[0][name] for view in views) / len(views) for name in mine}
                _, seconds_left, step_seconds, due, stopping = views[0]
                pace.steps_in_time = seconds_left / step_seconds
                is_early = pace.step - clock.first_step < 5
                look_every = 1 if is_early or step_seconds > 0.5 else 8
                if not math.isfinite(sum(losses.values())) or (
                    (due or pace.finished) and not self._weights_are_finite()
                ):
                    raise RunError(f"the loss is no longer a number at step {pace.step}. Lower the learning rate (lr)")
                if distributed.rank() == 0:
                    if due:
                        if writing:
                            writing.result()
                        content = checkpoint.snapshot(self.objective, optimizer, pace)
                        writing = writer.submit(storage.write_bytes, self.checkpoint_url, content)
                        clock.saved = time.time()
                    report(pace, losses, rate)
        if writing:
            writing.result()
        if stopping:
            raise Paused("it was interrupted")
        self.objective.on_train_end(
            lambda: losses_of(self.objective, next(self.objective.split_batches(next(batches)))[0], random), pace.step
        )
        return pace

    def _shared(self, device: torch.device, dtype: torch.dtype) -> nn.Module:
        """The objective as all workers train it together."""
        if distributed.has_sync_batch_norm(device):
            self.objective = convert_sync_batchnorm(self.objective)
        self.objective.on_train_start(device, dtype)
        if self.compiled:
            self.objective.compile_model(device)
        if distributed.world() == 1:
            return self.objective
        return nn.parallel.DistributedDataParallel(
            self.objective, broadcast_buffers=False, gradient_as_bucket_view=True
        )

    def _optimizer(self) -> torch.optim.Optimizer:
        schedule = self.schedule
        alike: dict[tuple[float, float], list[nn.Parameter]] = {}
        for name, parameter in self.objective.named_parameters():
            if parameter.requires_grad:
                decay = schedule.weight_decay * (schedule.optimizer == "sgd" or parameter.ndim > 1)
                alike.setdefault((self.objective.lr_factor(name), decay), []).append(parameter)
        groups = [{"params": some, "share": share, "weight_decay": decay} for (share, decay), some in alike.items()]
        if schedule.optimizer == "adamw":
            return torch.optim.AdamW(groups, betas=(schedule.momentum, 0.99), fused=True)
        sgd = torch.optim.SGD(groups, momentum=schedule.momentum, fused=True)
        # Fused SGD would leave its buffers uninitialised if the fp16 scaler skipped the first step.
        for parameter in itertools.chain(*alike.values()) if schedule.momentum else ():
            sgd.state[parameter]["momentum_buffer"] = torch.zeros_like(parameter)
        return sgd

    def _weights_are_finite(self) -> bool:
        return all(value.isfinite().all() for value in self.objective.state_dict().values())


class _Clock:
    def __init__(self, first_step: int) -> None:
        self.first_step = first_step
        self.saved = time.time()
        self._marks: list[tuple[int, float]] = []

    def step_seconds(self, step: int) -> float:
        """The recent time per step. The first step, which loads data and warms up, is not counted."""
        self._marks = [*self._marks[-8:], (step, time.time())]
        (first, start), (last, end) = self._marks[0], self._marks[-1]
        return max(1e-9, (end - start) / (last - first)) if last > first else 1e-9


def _syncing_gradients(module: nn.Module, wanted: bool) -> contextlib.AbstractContextManager[object]:
    is_shared = isinstance(module, nn.parallel.DistributedDataParallel)
    return module.no_sync() if is_shared and not wanted else contextlib.nullcontext()  # type: ignore[operator]


def _seed_dropout(device: torch.device, seed: int) -> None:
    if device.type == "cpu":
        torch.default_generator.manual_seed(seed)
    else:
        torch.get_device_module(device).manual_seed(seed)
