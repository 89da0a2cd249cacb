import html
import json
import os
import re
import shutil
import subprocess
from pathlib import Path

import pytest

if "PYTEST_XDIST_WORKER" in os.environ:
    os.environ["OMP_NUM_THREADS"] = "1"  # torch's threads spin while they wait, which is slow on a shared core
os.environ["OMP_WAIT_POLICY"] = "PASSIVE"  # the same for Ray's workers, which set their own number of threads
os.environ["RAY_worker_niceness"] = "0"  # noqa: SIM112  # or the other tests would leave them no time
# Test modules import Ray before the product can keep it on this machine.
os.environ |= {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0", "RAY_USAGE_STATS_ENABLED": "0"}
os.environ["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] = "0"  # Ray listens on loopback only; it reads this at its import

from output_fixtures import *  # noqa: F403
from server_fixtures import *  # noqa: F403

SHARED = Path(__file__).parents[2] / "shared" / "data"


@pytest.fixture(scope="session", autouse=True)
def private_cache(tmp_path_factory):
    os.environ["SST_RAY_CACHE"] = str(tmp_path_factory.mktemp("cache"))


@pytest.fixture(scope="session")
def sample_data():
    if not SHARED.exists() and not os.environ.get("SST_RAY_REQUIRE_ALL"):
        pytest.skip("needs the sample data in ../shared")
    return SHARED


@pytest.fixture
def chromium(tmp_path):
    """Opens a run's report with no network, and gives what a script makes of its document, `page`."""
    if not shutil.which("chromium") and not os.environ.get("SST_RAY_REQUIRE_ALL"):
        pytest.skip("needs chromium on the PATH")

    def look(run, script):
        # The report allows no script but its own, so a page around it takes the measurements.
        onload = f"document.body.textContent = JSON.stringify((page => {{ {script} }})(this.contentDocument))"
        (run / "probe.html").write_text(f'<iframe src="report.html" style="width: 1200px" onload="{onload}"></iframe>')
        flags = "headless disable-gpu disable-quic no-first-run disable-background-networking disable-component-update"
        flags += " disable-sync allow-file-access-from-files dump-dom" + " no-sandbox" * (os.geteuid() == 0)
        command = ["chromium", *(f"--{flag}" for flag in flags.split()), f"--user-data-dir={tmp_path / 'profile'}"]
        command += ["--host-resolver-rules=MAP * ~NOTFOUND", (run / "probe.html").as_uri()]
        dom = subprocess.run(command, capture_output=True, text=True, timeout=120, check=True).stdout
        return json.loads(html.unescape(re.search("<body>(.*)</body>", dom, re.S)[1]))

    return look
