"""The frozen backbone of `auto`, its embeddings of the labelled sets, and the heads that are fitted to it."""

from functools import cached_property, partial
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import safetensors.torch
import torch

from sst_ray import storage
from sst_ray.data.embedding_index import EmbeddingIndex
from sst_ray.data.images.near_copies import near_copy_groups
from sst_ray.devices import Precision
from sst_ray.engine.embed import Embed
from sst_ray.engine.predictor import Outputs, View
from sst_ray.engine.stage import Record
from sst_ray.evaluation.class_scores import ClassScores
from sst_ray.methods.embeddings.linear import Head
from sst_ray.methods.embeddings.outlier_exposure import noise_images, with_outlier_exposure
from sst_ray.methods.embeddings.probe import ProbeChoice, block_choices, choice_for_stream, fit_probes
from sst_ray.methods.embeddings.unknown import fit_detector
from sst_ray.models.spec import ModelSpec
from sst_ray.models.store import load_model, save_model, tensors_to_bytes
from sst_ray.planning.plan import Network
from sst_ray.recipes.candidates import Candidate
from sst_ray.recipes.classify.task import Classification
from sst_ray.run.labelling import in_order_of
from sst_ray.tasks.image_predictor import ImagePredictor
from sst_ray.tasks.targets import class_numbers, matrix

_NOISE_IMAGES = 32


class ProbeStage(NamedTuple):
    key: str
    choice: ProbeChoice


class FrozenBackbone:
    """Heads differ only in a matrix, so each image goes through the backbone once."""

    def __init__(self, task: Classification, network: Network) -> None:
        self.task, self.run, self.network = task, task.run, network
        depth = network.spec.depth
        taps = (
            sorted({depth // 3 - 1, depth // 2 - 1, 2 * depth // 3 - 1, *range(depth - 3, depth)}) if depth > 5 else []
        )
        description = network.spec.describe(self.run.inputs.classes, network.side, network.size)
        self.key = self.run.models.create(network.spec, description.model_copy(update={"taps": taps}), network.seed)
        self.taps, self.size = len(taps), description.size

    def index(self, int8: bool = False, view: View = "") -> EmbeddingIndex:
        """Its name holds all that decides an embedding, and nothing of the labels."""
        description = self.run.models.description(self.key).model_copy(update={"classes": []})
        name = storage.digest([description.identity, int8, view])
        return EmbeddingIndex(f"{teachers_folder(self.task, self.network.spec)}/{name}")

    def embedding(self, name: str, rows: pa.Table, view: View = "", int8: bool = False, **options: Any) -> Embed:
        """With a `model`, that must be a head on this backbone."""
        stages, outputs = self.run.stages, Outputs(top=0, signature=True, embedding=True, view=view)
        options = {"model": self.key, "store": stages.store, "precision": self.run.settings.precision} | options
        return Embed(name=name, rows=rows, outputs=outputs, int8=int8, index=self.index(int8, view), **options)

    def embed(self, name: str, rows: pa.Table, view: View = "") -> torch.Tensor:
        stage = self.embedding(name, rows, view)
        self.run.stages.on_one_worker(stage)
        return embeddings_of(stage, rows)

    @cached_property
    def labelled(self) -> torch.Tensor:
        return self.embed(f"baseline/embed-{self.size}px", self.run.inputs.labeled)

    @cached_property
    def _scored_sets(self) -> dict[str, tuple[torch.Tensor, np.ndarray, np.ndarray | None]]:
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
        embed = partial(_embedded_noise, self.run.models.folder(self.key), self.run.settings.precision)
        return torch.tensor(self.run.stages.runtime.call(embed))

    def store_head(
        self,
        folder: str,
        head: Head,
        related: torch.Tensor | None = None,
        left_out: torch.Tensor | None = None,
        **tensors: torch.Tensor,
    ) -> None:
        """With a detector of unknown images, and made unsure of noise. The embeddings are samples of the stream's."""
        labelled = self.labelled
        related, left_out = (labelled[:0] if sample is None else sample for sample in (related, left_out))
        head = with_outlier_exposure(head, self._noise, torch.cat([labelled, related]))
        model = load_model(self.run.models.folder(self.key))
        model.head.load_state_dict({"weight": head.weight.T, "bias": head.bias})
        groups = block_choices(self.taps, labelled.shape[1])["all"]
        model.set_detector(fit_detector(labelled, self.task.labels, related, left_out, groups))
        save_model(model, f"{folder}/model")
        content = tensors_to_bytes({"weight": head.weight.clone(), "bias": head.bias, **tensors})
        storage.write_bytes(f"{folder}/head.safetensors", content)

    def stored_head(self, key: str) -> dict[str, torch.Tensor]:
        return safetensors.torch.load(storage.read_bytes(f"{self.run.stages.store}/{key}/head.safetensors"))

    def held_out(self, key: str) -> ClassScores:
        """The cross-validation that was stored with a head."""
        return self.task.labels.scored(self.stored_head(key)["held_out"])

    def candidate(self, name: str, key: str) -> Candidate:
        stored = self.stored_head(key)
        head = Head(stored["weight"], stored["bias"])
        scored = {
            name: ClassScores(head(seen.float()).softmax(1).numpy(), truth, groups=groups)
            for name, (seen, truth, groups) in self._scored_sets.items()
        }
        return Candidate(name, key, scored.get("val") or self.held_out(key), scored.get("test"))

    @cached_property
    def probe(self) -> ProbeStage:
        """The best head that the labels alone give."""
        run, labels, embeddings = self.run, self.task.labels, self.labelled

        def work(folder: str) -> Record:
            probes = fit_probes(embeddings, labels, self.taps)
            self.store_head(folder, probes[0].head, held_out=probes[0].held_out)
            return {"images": len(embeddings), "taps": probes[0].choice, "taps_for_stream": choice_for_stream(probes)}

        identity: list[object] = ["probe", self.embedding("", run.inputs.labeled).key]
        revision = [2, [held.tolist() for held in labels.folds]]
        # Format 1's folds split near-copies, and could hold out all of a class.
        identity = run.stages.revised(identity, revision) if labels.are_independent else [*identity, *revision]
        stage = run.stages.on_driver(f"baseline/probe-{self.size}px", identity, work)
        alone, with_stream = ((stage.record() or {})[name] for name in ("taps", "taps_for_stream"))
        return ProbeStage(stage.key, ProbeChoice.named(alone, with_stream, self.taps, embeddings.shape[1]))

    def probes_better(self, other: "FrozenBackbone", by_errors: float) -> bool:
        theirs = other.held_out(other.probe.key)
        return self.held_out(self.probe.key).beats(theirs, by_errors)


def teachers_folder(task: Classification, spec: ModelSpec) -> str:
    """Of the embeddings that these weights have given, at any input size."""
    settings = task.run.settings
    name = storage.digest([spec.identity, settings.precision, settings.read.decoding(), settings.framing])
    return f"{task.run.stages.index}/embeddings/{name}"


def embeddings_of(stage: Embed, rows: pa.Table) -> torch.Tensor:
    return torch.from_numpy(matrix(in_order_of(rows, stage.result(["key", "embedding"])), "embedding"))


def _embedded_noise(folder: str, precision: Precision) -> np.ndarray:
    engine = ImagePredictor(load_model(folder), precision)
    return engine(noise_images(_NOISE_IMAGES, engine.model.description.read_size)).embeddings
