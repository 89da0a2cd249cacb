"""Scores a backbone with probes. Each labelled image goes through it once."""

from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa
import torch

from sst_ray.data.images.load import read_signatures
from sst_ray.data.images.near_copies import near_copy_groups
from sst_ray.data.images.thumbnails import are_thumbnails
from sst_ray.data.rows import SCHEMA, Skipped, counts
from sst_ray.data.streaming import shots
from sst_ray.engine.predict import Predict
from sst_ray.engine.predictor import Outputs
from sst_ray.engine.stage import Record
from sst_ray.errors import InputError
from sst_ray.evaluation import metrics
from sst_ray.evaluation.class_scores import ClassScores
from sst_ray.methods.embeddings.linear import Head
from sst_ray.methods.embeddings.linear_evaluation import Examples, linear_probe, nearest_neighbours
from sst_ray.models.classifier import Classifier
from sst_ray.models.store import load_model, save_model
from sst_ray.recipes.continual.inputs import ContinualRun, ProbeSet
from sst_ray.run.reserved import Reserved, SignedRows, copies, format_1_thumbnails, independent
from sst_ray.tasks.targets import class_numbers, matrix, matrix_column, with_columns

FEATURES = Outputs(top=0, signature=True, embedding=True)
_LEAST_SHOTS = 5


@dataclass
class Probing:
    run: ContinualRun
    sets: dict[str, ProbeSet]  # the main probe's name is "probe"
    task_classes: list[list[str]]  # empty unless each task has classes of its own

    @classmethod
    def of(cls, run: ContinualRun, start: str, task_classes: list[list[str]]) -> "Probing":
        """Also reserves all validation and test images, of which a budget may use only some."""
        inputs = run.inputs
        sets = {"probe": inputs.probe} if inputs.probe else {}
        sets |= {f"transfer to {name}": probe for name, probe in inputs.transfer.items()}
        probing, skipped, notes = cls(run, sets, task_classes), list[Skipped](), list[str]()
        for title, probe in sets.items():
            signed = {
                part: SignedRows(rows, read_signatures(rows)[0])
                for part, rows in probe.parts.items()
                if part != "train"
            }
            for part, each in signed.items():
                stored = partial(probing._format_1_thumbnails, start, title, part, each.rows)
                inputs.reserved[f"the {part} set of {title}"] = Reserved(each.signatures, stored)
            kept = independent(signed, "--probe-", skipped, notes, val_is_named=bool(run.settings.probe_val))
            probe.val, probe.test = (kept[part].rows if part in kept else None for part in ("val", "test"))
        if inputs.probe:
            inputs.val, inputs.test = inputs.probe.val, inputs.probe.test
        run.summary.skip(skipped)
        for note in notes:
            run.monitor.note(note)
        return probing

    def _format_1_thumbnails(self, start: str, title: str, part: str, rows: pa.Table) -> np.ndarray:
        used = self.sets[title].parts.get(part, rows)
        return format_1_thumbnails(used, self.run.models.description(start).read_size)

    @property
    def images(self) -> int:
        return sum(len(rows) for probe in self.sets.values() for rows in probe.parts.values())

    def keep_within(self, images: int) -> None:
        """Keeps fewer images of each class, where that many are all that the budget allows."""
        parts = {(name, part): rows for name, probe in self.sets.items() for part, rows in probe.parts.items()}
        sizes = {place: np.array(list(counts(rows["label"]).values())) for place, rows in parts.items()}
        most = {place: int(each.max()) for place, each in sizes.items()}

        def kept(place: tuple[str, str]) -> int:
            return int(sizes[place].clip(max=most[place]).sum())

        while sum(map(kept, parts)) > images and (
            large := [place for place in parts if most[place] >= 2 * _LEAST_SHOTS]
        ):
            most[max(large, key=kept)] //= 2
        sets = dict(self.sets)
        for (name, part), rows in parts.items():
            if kept((name, part)) < len(rows):
                sets[name] = replace(sets[name], **{part: shots.draw(rows, most[name, part], 0)[0]})
                self.run.monitor.note(
                    f"To fit the budget, {name} uses {kept((name, part)):,} of its {len(rows):,} {part} images."
                )
        self.sets = sets

    def embeddings(self, name: str, model: str) -> dict[str, dict[str, Predict]]:
        return {
            title: {
                part: self.run.stages.prediction(f"{name}/embed-{title}-{part}", model, rows, FEATURES)
                for part, rows in probe.parts.items()
            }
            for title, probe in self.sets.items()
        }

    def scores(self, name: str, model: str) -> dict[str, Record]:
        """By probe set. The main one's has the `key` of the backbone with the probe as its head."""
        stages, found = self.embeddings(name, model), {}
        self.run.stages.on_workers(*(stage for parts in stages.values() for stage in parts.values()))
        for title, parts in stages.items():
            tasks = self.task_classes if title == "probe" else []
            identity = ["probe", [stage.key for stage in parts.values()], tasks, self.run.settings.probe_lr, title]
            identity = identity if "test" in parts else self.run.stages.revised(identity, [2])
            stage = self.run.stages.on_driver(
                f"{name}/{title}", identity, partial(self._probe, title, model, parts, tasks)
            )
            found[title] = {**(stage.record() or {}), "key": stage.key}
        return found

    def _probe(self, title: str, model: str, stages: dict[str, Predict], tasks: list[list[str]], folder: str) -> Record:
        classes, rate = self.sets[title].classes, self.run.settings.probe_lr
        tables = {part: _features(stage) for part, stage in stages.items()}
        groups = near_copy_groups(stages["train"].result(SCHEMA.names)) if len(stages) == 1 else None
        train, val, test = examples(tables, classes, groups)
        head, record = score_features(train, val, test, len(classes), rate)
        reported, known = test or val, record["metrics"]["accuracy"] is not None
        record["tasks"] = [
            _task_accuracy(train, val, reported, [classes.index(name) for name in names], rate) if known else None
            for names in tasks
        ]
        if title == "probe":
            old = load_model(self.run.models.folder(model))
            headed = Classifier(old.description.model_copy(update={"classes": classes}), old.backbone)
            headed.head.load_state_dict({"weight": head.weight.T, "bias": head.bias})
            save_model(headed, f"{folder}/model")
        return {"images": sum(map(len, tables.values())), **record}


