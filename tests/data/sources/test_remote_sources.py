"""Requests are counted, and made to fail, on a store in memory."""

import functools
import gzip
import http.server
import shutil
import socket
import types
import zipfile

import fsspec
import numpy as np
import pytest
from fsspec.implementations.memory import MemoryFileSystem
from made_sources import build, labels, listed, noise, parquet_of, picture, tar_of, zip_of
from web_server import guarded_files, serving

from sst_ray import storage
from sst_ray.data.fetching import scratch
from sst_ray.data.images.decode import read_image
from sst_ray.data.images.load import load
from sst_ray.data.options import DEFAULTS
from sst_ray.data.sources import contents
from sst_ray.data.sources.files import find_files
from sst_ray.data.sources.source import list_source
from sst_ray.errors import InputError, StorageError


class ReadTimeoutError(Exception):
    pass


@pytest.fixture
def store():
    class Store(MemoryFileSystem):
        protocol = "counted"
        store, pseudo_dirs, requests, sizes, timeouts = {}, [""], [], [], []

        @classmethod
        def _strip_protocol(cls, path):
            return super()._strip_protocol(path.removeprefix("counted://"))

        def unstrip_protocol(self, name):
            return f"counted:/{name}"

        def cat_file(self, path, start=None, end=None, **options):
            self.requests.append(path)
            if self.timeouts:
                raise self.timeouts.pop()
            content = super().cat_file(path, start, end)
            self.sizes.append(len(content))
            return content

        def find(self, path, **options):
            self.requests.append(path)
            return super().find(path, **options)

    fsspec.register_implementation("counted", Store, clobber=True)
    return Store()


@pytest.fixture
def small_disk(monkeypatch):
    """The scratch folder's disk has room for this many bytes, and must never fill."""

    def usage(_):
        used = sum(path.stat().st_size for path in scratch.home().rglob("*") if path.is_file())
        assert used < 4 << 20
        return types.SimpleNamespace(used=used, free=(4 << 20) - used)

    monkeypatch.setattr(shutil, "disk_usage", usage)
    return 4 << 20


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


@pytest.mark.parametrize("name", ["a.tar", "a.zip", "a.tar.gz"])
def test_shards_inside_a_remote_archive(store, name):
    inner = {"a.parquet": parquet_of({"image": [picture(1)]}), "b.zip": zip_of({"1.png": picture(1)})}
    forms = {"a.tar": tar_of(inner), "a.zip": zip_of(inner), "a.tar.gz": gzip.compress(tar_of(inner))}
    store.pipe(f"/bucket/{name}", forms[name])
    np.testing.assert_array_equal(load(listed("counted://bucket").rows, 8).pixels, [noise(1)] * 2)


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
    with serving(handler) as server:
        assert (read_image(f"http://{server.host}/1.png") == noise("1.png")).all()
        for name in ("1.png?signature=x", "a.tar"):
            rows = listed(f"http://{server.host}/{name}").rows
            assert (load(rows, 8).pixels == [noise(key) for key in rows["key"].to_pylist()]).all()


@pytest.mark.parametrize("query", ["", "?sig=x"])
def test_a_brace_range_on_a_server_that_refuses_names_it_lacks(tmp_path, query):
    build(tmp_path, "s-0.tar/1.png", "s-1.tar/1.png")
    with guarded_files(tmp_path, query[1:]) as server:
        server.missing = 403
        assert len(listed(storage.absolute(f"http://{server.host}/s-{{0..1}}.tar{query}")).rows) == 2


@pytest.mark.parametrize("pack", [tar_of, functools.partial(zip_of, method=zipfile.ZIP_STORED)], ids=["tar", "zip"])
def test_an_archive_of_tars_is_read_once_and_hardly_at_all_by_the_driver(store, tmp_path, monkeypatch, pack):
    tars = {
        f"all/n{c:02}.tar": tar_of({f"{n}.png": picture((c, n)) + bytes(9000) for n in range(20)}) for c in range(12)
    }
    content = pack(tars | {"all/cut.tar": tars["all/n00.tar"][:15_000]})
    store.pipe("/bucket/all.tar", content)
    whole = listed("counted://bucket/all.tar")
    monkeypatch.setattr(contents, "_LEAST_INNER_GROUP_BYTES", len(content) // 4)
    monkeypatch.setattr(contents, "WORTH_SPREADING_BYTES", 0)
    store.sizes.clear()
    counts, by_workers = [], []

    def spread(calls):
        before = sum(store.sizes)
        counts.extend(call() for call in calls)
        by_workers.append(sum(store.sizes) - before)

    for _ in range(2):  # the second time from the kept indexes
        with contents.indexing_by(spread):
            divided = list_source("counted://bucket/all.tar", str(tmp_path))
        assert divided.rows.to_pylist() == whole.rows.to_pylist() and divided.skipped == whole.skipped != []
    assert len(counts) == 4 and sum(counts) == len(whole.rows) == 241
    assert sum(by_workers) <= len(content) and sum(store.sizes) - sum(by_workers) < len(content) / 20


def test_large_images_are_not_read_to_index_their_tar(store):
    store.pipe("/bucket/a.tar", tar_of({f"{n}.png": picture(n) + bytes(5 << 20) for n in range(4)}))
    assert sum(map(len, contents.find_contents("a", find_files("counted://bucket"), None, DEFAULTS).tables)) == 4
    assert sum(store.sizes) < 20_000


def test_an_archive_too_large_for_the_disk_is_refused_before_it_is_read(store, small_disk):
    content = gzip.compress(tar_of({"1.png": np.random.default_rng(0).bytes(2 * small_disk)}), 1)
    store.pipe("/bucket/all.tar.gz", content)
    with pytest.raises(InputError, match=r"all\.tar\.gz must be unpacked.*needs at least 8\.2 MB.*SST_RAY_CACHE"):
        listed("counted://bucket/all.tar.gz")
    assert sum(store.sizes) < 4096


def test_one_that_turns_out_too_large_is_given_up_and_deleted(tmp_path, small_disk):
    with pytest.raises(InputError, match="must be unpacked"):
        listed(build(tmp_path, files={"all.tar.gz/1.png": bytes(2 * small_disk)}))
    assert shutil.disk_usage(scratch.home()).used == 0


def test_a_worker_checks_its_own_disk(tmp_path, request):
    rows = listed(build(tmp_path, files={"all.tar.gz/1.png": picture(1) + bytes(8 << 20)})).rows
    shutil.rmtree(scratch.home())
    request.getfixturevalue("small_disk")
    with pytest.raises(InputError, match=f"on {socket.gethostname()} has room"):  # and is not taken for a bad image
        load(rows, 8)


def test_copies_that_are_not_in_use_give_way(small_disk, monkeypatch):
    monkeypatch.setattr(scratch, "_IN_USE_SECONDS", -1)
    for name in ("old", "new"):
        scratch.copy(name, lambda: [bytes(3 << 20)], 3 << 20)
    assert scratch.existing("new") and not scratch.existing("old")


@pytest.mark.parametrize("pattern", ["{0..99999999999}.tar", "{0..999}/{0..999}/{a..z}.tar", "{a,b}" * 40])
def test_a_huge_brace_range_is_refused_before_its_names_are_made(pattern):
    with pytest.raises(InputError, match="over 1,000,000 names"):
        listed(f"/data/{pattern}")
