"""How large a job's data is and how fast its models run, for a dry run: stated in the settings, or measured here."""

import tempfile
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple, TypeVar

import numpy as np
import pyarrow as pa
import torch
from torch.utils.flop_counter import FlopCounterMode

from sst_ray import devices, storage
from sst_ray.config.run import RunSettings
from sst_ray.config.schedule import Schedule
from sst_ray.data.images.encoding import Encoding
from sst_ray.data.images.load import Canvas, load, shape_in, typical_side
from sst_ray.data.rows import make_rows, with_targets
from sst_ray.data.streaming.stream import Segment
from sst_ray.engine.on_noise import train_on_noise
from sst_ray.methods.objective import Setup
from sst_ray.models.classifier import Classifier
from sst_ray.models.dense import Dense
from sst_ray.models.description import Description
from sst_ray.models.network import Network
from sst_ray.models.origins import Origin
from sst_ray.recipes.measure import STEP_COST, rate_here
from sst_ray.recipes.pixels.run import PixelInputs
from sst_ray.recipes.self_training import TrainInputs
from sst_ray.recipes.session import recipe_for
from sst_ray.run.inputs import Inputs, Sources
from sst_ray.tasks.targets import with_hard_targets

T = TypeVar("T")
_STEPS = 5
_MOST_STEP_SECONDS = 1.0  # a larger batch is measured in part


class Bulk(NamedTuple):
    operations: float  # of one image's forward pass
    activation_bytes: int  # that training keeps for each image
    weight_bytes: int


