import pytest

from sst_ray import retries


@pytest.fixture(autouse=True)
def own_scratch_folder(tmp_path_factory, monkeypatch):
    monkeypatch.setenv("SST_RAY_CACHE", str(tmp_path_factory.mktemp("scratch")))
    monkeypatch.setattr(retries, "PATIENCE_SECONDS", 1)
