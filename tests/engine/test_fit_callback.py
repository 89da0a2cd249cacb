"""What a stage tells its callback, which on Ray is `ray.train.report`."""

from safetensors.torch import load_file

from sst_ray.api import smoke
from sst_ray.engine import fit
from sst_ray.models.store import model_folder
from sst_ray.runtime.inline import Inline


def test_the_callback_hears_of_each_checkpoint_once_it_is_whole_and_then_of_the_model(tmp_path, monkeypatch):
    def callback(metrics, saved):
        is_checkpoint = saved and saved.endswith("checkpoint.safetensors")
        heard.append((metrics["step"], load_file(saved)["pace"][0].item() if is_checkpoint else saved))

    monkeypatch.setattr(fit, "_CALLBACK_SECONDS", 0)
    stage, heard = smoke._fit(str(tmp_path), smoke._images(f"{tmp_path}/images"), 1), []
    stage.callback, stage.checkpoint_seconds, stage.schedule = callback, 0, stage.schedule.but(steps=5)
    Inline().train([stage])
    assert [step for step, _ in heard] == [1, 2, 3, 4, 5]
    checkpoints = [(step, saved) for step, saved in heard[:-1] if saved]
    assert len(checkpoints) >= 2 and all(step - 1 <= saved <= step for step, saved in checkpoints)
    assert heard[-1][1] == model_folder(str(tmp_path), stage.key)
