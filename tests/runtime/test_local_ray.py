"""Ray as a command starts it on this machine."""

import ipaddress
import os
from pathlib import Path

import numpy as np
import psutil
import pyarrow as pa
import pytest
import ray
from toys import class_tars

from sst_ray import storage
from sst_ray.data.images.load import Signed, load
from sst_ray.data.sources.source import list_source
from sst_ray.runtime.cluster import connect, storage_for_ray
from sst_ray.runtime.decoding import decoded, loaded_from, table_from_cell

pytestmark = pytest.mark.xdist_group("ray")


@pytest.fixture(scope="module")
def local_ray():
    """Gives the user's home folder, and Ray's processes."""
    home, others = os.environ["HOME"], set(psutil.Process().children(recursive=True))
    with connect(None, None):
        yield home, set(psutil.Process().children(recursive=True)) - others


def test_its_services_find_a_cluster_file_and_listen_on_loopback_while_workers_keep_the_users_home(local_ray):
    users_home, family = local_ray
    assert os.environ["HOME"] == ray.get(ray.remote(lambda: os.environ["HOME"]).remote()) == users_home
    commands = {process: process.info["cmdline"] or [] for process in psutil.process_iter(["cmdline"])}
    [asking] = [child for child in family if "--modules-to-load=UsageStatsHead" in commands.get(child, [])]
    home = Path(asking.environ()["HOME"])
    assert home != Path(users_home) and (home / "ray_bootstrap_config.yaml").exists()
    pids = {child.pid for child in family}
    listening = [own.laddr.ip for own in psutil.net_connections() if own.pid in pids and own.status == "LISTEN"]
    assert listening and all(ipaddress.ip_address(ip.removeprefix("::ffff:")).is_loopback for ip in listening)


def test_decoded_pieces_are_typed_columns_that_hold_what_loading_in_process_gives(local_ray, tmp_path):
    rows = list_source(str(class_tars(tmp_path / "stream", 4, 0))).rows
    os.unlink(rows["file"][0].as_py())
    pieces = [rows.slice(2, 5), rows.slice(7).append_column("weight", pa.array(range(5), pa.float32()))]
    blocks = list(decoded(pieces, Signed(8)).iter_batches(batch_size=None, batch_format="pyarrow"))
    assert sorted(block["number"].to_pylist() for block in blocks) == [[0], [1]]
    for block in blocks:
        piece = pieces[block["number"][0].as_py()]
        assert block["pixels"].type == pa.large_list(pa.list_(pa.list_(pa.list_(pa.uint8(), 3), 8), 8))
        assert table_from_cell(block["rows"]).schema == piece.schema
        assert table_from_cell(block["rows"]).to_pylist() == piece.to_pylist()
        there, here = loaded_from(block), load(piece, Signed(8))
        np.testing.assert_equal(vars(there), vars(here))
        assert bool(there.causes) == (piece is pieces[0])


def test_trains_own_writes_are_made_again_when_the_store_fails(monkeypatch):
    fs, failures = storage.filesystem("memory://run")[0], [ConnectionError()] * 2
    pipe_file = fs.pipe_file

    def flaky(path, content):
        if failures:
            raise failures.pop()
        pipe_file(path, content)

    monkeypatch.setattr(fs, "pipe_file", flaky)
    path, for_ray = storage_for_ray("memory://run")
    with for_ray.open_output_stream(f"{path}/state.json") as file:
        file.write(b"{}")
    assert not failures and storage.read_json("memory://run/state.json") == {}
