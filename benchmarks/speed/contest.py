"""Starts Ray once, and has the contenders of each row take turns."""

import contextlib
import sys
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import ray.data
import torch

from benchmarks.speed import model_alone, other_objectives, ours, plain_torch, stock_ray, trained
from benchmarks.speed.timing import Pass
from benchmarks.speed.turns import waiting_trainer
from benchmarks.speed.workloads import ALONE, LATER, OURS, STOCK, STOCK_TUNED, WITH_PFR, Workload
from sst_ray import devices
from sst_ray.models.store import model_folder
from sst_ray.runtime.decoding import quiet_ray_data
from sst_ray.runtime.start import Placement, open_runtime


@dataclass
class Result:
    workload: Workload
    rates: dict[str, list[float]]  # by contender, one for each repeat


def measure_rows(rows: list[str], data: Path, scratch: Path, repeats: int, smoke: bool) -> list[Result]:
    devices.keep_freed_memory()  # part of the model's tuning; plain PyTorch shares this process, and gains too
    with open_runtime(Placement(), str(scratch)) as runtime, contextlib.ExitStack() as trainers:
        cores = runtime.layout.threads_each
        torch.set_num_threads(cores)
        quiet_ray_data()
        # Otherwise both Ray contenders would decode a short pass while their actors load, before the clock starts.
        ray.data.DataContext.get_current().wait_for_min_actors_s = 300

        workloads = [Workload.named(row, scratch, cores, smoke) for row in rows]
        for workload in workloads:
            workload.write_files(data)
        training = [workload for workload in workloads if workload.task not in ("decode", "label")]
        supervised = [workload for workload in training if workload.task == "train"]

        def ray_passes(workload: Workload) -> dict[str, Pass]:
            model = trained.eurosat_model(data, scratch) if workload.task == "label" and not smoke else None
            mine = ours.Ours(workload, str(scratch / "stages"), model)
            if workload.task == "decode":
                return {OURS: mine.decode, LATER: mine.later_epoch, STOCK: partial(stock_ray.decode, workload)}
            if workload.task == "label":
                stock = {name: partial(stock_ray.label_images, workload, name) for name in (STOCK, STOCK_TUNED)}
                return {OURS: partial(mine.label, runtime), **stock}
            passes: dict[str, Pass] = {OURS: lambda: our_trainer(mine.new_fit())}
            if workload.task == "barlow":
                passes[WITH_PFR] = lambda: our_trainer(mine.new_fit("pfr"))
            return passes | ({STOCK: partial(stock_trainer, workload)} if workload in supervised else {})

        results = [_take_turns(each, ray_passes(each), repeats) for each in workloads if each not in training]
        if training:  # last, because waiting trainers hold CPUs
            our_trainer = trainers.enter_context(waiting_trainer(partial(ours.fit, runtime)))
            if supervised:
                stock_trainer = trainers.enter_context(waiting_trainer(partial(stock_ray.fit, supervised, scratch)))
            results += [_take_turns(each, ray_passes(each), repeats) for each in training]
        return results


def _take_turns(workload: Workload, passes: dict[str, Pass], repeats: int) -> Result:
    """Adds the peers that need no Ray to `passes`, and times them all."""
    if STOCK in workload.images:
        passes |= plain_torch.prepare(workload)
        if ALONE in workload.images:
            passes[ALONE] = model_alone.prepare(workload)
    else:
        model = model_folder(str(workload.folder.parent / "stages"), workload.name)
        passes |= other_objectives.prepare(workload, model)
    rates: dict[str, list[float]] = {name: [] for name in passes}
    for repeat in range(repeats):
        for name in list(passes)[:: -1 if repeat % 2 else 1]:  # back and forth, so that drift favours nobody
            rates[name].append(passes[name]())
            print(f"{workload.name}, {name}: {rates[name][-1]:,.0f} images/s", file=sys.stderr, flush=True)
    return Result(workload, rates)
