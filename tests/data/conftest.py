import pytest

from sst_ray.data import ranges


@pytest.fixture(autouse=True)
def own_scratch_folder(tmp_path_factory, monkeypatch):
    monkeypatch.setenv("SST_RAY_CACHE", str(tmp_path_factory.mktemp("scratch")))
    monkeypatch.setattr(ranges, "PAUSES", (0, 0))
