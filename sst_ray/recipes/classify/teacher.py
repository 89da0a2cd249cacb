"""The frozen teacher of `auto`: which network at which size, and the best head that the labels alone give it."""

import math
from dataclasses import dataclass
from functools import cached_property, partial
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import safetensors.torch
import torch

from sst_ray import storage
from sst_ray.data.images.near_copies import near_copy_groups
from sst_ray.devices import Precision
from sst_ray.engine.predict import Predict
from sst_ray.engine.predictor import Outputs
from sst_ray.engine.stage import Record
from sst_ray.evaluation.class_scores import ClassScores
from sst_ray.methods.linear import Head
from sst_ray.methods.outliers import noise_images, unsure_of
from sst_ray.methods.probe import fit_probes
from sst_ray.models.origins import Origin
from sst_ray.models.store import load_model, model_folder, save_model, tensors_to_bytes
from sst_ray.recipes.board import Candidate
from sst_ray.recipes.classify.run import Run
from sst_ray.recipes.measure import inference_rate
from sst_ray.run.labelling import in_order_of
from sst_ray.run.revisions import revised
from sst_ray.run.run import CLOSING_SECONDS
from sst_ray.tasks.image_predictor import ImagePredictor
from sst_ray.tasks.targets import class_numbers, matrix

_BASELINE_SHARE = 0.4  # the most of the budget that embedding the labelled sets may take
_CHEAP_SHARE = 0.8  # a larger input that labels all the stream in this share of the budget need only be better
_USUAL_SIZE, _LARGEST_SIZE = 224, 448
_COST_POWER = 2.2  # how a transformer's time grows with the side of its input
_NOISE_IMAGES = 32
_CLEARLY = 3  # otherwise it must be better by this many standard errors


@dataclass
class FrozenBackbone:
    """The teacher's backbone. Heads differ only in a matrix, so each image goes through it once."""

    run: Run
    origin: Origin
    key: str
    taps: int
    size: int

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
    def judges(self) -> dict[str, tuple[torch.Tensor, np.ndarray, np.ndarray | None]]:
        """Each set's embeddings, classes and groups of near-copies. A test set is taken as it is given."""
        inputs = self.run.inputs
        return {
            name: (
                self.embed(f"baseline/embed-{name}-{self.size}px", rows),
                class_numbers(rows, inputs.classes),
                near_copy_groups(rows) if name == "val" else None,
            )
            for name, rows in (("val", inputs.val), ("test", inputs.test))
            if rows is not None
        }

    @cached_property
    def _noise(self) -> torch.Tensor:
        embed = partial(_embedded_noise, model_folder(self.run.store, self.key), self.run.settings.precision)
        return torch.tensor(self.run.runtime.call(embed))

    def store_head(self, folder: str, head: Head, usual: torch.Tensor, **tensors: torch.Tensor) -> None:
        """The head is first made unsure of noise, with as little change as may be for the `usual` embeddings."""
        head = unsure_of(head, self._noise, usual)
        model = load_model(model_folder(self.run.store, self.key))
        model.head.load_state_dict({"weight": head.weight.T, "bias": head.bias})
        save_model(model, f"{folder}/model")
        content = tensors_to_bytes({"weight": head.weight.clone(), "bias": head.bias, **tensors})
        storage.write_bytes(f"{folder}/head.safetensors", content)

    def stored_head(self, key: str) -> dict[str, torch.Tensor]:
        return safetensors.torch.load(storage.read_bytes(f"{self.run.store}/{key}/head.safetensors"))

    def held_out(self, key: str) -> ClassScores:
        """The cross-validation that was stored with a head."""
        return self.run.labels.scored(self.stored_head(key)["held_out"])

    def candidate(self, name: str, key: str) -> Candidate:
        stored = self.stored_head(key)
        head = Head(stored["weight"], stored["bias"])
        scored = {
            name: ClassScores(head(seen.float()).softmax(1).numpy(), truth, groups=groups)
            for name, (seen, truth, groups) in self.judges.items()
        }
        return Candidate(name, key, scored.get("val") or self.held_out(key), scored.get("test"))


@dataclass
class Probed:
    """A trunk with the best head that the labels alone give it."""

    trunk: FrozenBackbone
    key: str
    taps: str  # the choice of taps for heads that also learn from the stream

    def beats(self, other: "Probed", by_errors: float) -> bool:
        return self.trunk.held_out(self.key).beats(other.trunk.held_out(other.key), by_errors)


class Probes(NamedTuple):
    best: Probed
    teacher: Probed  # labels the stream; a larger input does that only where it pays
    quickest: Probed


def embeddings_of(table: pa.Table) -> torch.Tensor:
    return torch.from_numpy(matrix(table, "embedding"))


