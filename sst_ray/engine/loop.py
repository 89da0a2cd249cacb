"""The one training loop. An objective is a module that maps a step's batches and random numbers to losses."""

import contextlib
import copy
import itertools
import math
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import NamedTuple, TypeVar

import numpy as np
import torch
from timm.layers import convert_sync_batchnorm
from torch import nn

from sst_ray import devices, distributed
from sst_ray.config.schedule import Schedule
from sst_ray.data.streaming.batches import Batch
from sst_ray.engine import checkpoint
from sst_ray.engine.interrupts import deferred_interrupts
from sst_ray.engine.threads import ThreadChooser
from sst_ray.engine.training_progress import TrainingProgress
from sst_ray.errors import Paused, RunError
from sst_ray.methods.objective import Losses, Objective

T = TypeVar("T")
_EARLY_STEPS = 5  # each is logged, to learn soon how long a step takes
_SLOW_STEP_SECONDS = 0.5  # and so is each step that takes longer than this
_LOG_EVERY = 8  # the others


class StepLog(NamedTuple):
    """The state of training after a step. It is the same on all workers, but for the checkpoint."""

    step: int
    done: float  # the share of the schedule
    losses: dict[str, float]  # the means over the workers, and over the steps since the last log
    rate: float
    seconds: float  # since the loop started, by the first worker's clock
    checkpoint_step: int | None  # of the last checkpoint that this worker has written whole

    @property
    def loss(self) -> float:
        return sum(self.losses.values())


@dataclass
class Loop:
    """Trains an objective on all workers, with mixed precision, checkpoints and a deadline."""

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

    def run(self, batches_from: Callable[[int], Iterator[list[Batch]]], log: Callable[[StepLog], None]) -> int:
        """Trains to the end of the schedule, from the checkpoint if there is one. Returns the number of steps."""
        self._set_up()
        progress = self._resume()
        deadline = min(self.deadline, time.time() + (1 - progress.done) * self.seconds)
        timer, batches = _StepTimer(progress.step, deadline), batches_from(progress.step)
        unlogged: list[Losses] = []
        pausing, log_every = False, 1
        with (
            deferred_interrupts(self.checkpoint_url) as should_pause,
            checkpoint.Writer(self.checkpoint_url, self.checkpoint_seconds) as writer,
            contextlib.closing(ThreadChooser()) as threads,
        ):
            while not (progress.finished or pausing):
                random = np.random.default_rng([self.seed, progress.step])
                rate = self.schedule.rate(*progress.advance())
                unlogged.append(self._step(batches, random, rate))
                self.objective.on_step_end(progress.step)
                if self._may_vary_threads:
                    threads.step_ended()

                # Reading the loss waits for the device, and agreeing on the time waits for the other workers.
                if progress.step % log_every and not progress.finished:
                    continue
                own = {name: torch.stack([step[name] for step in unlogged]).mean().item() for name in unlogged[0]}
                unlogged.clear()
                pausing = distributed.rank() == 0 and not progress.finished and should_pause()
                saving = pausing or (writer.is_due() and not progress.finished)
                losses, (times, saving, pausing) = _agree(own, (timer.read(progress.step), saving, pausing))
                progress.steps_in_time = times.left / times.per_step
                is_early = progress.step - timer.first_step < _EARLY_STEPS
                log_every = 1 if is_early or times.per_step > _SLOW_STEP_SECONDS else _LOG_EVERY
                self._check_finite(losses, progress.step, weights=saving or progress.finished)
                if saving and distributed.rank() == 0:
                    writer.save(self.objective, self._optimizer, progress)
                log(StepLog(progress.step, progress.done, losses, rate, times.elapsed, writer.written_step))
        if pausing:
            raise Paused("it was interrupted")
        self.objective.on_train_end(
            lambda: self._losses(self.objective, next(self.objective.split_batches(next(batches)))[0], random),
            progress.step,
        )
        return progress.step

    def _set_up(self) -> None:
        devices.keep_freed_memory()
        torch.backends.cudnn.benchmark = True
        self._device = devices.best_device()
        self._dtype = devices.compute_dtype(self._device, self.precision)
        self._module = self._data_parallel()
        self._optimizer = make_optimizer(self.objective, self.schedule)
        self._scaler = torch.amp.GradScaler(self._device.type, enabled=self._dtype == torch.float16)

    def _resume(self) -> TrainingProgress:
        progress = TrainingProgress(self.steps)
        checkpoint.restore(self.checkpoint_url, self.objective, self._optimizer, progress)
        progress.steps = progress.step + max(1, round((1 - progress.done) * self.steps))  # the batch may have changed
        return progress

    @property
    def _may_vary_threads(self) -> bool:
        """The number of threads changes the rounding, so it varies only where the clock decides the result anyway."""
        return self._device.type == "cpu" and distributed.world() == 1 and bool(self.schedule.seconds)

    def _step(self, batches: Iterator[list[Batch]], random: np.random.Generator, rate: float) -> Losses:
        """One step of the optimizer, with the gradients of all micro-batches added up."""
        _seed_dropout(self._device, int(random.integers(1 << 62)) + distributed.rank())
        for group in self._optimizer.param_groups:
            group["lr"] = rate * group["share"]
        sums: Losses = {}
        for micro_batch, share, is_last in self.objective.split_batches(next(batches)):
            with _syncing_gradients(self._module, is_last):
                losses = self._losses(self._module, micro_batch, random if is_last else copy.deepcopy(random))
                self._scaler.scale(share * torch.stack(list(losses.values())).sum()).backward()
            sums = {name: sums.get(name, 0) + share * loss.detach() for name, loss in losses.items()}
        self._scaler.step(self._optimizer)
        self._scaler.update()
        self._optimizer.zero_grad()
        return sums

    def _losses(self, module: nn.Module, batches: list[Batch], random: np.random.Generator) -> Losses:
        with (
            torch.autocast(self._device.type, self._dtype, enabled=self._dtype != torch.float32),
            distributed.batch_norm_scope(self._device),
        ):
            return module(batches, random)  # type: ignore[no-any-return]

    def _data_parallel(self) -> nn.Module:
        """The objective on its device, wrapped so that all workers train it together."""
        if distributed.has_sync_batch_norm(self._device):
            self.objective = convert_sync_batchnorm(self.objective)
        self.objective.on_train_start(self._device, self._dtype)
        if self.compiled:
            self.objective.compile_model(self._device)
        if distributed.world() == 1:
            return self.objective
        return nn.parallel.DistributedDataParallel(
            self.objective, broadcast_buffers=False, gradient_as_bucket_view=True
        )

    def _check_finite(self, losses: dict[str, float], step: int, weights: bool) -> None:
        tensors = self.objective.state_dict().values() if weights else ()
        if not (math.isfinite(sum(losses.values())) and all(tensor.isfinite().all() for tensor in tensors)):
            raise RunError(f"the loss is no longer a number at step {step}. Lower the learning rate (lr)")


