import os
from pathlib import Path

import pytest

SHARED = Path(__file__).parents[2] / "shared" / "data"


@pytest.fixture(scope="session", autouse=True)
def private_cache(tmp_path_factory):
    os.environ["SST_RAY_CACHE"] = str(tmp_path_factory.mktemp("cache"))


@pytest.fixture(scope="session")
def sample_data():
    if not SHARED.exists() and not os.environ.get("SST_RAY_REQUIRE_ALL"):
        pytest.skip("needs the sample data in ../shared")
    return SHARED
