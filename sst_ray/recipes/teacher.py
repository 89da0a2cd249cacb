"""The frozen teacher of `auto`: which network at which size, and the best head that the labels alone give it."""

import math
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import pyarrow as pa
import safetensors.torch
import torch

from sst_ray import storage
from sst_ray.models.origins import Origin
from sst_ray.models.store import load_description, load_model, save_model, tensors_to_bytes
from sst_ray.recipes.board import Candidate, Scored, in_order_of
from sst_ray.recipes.measure import inference_rate
from sst_ray.recipes.run import Run
from sst_ray.stages.predict import Outputs, Predict
from sst_ray.stages.stage import Record, model_folder
from sst_ray.tasks.targets import class_numbers, matrix
from sst_ray.teaching.linear import Head
from sst_ray.teaching.probe import fit_probes

_BASELINE_SHARE = 0.4  # the most of the budget that embedding the labelled sets may take
_CHEAP_SHARE = 0.15  # a larger input that takes no more of the budget than this need only be better
_COST_POWER = 2.15  # how a transformer's time grows with the side of its input
_CLEARLY = 3  # otherwise it must be better by this many standard errors


@dataclass
class Trunk:
    """The teacher's backbone. Heads differ only in a matrix, so each image goes through it once."""

    run: Run
    key: str

    @cached_property
    def taps(self) -> int:
        return len(load_description(model_folder(self.run.store, self.key)).taps)

    @cached_property
    def size(self) -> int:
        return load_description(model_folder(self.run.store, self.key)).size

    def embedding(self, name: str, rows: pa.Table, outputs: Outputs | None = None, **options: object) -> Predict:
        return self.run.prediction(name, self.key, rows, outputs or Outputs(embedding=True), **options)

    def embed(self, name: str, rows: pa.Table, outputs: Outputs | None = None) -> torch.Tensor:
        stage = self.embedding(name, rows, outputs)
        self.run.on_one_worker(stage)
        return embeddings_of(in_order_of(rows, stage.result(["key", "embedding"])))

    @cached_property
    def labelled(self) -> torch.Tensor:
        return self.embed(f"baseline/embed-{self.size}px", self.run.inputs.labeled)

    @cached_property
    def judges(self) -> dict[str, tuple[torch.Tensor, np.ndarray]]:
        inputs = self.run.inputs
        return {
            name: (self.embed(f"baseline/embed-{name}-{self.size}px", rows), class_numbers(rows, inputs.classes))
            for name, rows in (("val", inputs.val), ("test", inputs.test))
            if rows is not None
        }

    def store_head(self, folder: str, head: Head, **tensors: torch.Tensor) -> None:
        model = load_model(model_folder(self.run.store, self.key))
        model.head.load_state_dict({"weight": head.weight.T, "bias": head.bias})
        save_model(model, f"{folder}/model")
        content = tensors_to_bytes({"weight": head.weight.clone(), "bias": head.bias, **tensors})
        storage.write_bytes(f"{folder}/head.safetensors", content)

    def stored_head(self, key: str) -> dict[str, torch.Tensor]:
        return safetensors.torch.load(storage.read_bytes(f"{self.run.store}/{key}/head.safetensors"))

    def held_out(self, key: str) -> Scored:
        """The cross-validation that was stored with a head."""
        return Scored(self.stored_head(key)["held_out"].numpy(), true_classes(self.run).numpy())

    def candidate(self, name: str, key: str) -> Candidate:
        stored = self.stored_head(key)
        head = Head(stored["weight"], stored["bias"])
        scored = {
            name: Scored(head(seen.float()).softmax(1).numpy(), truth) for name, (seen, truth) in self.judges.items()
        }
        return Candidate(name, key, scored.get("val") or self.held_out(key), scored.get("test"))


@dataclass
class Probed:
    """A trunk with the best head that the labels alone give it."""

    trunk: Trunk
    key: str
    taps: str  # the choice of taps for heads that also learn from the stream

    def beats(self, other: "Probed", by_errors: float) -> bool:
        return self.trunk.held_out(self.key).beats(other.trunk.held_out(other.key), by_errors)