def make_optimizer(objective: Objective, schedule: Schedule) -> torch.optim.Optimizer:
    """Each group of parameters has the `share` of the schedule's learning rate that it gets."""
    alike: dict[tuple[float, float], list[nn.Parameter]] = {}
    for name, parameter in objective.named_parameters():
        if parameter.requires_grad:
            decay = schedule.weight_decay * (schedule.optimizer == "sgd" or parameter.ndim > 1)
            alike.setdefault((objective.lr_factor(name), decay), []).append(parameter)
    groups = [{"params": some, "share": share, "weight_decay": decay} for (share, decay), some in alike.items()]
    if schedule.optimizer == "adamw":
        return torch.optim.AdamW(groups, betas=(schedule.momentum, 0.99), fused=True)
    sgd = torch.optim.SGD(groups, momentum=schedule.momentum, fused=True)
    # Fused SGD would leave its buffers uninitialised if the fp16 scaler skipped the first step.
    for parameter in itertools.chain(*alike.values()) if schedule.momentum else ():
        sgd.state[parameter]["momentum_buffer"] = torch.zeros_like(parameter)
    return sgd


class _Seconds(NamedTuple):
    elapsed: float
    left: float  # until the deadline
    per_step: float  # of late, and without the first step, which loads data and warms up


class _StepTimer:
    def __init__(self, first_step: int, deadline: float) -> None:
        self.first_step, self._start, self._deadline = first_step, time.time(), deadline
        self._readings: list[tuple[int, float]] = []

    def read(self, step: int) -> _Seconds:
        now = time.time()
        self._readings = [*self._readings[-8:], (step, now)]
        earlier_step, then = self._readings[0]
        per_step = (now - then) / (step - earlier_step) if step > earlier_step else 0
        return _Seconds(now - self._start, self._deadline - now, max(1e-9, per_step))


def _agree(losses: dict[str, float], state: T) -> tuple[dict[str, float], T]:
    """The means of the workers' losses and the first worker's state, in one collective."""
    each, states = zip(*distributed.gather((losses, state)), strict=True)
    return {name: sum(own[name] for own in each) / len(each) for name in losses}, states[0]


def _syncing_gradients(module: nn.Module, wanted: bool) -> contextlib.AbstractContextManager[object]:
    is_shared = isinstance(module, nn.parallel.DistributedDataParallel)
    return module.no_sync() if is_shared and not wanted else contextlib.nullcontext()  # type: ignore[operator]


def _seed_dropout(device: torch.device, seed: int) -> None:
    if device.type == "cpu":
        torch.default_generator.manual_seed(seed)
    else:
        torch.get_device_module(device).manual_seed(seed)
