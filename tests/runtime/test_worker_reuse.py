"""Which processes serve training, calls and pools, on two nodes of one logical GPU each."""

import json
import os
from functools import partial
from pathlib import Path

import psutil
import pytest
import ray
import torch
from ray.train import RunConfig, UserCallback

from benchmarks.scale.store import wait_for
from sst_ray import distributed
from sst_ray.api import smoke
from sst_ray.engine.device_check import DeviceCheck
from sst_ray.models.store import model_folder
from sst_ray.runtime import on_ray, trainer
from sst_ray.runtime.start import Placement, open_runtime

pytestmark = pytest.mark.xdist_group("ray")


def test_processes_stay_until_other_work_needs_their_gpus_and_training_reports_to_ray(tmp_path, cluster, monkeypatch):
    def process():
        return os.getpid(), ray.get_runtime_context().get_node_id(), distributed.world()

    class Recorder(UserCallback):
        def after_report(self, run_context, metrics, checkpoint):
            pointer = checkpoint and json.loads(Path(checkpoint.path, "checkpoint.json").read_text())
            with open(tmp_path / "reports", "a") as file:
                print(json.dumps([metrics, pointer]), file=file)

    monkeypatch.setattr(trainer, "RunConfig", partial(RunConfig, callbacks=[Recorder()]))
    nodes = {node.node_id: node for node in [cluster.add_node(num_cpus=1, num_gpus=1) for _ in range(3)]}
    folder, said = str(tmp_path), []
    with open_runtime(Placement(address=cluster.address, workers=2, backend="gloo"), folder, said.append) as runtime:
        assert runtime.gpus and runtime.cpus == 4 and runtime.call_start_seconds > 0
        first = runtime.call(process)
        assert runtime.call(process) == first and runtime.call_start_seconds == 0

        cluster.remove_node(nodes[first[1]])
        second = runtime.call(process)
        assert second[1] != first[1] and "lost a worker" in said.pop()

        runtime.train([DeviceCheck(name="check", store=folder)])  # which needs both GPUs that are left
        worker = runtime.call(process)
        assert "RayTrainWorker" in psutil.Process(worker[0]).cmdline()[0] and worker[2] == 1
        rows = smoke._images(f"{folder}/images")
        fit = smoke._fit(folder, rows, 2)
        runtime.train([fit])
        assert fit.record()["workers"] == 2 and runtime.call(process) == worker
        assert runtime.call(partial(torch.ones, 2)).tolist() == [1, 1]

        smoke._label(runtime, model_folder(folder, fit.key), rows)
        assert not runtime.has_idle_workers and not said

        metrics, pointer = json.loads((tmp_path / "reports").read_text().splitlines()[-1])
        *_, loss, rate, _ = fit.record()["curve"][-1]
        expected = {"stage": "fit", "step": 40, "images": 640, "loss": loss, "lr": rate}
        assert [{key: own[key] for key in expected} for own in metrics] == [pytest.approx(expected, abs=1e-7)] * 2
        assert pointer == {"url": model_folder(folder, fit.key)}

        monkeypatch.setattr(on_ray, "_IDLE_SECONDS", 0.1)
        last = runtime.call(process)
        wait_for(lambda: not psutil.pid_exists(last[0]))