@dataclass
class Gauge:
    settings: RunSettings
    known: dict[str, Any] = field(default_factory=dict)

    @property
    def is_stated(self) -> bool:
        return bool(self.settings.estimate.step_seconds)

    @property
    def method(self) -> str:
        if self.is_stated:
            return "Speeds are as stated. A model with none stated is scaled from another by its arithmetic."
        others = f", as if each of {self._speedup} workers were like it" if self._speedup > 1 else ""
        return f"Speeds were measured on this machine{others}. To price other hardware, state `estimate.step_seconds`."

    @cached_property
    def inputs(self) -> Inputs:
        settings, stated = self.settings, self.settings.estimate
        if not stated.stream:
            sources = Sources(settings, None)
            about = settings.model_dump(
                mode="json", include={*settings.source_keys, "shots", "split_classes", "probe_shots"}
            )
            return self._once(about, lambda: recipe_for(settings).read_inputs(settings, sources))
        counted = {
            "stream": [Segment("", 0, _blank(images), "") for images in stated.stream],
            "labeled": _blank(stated.labeled),
            "val": None,
            "test": _blank(stated.test) if stated.test else None,
            "classes": list(map(str, range(stated.classes))),
            "side": stated.side,
        }
        if (task := getattr(settings, "task", None)) not in ("segment", "normals"):
            return TrainInputs(**counted)  # type: ignore[arg-type]
        encoding = Encoding(kind="normals" if task == "normals" else "grey")
        counted |= {"classes": []} if task == "normals" else {}
        return PixelInputs(**counted, encoding=encoding, shape=(stated.side, stated.side * 4 // 3))  # type: ignore[arg-type]

    @property
    def side(self) -> int:
        if isinstance(self.inputs, TrainInputs):
            return self.inputs.side
        return typical_side(self.inputs.stream[-1].rows, self.settings.framing)

    def bulk(self, description: Description) -> Bulk:
        return self._once(["bulk", description.model_dump(mode="json")], lambda: _bulk(description))

    def image_seconds(self, description: Description) -> float:
        """Of inference, on all workers."""
        rates = self.settings.estimate.label_rate
        if rates:
            return self._scaled({name: 1 / rate for name, rate in rates.items()}, description)
        if self.is_stated:
            return self._scaled(self.settings.estimate.step_seconds, description) / 256 / STEP_COST
        about = ["rate", description.model_dump(mode="json")]
        return 1 / self._once(about, lambda: rate_here(_random(description), self.settings.precision)) / self._speedup

    def step_seconds(
        self, description: Description, schedule: Schedule, objective: str, options: dict[str, Any]
    ) -> float:
        if self.is_stated:
            return self._scaled(self.settings.estimate.step_seconds, description)
        fitting = _MOST_STEP_SECONDS / STEP_COST / self.image_seconds(description) / self._speedup
        trial = schedule.but(batch=int(np.clip(fitting, 2, schedule.batch)))
        about = [
            description.model_dump(mode="json"),
            trial.batch,
            trial.optimizer,
            objective,
            {**options, "strength": 0},
        ]
        seconds = self._once(
            about, lambda: _step_seconds(description, trial, objective, options, self.settings.precision)
        )
        return seconds * schedule.batch / trial.batch / self._speedup

    def decode_seconds(self, description: Description) -> float:
        """What reading an image adds. Beside a GPU, other cores do it meanwhile."""
        if self.settings.estimate.stream or self.is_stated or devices.best_device().type != "cpu":
            return 0

        def measure() -> float:
            source = self.inputs.stream[-1].rows if self.inputs.stream else self.inputs.labeled
            assert source is not None
            rows, start = source.slice(0, 48), time.process_time()
            load(rows, description.read_size)
            return (time.process_time() - start) / len(rows) / torch.get_num_threads()

        return self._once(["decode", description.read_size], measure) / self._speedup

    @property
    def _speedup(self) -> int:
        """Workers on this machine's own CPU share its cores."""
        elsewhere = self.settings.address or devices.best_device().type == "cuda"
        return (self.settings.workers or max(1, torch.cuda.device_count())) if elsewhere else 1

    def _scaled(self, stated: dict[str, float], description: Description) -> float:
        seconds = {Origin.of(name, "scratch").architecture: value for name, value in stated.items()}
        if description.architecture in seconds:
            return seconds[description.architecture]
        name = next(iter(seconds))
        other = description.model_copy(update={"architecture": name, "stem_stride": None, "taps": []})
        return seconds[name] * self.bulk(description).operations / self.bulk(other).operations

    def _once(self, about: Any, find: Callable[[], T]) -> T:
        key = storage.digest(about)
        if key not in self.known:
            self.known[key] = find()
        return self.known[key]  # type: ignore[no-any-return]


def _blank(count: int) -> pa.Table:
    return pa.table({"key": pa.nulls(count)})


def _random(description: Description) -> Network:
    """Speed does not depend on the weights, so none are downloaded."""
    return Origin(description.architecture, "scratch").build(description, 0)


def _bulk(description: Description) -> Bulk:
    with torch.device("meta"):
        model, frame, kept = _random(description).to("meta").train(), description.frame, {}
        images = torch.zeros(2, 3, *(frame[:2] if isinstance(frame, Canvas) else [description.read_size] * 2))

        def keep(tensor: torch.Tensor) -> torch.Tensor:
            kept[id(tensor)] = tensor.numel() * (not isinstance(tensor, torch.nn.Parameter))
            return tensor

        with FlopCounterMode(display=False) as counter, torch.autograd.graph.saved_tensors_hooks(keep, lambda x: x):
            if isinstance(model, Dense):
                model.at(model.maps(images), torch.zeros(2, model.points, 2))
            elif isinstance(model, Classifier):
                model(model.normalise(images))
    return Bulk(counter.get_total_flops() / 2, sum(kept.values()), sum(p.numel() * 4 for p in model.parameters()))


def _step_seconds(
    description: Description, schedule: Schedule, objective: str, options: dict[str, Any], precision: devices.Precision
) -> float:
    frame, rows = description.frame, make_rows(["0"], label="0")
    rows = with_targets(rows, rows) if isinstance(frame, Canvas) else with_hard_targets(rows, ["0"])
    with tempfile.TemporaryDirectory() as store:
        setup = Setup(_random(description), [rows], [schedule.batch], schedule, options, 0, store, "")
        ends = train_on_noise(objective, setup, [shape_in(frame, rows)], _STEPS, precision)
    return float(np.median(np.diff(ends)[1:]))
