"""The parts of a run that a recipe works with."""

from dataclasses import dataclass
from typing import Generic, TypeVar

from sst_ray.config.run import RunSettings
from sst_ray.reporting.summary import Summary
from sst_ray.run.clock import Clock
from sst_ray.run.context import RunContext
from sst_ray.run.inputs import Inputs
from sst_ray.run.models import ModelStore
from sst_ray.run.monitor import Monitor
from sst_ray.run.plan import StoredPlan
from sst_ray.run.stages import StageRunner

S = TypeVar("S", bound=RunSettings)
In = TypeVar("In", bound=Inputs)


@dataclass
class Run(Generic[S, In]):
    settings: S
    inputs: In
    context: RunContext
    plan: StoredPlan
    clock: Clock
    models: ModelStore
    stages: StageRunner
    monitor: Monitor
    summary: Summary
