"""A run goes on after its images have moved to another folder."""

import numpy as np
import pytest
import torch
from toy_masks import pixel_job
from toys import stages, toy_job, weights

import sst_ray
from sst_ray.data import large
from sst_ray.data.rows import make_rows, values
from sst_ray.data.streaming.locations import Locations


def moved(job, old, new):
    old.rename(new)
    place = {"labeled": new / "labeled", "test": new / "test"}
    return job | place | {"unlabeled": new / ("stream" if (new / "stream").exists() else "unlabeled")}


@pytest.mark.parametrize("task", ["classify", "segment"])
def test_stored_labels_lead_to_the_images_in_their_new_folder(tmp_path, task):
    short, longer = ({"steps": steps, "batch": 4, "lr": 0.01} for steps in (2, 3))
    job = toy_job(tmp_path / "old") if task == "classify" else pixel_job(tmp_path / "old", task)
    job |= {"preset": "soft", "supervised": short, "out": tmp_path / "run"}
    sst_ray.train(**job | {"pretrain": longer, "out": tmp_path / "unmoved"})
    sst_ray.train(**job | {"pretrain": short})
    summary = sst_ray.train(**moved(job, tmp_path / "old", tmp_path / "new") | {"pretrain": longer})
    assert stages(summary, reused=False)[0] == "round-1/pretrain" and summary["skipped"] == 0
    torch.testing.assert_close(weights(tmp_path / "run"), weights(tmp_path / "unmoved"), rtol=0, atol=0)


def test_only_images_with_the_same_key_and_stamp_take_a_new_place(monkeypatch):
    monkeypatch.setattr(large, "PART_ROWS", 4)

    def rows(folder, stamp):
        keys = [f"{number}.png" for number in range(9)]
        return make_rows(keys, source=folder, file=[f"{folder}/{key}" for key in keys], stamp=stamp)

    stored = large.gathered([rows("old", "1"), rows("kept", "2"), rows("edited", "3")])
    stored = large.take(stored, order := np.random.default_rng(0).permutation(27))
    found = Locations([rows("kept", "2"), rows("new", "1"), rows("other", "4")]).current(stored)
    expected = np.array([f"{folder}/{number}.png" for folder in ("new", "kept", "edited") for number in range(9)])
    assert values(found["file"]) == expected[order].tolist()
