"""`auto` for pixel tasks, on a frozen transformer and on a network that is trained whole."""

import pytest
import torch
from toy_masks import pixel_job
from toys import stage_folder, stages, weights

import sst_ray
from sst_ray.planning import dense


@pytest.mark.parametrize("frozen", [True, False])
def test_a_student_goes_on_from_the_baseline_with_the_stream(tmp_path, monkeypatch, frozen):
    monkeypatch.setattr(dense, "_MOST_EPOCHS", 8 if frozen else 20)
    changes = {"init": "pretrained", "model": None, "size": 56} if frozen else {"size": 32}
    job = pixel_job(tmp_path, "segment", time="30m", **changes)
    summary = sst_ray.train(**job)
    assert {"baseline/fit-all", "round-1/screen", "round-1/fit", "round-1/fit-all"} <= set(
        stages(summary, reused=False)
    )
    assert summary["final"]["metrics"]["miou"] > 0.6
    before, after = (weights(stage_folder(job["out"], summary, f"{name}/fit")) for name in ("baseline", "round-1"))
    changed = {name.partition(".")[0] for name in before if not torch.equal(before[name], after[name])}
    assert changed and ("backbone" in changed) != frozen
    assert stages(sst_ray.train(**job), reused=False) == []