def embeddings_of(table: pa.Table) -> torch.Tensor:
    return torch.from_numpy(matrix(table, "embedding"))


def true_classes(run: Run) -> torch.Tensor:
    return torch.from_numpy(class_numbers(run.inputs.labeled, run.inputs.classes))


def teacher_origin(run: Run, gpus: bool) -> Origin:
    settings = run.settings
    if settings.init != "pretrained":
        return Origin.of(settings.auto.teacher or settings.model, settings.init)
    return Origin.of(settings.auto.teacher, settings.init, "dinov2-base" if gpus else "dinov2-small")


def labels_only_teacher(run: Run) -> tuple[Probed, Probed]:
    """The best probe, and the one to label the stream with: a larger input does that only where it pays."""
    inputs = run.inputs
    origin = teacher_origin(run, gpus=False)
    _trunk(run, origin, _small_size(run, origin))  # missing weights are refused before Ray starts
    origin = teacher_origin(run, run.phase.decide("gpus", lambda: run.runtime.gpus))
    small = _small_size(run, origin)
    trunks = [_trunk(run, origin, small)]
    rate = inference_rate(run, trunks[0].key, workers=1)

    def affordable_size() -> int:
        images = sum(len(rows) for rows in (inputs.labeled, inputs.val, inputs.test) if rows is not None)
        run.require(images / rate + 5)
        if run.settings.auto.teacher_size or not origin.patch:
            return small
        spare = max(0, _BASELINE_SHARE * run.phase.left() * rate - len(inputs.labeled)) / images
        largest = 336 if run.runtime.gpus and inputs.side > 224 else 224
        size = origin.patch * math.floor(min(largest, small * spare ** (1 / _COST_POWER)) / origin.patch)
        return size if size > 1.2 * small else small

    if (large := run.phase.decide("largest teacher size", affordable_size)) > small:
        trunks.append(_trunk(run, origin, large))
    probes = [_probe(trunk) for trunk in trunks]
    cheaper, larger = probes[0], probes[-1]
    seconds = sum(len(segment.rows) for segment in run.phase.segments) * (large / small) ** _COST_POWER
    cheap = seconds / inference_rate(run, cheaper.trunk.key) < _CHEAP_SHARE * (run.phase.budget or 0)
    best, teacher = (larger if larger.beats(cheaper, margin) else cheaper for margin in (0, 0 if cheap else _CLEARLY))
    return best, teacher


def _small_size(run: Run, origin: Origin) -> int:
    return run.settings.auto.teacher_size or origin.suitable_size(1 if origin.patch else run.inputs.side)


def _trunk(run: Run, origin: Origin, size: int) -> Trunk:
    depth = origin.depth
    taps = sorted({depth // 3 - 1, depth // 2 - 1, 2 * depth // 3 - 1, *range(depth - 3, depth)}) if depth > 5 else []
    description = origin.describe(run.inputs.classes, run.inputs.side, size).model_copy(update={"taps": taps})
    return Trunk(run, run.new_model(origin, description, 0))


def _probe(trunk: Trunk) -> Probed:
    run, embeddings = trunk.run, trunk.labelled

    def work(folder: str) -> Record:
        probes = fit_probes(embeddings, true_classes(run), len(run.inputs.classes), trunk.taps)
        trunk.store_head(folder, probes[0].head, held_out=probes[0].held_out)
        # With a stream to estimate their covariance from, more taps do better than the last alone.
        wide = next(probe.choice for probe in probes if probe.choice != "last")
        return {"images": len(embeddings), "taps": probes[0].choice, "taps_for_stream": wide}

    stage = run.here(f"baseline/probe-{trunk.size}px", ["probe", trunk.embedding("", run.inputs.labeled).key], work)
    return Probed(trunk, stage.key, (stage.record() or {})["taps_for_stream"])
