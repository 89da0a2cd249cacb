"""How fast a job's models run, for a dry run: as stated in the settings, or measured on this machine."""

import tempfile
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any, TypeVar

import numpy as np
import torch
from torch.utils.flop_counter import FlopCounterMode

from sst_ray import devices, storage
from sst_ray.config.run import RunSettings
from sst_ray.config.schedule import Schedule
from sst_ray.data.images.load import Canvas, shape_in
from sst_ray.data.rows import make_rows, with_targets
from sst_ray.engine.on_noise import train_on_noise
from sst_ray.methods.objective import Setup
from sst_ray.models.classifier import Classifier
from sst_ray.models.dense import DenseNetwork
from sst_ray.models.description import Description
from sst_ray.models.spec import ModelSpec
from sst_ray.planning.estimates import Footprint
from sst_ray.planning.job import STEP_COST, Hardware
from sst_ray.planning.plan import FitPlan
from sst_ray.run.inputs import Inputs
from sst_ray.run.throughput import decoding_seconds, inference_rate, untrained
from sst_ray.runtime.base import POOL_START_SECONDS, TRAINER_START_SECONDS
from sst_ray.tasks.targets import with_hard_targets

T = TypeVar("T")
_STEPS = 5
_MOST_STEP_SECONDS = 1.0  # a larger batch is measured in part
_STATED_BATCH = 256  # from which a labelling rate follows, where only steps are stated


@dataclass
class DryRunCosts:
    settings: RunSettings
    inputs: Inputs
    known: dict[str, Any]

    @property
    def method(self) -> str:
        if self._is_stated:
            return "Speeds are as stated. A model with none stated is scaled from another by its arithmetic."
        others = f", as if each of {self._speedup} workers were like it" if self._speedup > 1 else ""
        return f"Speeds were measured on this machine{others}. To price other hardware, state `estimate.step_seconds`."

    @cached_property
    def hardware(self) -> Hardware:
        """Stated speeds are taken to be those of GPUs."""
        workers, gpus = self.settings.workers or self._speedup, self._is_stated or devices.has_gpu()
        cpus = torch.get_num_threads() * self._speedup
        if self.settings.inline:
            return Hardware(workers, gpus, cpus)
        return Hardware(
            workers,
            gpus,
            cpus,
            TRAINER_START_SECONDS,
            TRAINER_START_SECONDS,
            POOL_START_SECONDS,
            POOL_START_SECONDS * gpus,
        )

    def inference(self, network: Description) -> float:
        stated = self.settings.estimate
        if stated.label_rate:
            rate = 1 / self._scaled({name: 1 / rate for name, rate in stated.label_rate.items()}, network)
        elif self._is_stated:
            rate = _STATED_BATCH * STEP_COST / self._scaled(stated.step_seconds, network)
        else:
            rate = self._speedup * self._once("rate", network, lambda: inference_rate(network, self.settings.precision))
        return rate / self.hardware.workers

    def decoding(self, network: Description) -> float:
        if self.settings.estimate.stream or self._is_stated:
            return 0
        return self._once("decoding", network, lambda: decoding_seconds(self.inputs, network))

    def step_seconds(self, network: Description, fit: FitPlan) -> float:
        if self._is_stated:
            return self._scaled(self.settings.estimate.step_seconds, network)
        objective, batch = fit.objective, fit.schedule.batch
        if fit.sets[1:] and objective in ("fixmatch_ra", "adaptive_match"):  # each unlabelled image counts twice
            return (1 + fit.shares[0]) * self.step_seconds(network, fit.but(objective="supervised"))
        here = self.inference(network) * self.hardware.workers / self._speedup
        trial = fit.schedule.but(batch=int(np.clip(_MOST_STEP_SECONDS * here / STEP_COST, 2, batch)))
        # EWC's penalty needs an earlier task, and costs next to nothing.
        options = {key: value for key, value in fit.options.items() if value != "ewc"}
        options |= {"weigh": False} if "weigh" in options else {}
        about = [trial.batch, trial.optimizer, objective, {**options, "strength": 0}]
        seconds = self._once(
            about, network, lambda: _step_seconds(network, trial, objective, options, self.settings.precision)
        )
        return seconds * batch / trial.batch / self._speedup

    def footprint(self, network: Description) -> Footprint:
        return self._once("footprint", network, lambda: footprint_of(network))

    @property
    def _is_stated(self) -> bool:
        return bool(self.settings.estimate.step_seconds)

    @property
    def _speedup(self) -> int:
        """Workers on this machine's own CPU share its cores."""
        elsewhere = self.settings.address or devices.has_gpu()
        return (self.settings.workers or max(1, torch.cuda.device_count())) if elsewhere else 1

    def _scaled(self, stated: dict[str, float], network: Description) -> float:
        seconds = {ModelSpec.of(name, "scratch").architecture: value for name, value in stated.items()}
        if network.architecture in seconds:
            return seconds[network.architecture]
        name = next(iter(seconds))
        other = network.model_copy(update={"architecture": name, "stem_stride": None, "taps": []})
        return seconds[name] * self.footprint(network).operations / self.footprint(other).operations

    def _once(self, about: Any, network: Description, find: Callable[[], T]) -> T:
        key = storage.digest([about, network.model_dump(mode="json")])
        if key not in self.known:
            self.known[key] = find()
        return self.known[key]  # type: ignore[no-any-return]


def footprint_of(description: Description) -> Footprint:
    with torch.device("meta"):
        model, frame, kept = untrained(description).to("meta").train(), description.frame, {}
        images = torch.zeros(2, 3, *(frame[:2] if isinstance(frame, Canvas) else [description.read_size] * 2))

        def keep(tensor: torch.Tensor) -> torch.Tensor:
            kept[id(tensor)] = tensor.numel() * (not isinstance(tensor, torch.nn.Parameter))
            return tensor

        with FlopCounterMode(display=False) as counter, torch.autograd.graph.saved_tensors_hooks(keep, lambda x: x):
            if isinstance(model, DenseNetwork):
                model.outputs_at(model.feature_maps(images), torch.zeros(2, model.points, 2))
            elif isinstance(model, Classifier):
                model(model.normalise(images))
    return Footprint(counter.get_total_flops() / 2, sum(kept.values()), sum(p.numel() * 4 for p in model.parameters()))


def _step_seconds(
    description: Description, schedule: Schedule, objective: str, options: dict[str, Any], precision: devices.Precision
) -> float:
    frame, rows = description.frame, make_rows(["0"], label="0")
    rows = with_targets(rows, rows) if isinstance(frame, Canvas) else with_hard_targets(rows, ["0"])
    with tempfile.TemporaryDirectory() as store:
        setup = Setup(untrained(description), [rows], [schedule.batch], schedule, options, 0, store, "")
        ends = train_on_noise(objective, setup, [shape_in(frame, rows)], _STEPS, precision)
    return float(np.median(np.diff(ends)[1:]))