def _embedded_noise(folder: str, precision: Precision) -> np.ndarray:
    engine = ImagePredictor(load_model(folder), precision)
    return engine(noise_images(_NOISE_IMAGES, engine.model.description.read_size)).embeddings


def _teacher_origin(run: Run, gpus: bool) -> Origin:
    settings = run.settings
    if settings.init != "pretrained":
        return Origin.of(settings.auto.teacher or settings.model, settings.init)
    named = settings.model if settings.model and "dinov2" in settings.model else None
    return Origin.of(settings.auto.teacher or named, settings.init, "dinov2-base" if gpus else "dinov2-small")


def other_architecture(run: Run) -> Origin | None:
    """What --model asks for, unless that is the teacher's own architecture."""
    wanted = Origin.of(run.settings.model, run.settings.init) if run.settings.model else None
    return None if wanted == _teacher_origin(run, gpus=False) and wanted and wanted.patch else wanted


def labels_only_teacher(run: Run, network_seconds: float) -> Probes:
    """Probes at a small input and, if time allows, a large one. The budget must leave `network_seconds` of training."""
    inputs, settings = run.inputs, run.settings
    given = settings.auto.teacher_size or (None if other_architecture(run) else settings.size)

    def smallest(origin: Origin) -> FrozenBackbone:
        return _trunk(run, origin, given or origin.suitable_size(1 if origin.patch else inputs.side))

    smallest(_teacher_origin(run, gpus=False))  # so that missing weights are refused before Ray starts
    small = smallest(_teacher_origin(run, run.phase.decide("gpus", lambda: run.runtime.gpus)))
    rate, pool_rate = inference_rate(run, small.key, workers=1), inference_rate(run, small.key)
    labelled_seconds = sum(len(rows) for rows in (inputs.labeled, inputs.val, inputs.test) if rows is not None) / rate
    stream_seconds = sum(len(segment.rows) for segment in run.phase.segments) / pool_rate

    def larger_size() -> tuple[int, bool]:
        """And whether the whole stream can be labelled at it."""
        network = network_seconds and network_seconds + run.runtime.train_start_seconds
        run.require(labelled_seconds + network + CLOSING_SECONDS)
        patch, left = small.origin.patch, run.phase.left() - network
        if given or not patch:
            return small.size, True

        def size_within(seconds: float, cost: float) -> int:
            return patch * math.floor(small.size * (max(0, seconds) / cost) ** (1 / _COST_POWER) / patch)

        for_labels = size_within(_BASELINE_SHARE * left - len(inputs.labeled) / rate, labelled_seconds)
        for_all = size_within(_CHEAP_SHARE * left * (0.5 if network else 1), labelled_seconds + stream_seconds)
        size = min(for_labels, max(_USUAL_SIZE, min(for_all, inputs.side // patch * patch, _LARGEST_SIZE)))
        return size, size <= 1.15 * for_all

    size, cheap = run.phase.decide("larger teacher size", larger_size)
    cheaper = _probe(small)
    if size < 1.2 * small.size:
        return Probes(cheaper, cheaper, cheaper)
    larger = _probe(_trunk(run, small.origin, size))
    best, teacher = (larger if larger.beats(cheaper, margin) else cheaper for margin in (0, 0 if cheap else _CLEARLY))
    return Probes(best, teacher, cheaper)


def _trunk(run: Run, origin: Origin, size: int) -> FrozenBackbone:
    depth = origin.depth
    taps = sorted({depth // 3 - 1, depth // 2 - 1, 2 * depth // 3 - 1, *range(depth - 3, depth)}) if depth > 5 else []
    description = origin.describe(run.inputs.classes, run.inputs.side, size).model_copy(update={"taps": taps})
    return FrozenBackbone(run, origin, run.new_model(origin, description, 0), len(taps), description.size)


def _probe(trunk: FrozenBackbone) -> Probed:
    run, embeddings = trunk.run, trunk.labelled

    def work(folder: str) -> Record:
        probes = fit_probes(embeddings, run.labels, trunk.taps)
        trunk.store_head(folder, probes[0].head, embeddings, held_out=probes[0].held_out)
        # With a stream to estimate their covariance from, more taps do better than the last alone.
        wide = next(probe.choice for probe in probes if probe.choice != "last")
        return {"images": len(embeddings), "taps": probes[0].choice, "taps_for_stream": wide}

    identity: list[object] = ["probe", trunk.embedding("", run.inputs.labeled).key]
    revision = [2, [held.tolist() for held in run.labels.folds]]
    # Format 1's folds split near-copies, and could hold out all of a class.
    identity = revised(run, identity, revision) if run.labels.are_independent else [*identity, *revision]
    stage = run.here(f"baseline/probe-{trunk.size}px", identity, work)
    return Probed(trunk, stage.key, (stage.record() or {})["taps_for_stream"])
