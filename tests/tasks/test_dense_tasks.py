"""The metrics of segmentation and of normals."""

import numpy as np
import pytest
import torch
from sklearn.metrics import jaccard_score
from toy_masks import FACING

from sst_ray.data.images.encoding import IGNORED
from sst_ray.evaluation.bootstrap import BootstrapEvaluation
from sst_ray.tasks.dense_task import DenseTask


def test_metrics_agree_with_independent_ones():
    random = np.random.default_rng(0)
    truth, outputs = (
        random.choice([0, 1, 3, IGNORED], (5, 20, 30)),
        random.normal(size=(5, 20, 30, 5)) - [0, 0, 0, 0, 99],
    )
    task, valid = DenseTask.named("segment", list("abcde")), truth != IGNORED
    found = BootstrapEvaluation(task, np.stack(list(map(task.statistics, torch.tensor(outputs), truth)))).figures()
    assert found["miou"] == pytest.approx(jaccard_score(truth[valid], outputs.argmax(3)[valid], average="macro"))
    assert found["pixel_accuracy"] == pytest.approx((truth == outputs.argmax(3))[valid].mean())
    assert found["iou"]["e"] is None and found["miou_interval"][0] < found["miou"] < found["miou_interval"][1]

    normals = FACING[truth % 3] * valid[..., None]
    guesses, task = 3 * normals + outputs[..., :3], DenseTask.named("normals", [])
    found = BootstrapEvaluation(task, np.stack(list(map(task.statistics, torch.tensor(guesses), normals)))).figures()
    angles = np.degrees(np.arctan2(np.linalg.norm(np.cross(guesses, normals), axis=3), (guesses * normals).sum(3)))[
        valid
    ]
    expected = {"mean_angle": angles.mean(), "rmse_angle": (angles**2).mean() ** 0.5}
    expected |= {f"within_{limit}": (angles < limit).mean() for limit in (11.25, 22.5, 30)}
    assert {key: found[key] for key in expected} == pytest.approx(expected, rel=1e-3)
    assert found["median_angle"] == pytest.approx(np.median(angles), abs=0.1)
