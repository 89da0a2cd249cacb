"""Requests are counted, and made to fail, on a store in memory."""

import functools
import http.server
import threading

import fsspec
import pytest
from fsspec.implementations.memory import MemoryFileSystem
from made_sources import build, labels, listed, noise, parquet_of, picture, tar_of, zip_of

from sst_ray import storage
from sst_ray.data.decode import read_image
from sst_ray.data.load import load
from sst_ray.data.source import list_source
from sst_ray.errors import StorageError


class ReadTimeoutError(Exception):
    pass


@pytest.fixture
def store():
    class Store(MemoryFileSystem):
        protocol = "counted"
        store, pseudo_dirs, requests, timeouts = {}, [""], [], []

        @classmethod
        def _strip_protocol(cls, path):
            return super()._strip_protocol(path.removeprefix("counted://"))

        def unstrip_protocol(self, name):
            return f"counted:/{name}"

        def cat_file(self, path, start=None, end=None, **options):
            self.requests.append(path)
            if self.timeouts:
                raise self.timeouts.pop()
            return super().cat_file(path, start, end)

        def find(self, path, **options):
            self.requests.append(path)
            return super().find(path, **options)

    fsspec.register_implementation("counted", Store, clobber=True)
    return Store()


@pytest.mark.parametrize("form", ["files", "list", "tar", "zip"])
def test_listing_does_not_cost_a_request_for_each_image(store, form):
    files = {f"class{n % 50}/{n}.png": picture(0) for n in range(300)}
    if form == "list":
        files["a.csv"] = "".join(f"{name},{name[:6]}\n" for name in files).encode()
    elif form != "files":
        files = {f"a.{form}": (tar_of if form == "tar" else zip_of)(files)}
    store.pipe({f"/bucket/{name}": content for name, content in files.items()})
    assert len(labels("counted://bucket/a.csv" if form == "list" else "counted://bucket")) == 300
    assert len(store.requests) <= 6


@pytest.mark.parametrize("name", ["1.png", "a.tar", "a.parquet"])
def test_a_read_that_times_out_is_tried_again(store, name):
    forms = {
        "1.png": picture(1),
        "a.tar": tar_of({"1.png": picture(1)}),
        "a.parquet": parquet_of({"image": [picture(1)]}),
    }
    store.pipe(f"/bucket/{name}", forms[name])
    store.timeouts += [TimeoutError(), ReadTimeoutError()]
    rows = listed("counted://bucket").rows
    store.timeouts[:] = [TimeoutError(), ReadTimeoutError()]
    assert (load(rows, 8).pixels == noise(1)).all()
    store.timeouts += [TimeoutError()] * 99
    with pytest.raises(StorageError, match="does not answer"):  # a store that is down is not a bad image
        load(rows, 8)
    store.timeouts[:] = [PermissionError("expired")] * 9
    with pytest.raises(StorageError, match="expired"):
        load(rows, 8)


def test_a_store_that_goes_down_is_not_blamed_on_the_output_folder(store, tmp_path):
    store.pipe("/bucket/1.png", picture(1))
    rows = listed("counted://bucket").rows
    store.timeouts += [TimeoutError()] * 99
    with pytest.raises(StorageError, match="counted://bucket"), storage.writing(str(tmp_path)):
        load(rows, 8)


def test_a_remote_compressed_archive_with_a_remote_index(store, tmp_path):
    build(tmp_path, "all.tar.gz/n01.tar/1.png", "all.tar.gz/n02.tar/2.png")
    store.pipe("/bucket/all.tar.gz", (tmp_path / "all.tar.gz").read_bytes())
    first, second = (list_source("counted://bucket/all.tar.gz", "counted://run/index").rows for _ in range(2))
    assert first["label"].to_pylist() == second["label"].to_pylist() == ["n01", "n02"]
    assert (load(second, 8).pixels == [noise(key) for key in first["key"].to_pylist()]).all()


def test_a_web_server_that_ignores_ranges(tmp_path):
    build(tmp_path, "1.png", "a.tar/cat/1.png", "a.tar/dog/2.png")
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=tmp_path)
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            site = f"http://127.0.0.1:{server.server_port}"
            assert (read_image(f"{site}/1.png") == noise("1.png")).all()
            for name in ("1.png?signature=x", "a.tar"):
                rows = listed(f"{site}/{name}").rows
                assert (load(rows, 8).pixels == [noise(key) for key in rows["key"].to_pylist()]).all()
        finally:
            server.shutdown()
