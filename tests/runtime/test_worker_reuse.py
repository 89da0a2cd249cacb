"""Which processes serve training, calls and pools, on two nodes of one logical GPU each."""

import json
import os
from functools import partial
from pathlib import Path
from unittest import mock

import psutil
import pytest
import ray
import torch
from ray.train import RunConfig, UserCallback

from benchmarks.scale.store import wait_for
from sst_ray import distributed
from sst_ray.api import smoke
from sst_ray.engine.device_check import DeviceCheck
from sst_ray.engine.fit import Fit
from sst_ray.models.classifier import Classifier
from sst_ray.models.store import model_folder
from sst_ray.runtime import on_ray, trainer
from sst_ray.runtime.start import Placement, open_runtime
from sst_ray.tasks.targets import with_hard_targets

pytestmark = pytest.mark.xdist_group("ray")


def test_processes_stay_until_other_work_needs_their_gpus_and_training_reports_to_ray(tmp_path, cluster, monkeypatch):
    def process():
        return os.getpid(), ray.get_runtime_context().get_node_id(), distributed.world()

    class Recorder(UserCallback):
        def after_report(self, run_context, metrics, checkpoint):
            pointer = checkpoint and json.loads(Path(checkpoint.path, "checkpoint.json").read_text())
            with open(tmp_path / "reports", "a") as file:
                print(json.dumps([metrics, pointer]), file=file)

    class TightFit(Fit):
        """The second worker has room for 4 of its 8 images in the trial, and for only 2 once training has begun."""

        def work(self, load):
            embed, is_second = Classifier.embed, distributed.rank() == 1

            def limited(model, inputs):
                if is_second and len(inputs) > (4 if distributed.world() == 1 else 2):
                    raise torch.OutOfMemoryError
                return embed(model, inputs)

            with mock.patch.object(Classifier, "embed", limited):
                super().work(load)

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

        tight = TightFit(
            **{name: getattr(fit, name) for name in ("store", "model", "seed")},
            name="tight",
            schedule=fit.schedule.but(steps=3, optimizer="sgd"),
            tables=[with_hard_targets(rows, ["blue", "red"])],
        )
        tight.store_inputs()
        runtime.train([tight])
        assert tight.record()["micro_batches"] == 4 and tight.record()["images"] == 3 * 16 and not said

        smoke._label(runtime, model_folder(folder, fit.key), rows)
        assert not runtime.has_idle_workers and not said

        reports = map(json.loads, (tmp_path / "reports").read_text().splitlines())
        *_, (metrics, pointer) = (report for report in reports if report[0][0]["stage"] == "fit")
        *_, loss, rate, _ = fit.record()["curve"][-1]
        expected = {"stage": "fit", "step": 40, "images": 640, "loss": loss, "lr": rate}
        assert [{key: own[key] for key in expected} for own in metrics] == [pytest.approx(expected, abs=1e-7)] * 2
        assert pointer == {"url": model_folder(folder, fit.key)}

        monkeypatch.setattr(on_ray, "_IDLE_SECONDS", 0.1)
        last = runtime.call(process)
        wait_for(lambda: not psutil.pid_exists(last[0]))
