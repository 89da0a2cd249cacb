"""`--dry-run`: the plan that a command would follow, with its time, cost, memory and storage."""

from dataclasses import replace
from typing import Any

import pyarrow as pa

from sst_ray.config.continual import ContinualSettings
from sst_ray.config.run import Budgeted, RunSettings
from sst_ray.config.train import TrainSettings
from sst_ray.data.images.encoding import Encoding
from sst_ray.data.streaming.stream import Segment
from sst_ray.planning.estimates import StageEstimate, estimate
from sst_ray.planning.job import Job
from sst_ray.planning.planner import budget_of
from sst_ray.recipes import task
from sst_ray.recipes.command import list_inputs
from sst_ray.recipes.continual import recipe as continual
from sst_ray.recipes.continual.inputs import ContinualInputs
from sst_ray.recipes.dry_run_costs import DryRunCosts
from sst_ray.recipes.pixels.task import PixelInputs
from sst_ray.recipes.task import TrainInputs
from sst_ray.reporting.cost import CostTracker
from sst_ray.reporting.words import duration, spent
from sst_ray.run.inputs import Inputs, Sources
from sst_ray.runtime.base import RAY_START_SECONDS

_IMPORT_SECONDS = 6
_HELD_OUT_ONE_IN = 5
_HELD_OUT_MASKS_ONE_IN = 10


def dry_run(settings: RunSettings) -> dict[str, Any]:
    stages, notes = estimated_stages(settings, {})
    if on_stream := sum(stage.seconds for stage in stages if stage.name.endswith(("/pretrain", "/fixmatch"))):
        notes.append(f"Training on the stream: {spent(on_stream, CostTracker(settings.price, {}).cost(on_stream))}.")
    if settings.plans_itself:
        notes.append("The run plans each round in the same way, with the time that is then left and what it has found.")
    return priced(stages, settings, notes)


def estimated_stages(settings: RunSettings, known: dict[str, Any]) -> tuple[list[StageEstimate], list[str]]:
    """And notes about them. `known` keeps listings and measurements from one call to the next."""
    sources = str(
        settings.model_dump(include={*settings.source_keys, "shots", "split_classes", "probe_shots", "estimate"})
    )
    if sources not in known:
        known[sources] = (
            _stated_inputs(settings) if settings.estimate.stream else list_inputs(settings, Sources(settings, None))
        )
    inputs: Inputs = known[sources]
    costs, segments = DryRunCosts(settings, inputs, known), [len(segment.rows) for segment in inputs.stream]
    before = _IMPORT_SECONDS + RAY_START_SECONDS * (not settings.inline)
    budget = budget_of(settings, inputs.labelled_count, sum(segments))
    found = estimate(_job(settings, inputs), costs.hardware, costs, segments, budget, before)
    notes = [costs.method]
    if found.missing_seconds > 0:
        notes.append(f"The run would be refused: its budget is at least {duration(found.missing_seconds)} too small.")
    return [StageEstimate("start and end", seconds=before + found.start_seconds), *found.stages], notes


def priced(stages: list[StageEstimate], settings: Budgeted, notes: list[str]) -> dict[str, Any]:
    tracker, seconds = CostTracker(settings.price, {}), sum(stage.seconds for stage in stages)
    if settings.node_prices and not settings.price:
        notes = [*notes, "A dry run joins no cluster, so it cannot add up `node_prices`. Give --price."]
    keys = "name", "images", "seconds", "memory_bytes", "storage_bytes"
    return {
        "status": "estimate",
        "seconds": seconds,
        "cost_usd": tracker.cost(seconds),
        "storage_bytes": sum(stage.storage_bytes for stage in stages),
        "stages": [
            {key: getattr(stage, key) for key in keys} | {"cost_usd": tracker.cost(stage.seconds)} for stage in stages
        ],
        "notes": notes,
    }


def _job(settings: RunSettings, inputs: Inputs) -> Job:
    if isinstance(settings, ContinualSettings) and isinstance(inputs, ContinualInputs):
        return continual.job_of(settings, inputs, settings.estimate.side if settings.estimate.stream else None)
    assert isinstance(settings, TrainSettings) and isinstance(inputs, TrainInputs)
    job = task.job_of(settings, inputs)
    one_in = _HELD_OUT_MASKS_ONE_IN if settings.is_dense else _HELD_OUT_ONE_IN
    return job if job.val or not settings.plans_itself else replace(job, held_out=job.labelled // one_in)


def _stated_inputs(settings: RunSettings) -> Inputs:
    def blank(count: int) -> pa.Table:
        return pa.table({"key": pa.nulls(count), "label": pa.nulls(count, pa.string())})

    stated = settings.estimate
    sets: dict[str, Any] = {
        "stream": [Segment("", 0, blank(images), "") for images in stated.stream],
        "labeled": blank(stated.labeled),
        "val": None,
        "test": blank(stated.test) if stated.test else None,
        "classes": list(map(str, range(stated.classes))),
    }
    if not isinstance(settings, TrainSettings):
        return ContinualInputs(**sets, probe=None, transfer={})
    sets |= {"task": settings.task, "side": stated.side}
    if not settings.is_dense:
        return TrainInputs(**sets)
    encoding = Encoding(kind="normals" if settings.task == "normals" else "grey")
    sets |= {"classes": []} if settings.task == "normals" else {}
    return PixelInputs(**sets, encoding=encoding, shape=(stated.side, stated.side * 4 // 3))