def _features(stage: Predict) -> pa.Table:
    """Where a stage of format 1 holds thumbnails, the signatures are read from the files."""
    tables = []
    for table in stage.parts():
        if are_thumbnails(matrix(table, "signature")):
            table = with_columns(table, signature=matrix_column(read_signatures(table)[0]))
        tables.append(table.select(["label", "embedding", "signature"]))
    return pa.concat_tables(tables).combine_chunks()


def examples(
    tables: dict[str, pa.Table], classes: list[str], groups: np.ndarray | None = None
) -> tuple[Examples, Examples, Examples | None]:
    """Training, validation and test features. Copies of the others are left out of the first.

    `groups` are the near-copies among the training images, where those are all that there is to judge by.
    """
    reserved = {part: Reserved(matrix(table, "signature")) for part, table in tables.items() if part != "train"}
    copied = copies(matrix(tables["train"], "signature"), reserved)
    if len(copied) > len(tables["train"]) / 2:
        raise InputError(
            "Most of the probe's training images are also among those that score it. Give separate images."
        )
    found = {
        part: Examples(
            torch.from_numpy(matrix(table, "embedding")).nan_to_num(), torch.from_numpy(class_numbers(table, classes))
        )
        for part, table in tables.items()
    }
    train = found["train"].where(torch.from_numpy(~np.isin(np.arange(len(tables["train"])), list(copied))))
    train, val = (
        (train, found["val"]) if "val" in found else train.split(None if groups is None else torch.from_numpy(groups))
    )
    return train, val, found.get("test")


def score_features(
    train: Examples, val: Examples, test: Examples | None, classes: int, rate: float
) -> tuple[Head, dict[str, Any]]:
    head = linear_probe(train, val, classes, rate)
    check, scored = (
        ClassScores(head(part.features.float()).softmax(1).numpy(), part.labels.numpy()) for part in (val, test or val)
    )
    reported, temperature = test or val, check.best_temperature()
    near = float((nearest_neighbours(train, reported.features, classes) == reported.labels).float().mean())
    figures = scored.figures(temperature) if test else scored.estimate(temperature)
    if val is train:  # no label could be spared
        temperature, figures = 1.0, figures if test else {"accuracy": None, "images": len(scored)}
    return head, {
        "metrics": {**figures, "knn_accuracy": None if figures["accuracy"] is None else near},
        "check": None if val is train else check.value,
        "check_error": check.error,
        "temperature": temperature,
        "right": np.packbits(scored.right).tobytes().hex(),
        "confusions": metrics.confusions(scored.scores.argmax(1), scored.truth),
    }


def rights(record: Record) -> np.ndarray:
    """Which of the scored images a probe got right."""
    return np.unpackbits(np.frombuffer(bytes.fromhex(record["right"]), np.uint8), count=record["metrics"]["images"]) > 0


def _task_accuracy(train: Examples, val: Examples, reported: Examples, classes: list[int], rate: float) -> float | None:
    """Of a probe that is told the task, and so chooses among its classes alone."""
    numbers = torch.full([1 + max(*classes, *(int(part.labels.max()) for part in (train, val, reported)))], -1)
    numbers[classes] = torch.arange(len(classes))
    train, val, reported = (
        Examples(part.features, numbers[part.labels]).where(numbers[part.labels] >= 0)
        for part in (train, val, reported)
    )
    if not (len(train.labels) and len(reported.labels)):
        return None
    head = linear_probe(train, val if len(val.labels) else train, len(classes), rate)
    return float((head(reported.features.float()).argmax(1) == reported.labels).float().mean())
