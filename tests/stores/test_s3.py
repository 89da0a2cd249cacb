"""Paths, credentials and locks on a real S3 server. Anyone may read `bucket`, and only its owner `private`."""

import json
import os
import shutil
import socket

import pyarrow.fs
import pytest
from made_sources import labels, listed, noise, picture, tar_of
from web_server import Handler, serving

from benchmarks.scale.store import s3_server
from sst_ray import retries, storage
from sst_ray.data.images.load import load
from sst_ray.data.sources.files import find_files
from sst_ray.errors import InputError
from sst_ray.locks import lock_at
from sst_ray.stores.s3 import S3

KEYS = ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY")
pytestmark = pytest.mark.xdist_group("s3")


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    if not shutil.which("weed") and not os.environ.get("SST_RAY_REQUIRE_ALL"):
        pytest.skip("needs SeaweedFS's `weed` on the PATH")
    with s3_server(tmp_path_factory.mktemp("s3") / "weed", public=True) as served:
        served[0].mkdir("private")
        served[0].pipe({"bucket/open/1.png": picture(1), "private/closed/1.png": picture(1)})
        yield served


@pytest.fixture(autouse=True)
def as_a_new_process(server, tmp_path, monkeypatch):
    for name in [name for name in os.environ if name.startswith("AWS_")]:
        monkeypatch.delenv(name)
    for name in (*KEYS, "AWS_ENDPOINT_URL"):
        monkeypatch.setenv(name, server[1][name])
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")
    monkeypatch.setattr(retries, "PATIENCE_SECONDS", 30)
    S3.clear_instance_cache()
    yield
    S3.clear_instance_cache()


@pytest.fixture
def relay(server):
    yield server[2]
    server[2].delay = server[2].conflicts = 0


@pytest.fixture
def role(server, monkeypatch):
    """Credentials come only from a mock of EC2's metadata service, which throttles its first `refusals` look-ups."""

    class Metadata(Handler):
        def do_PUT(self):
            self.answer(200, b"token")

        def do_GET(self):
            if self.path.endswith("/security-credentials/"):
                service.look_ups += 1
                return self.answer(429) if service.look_ups <= service.refusals else self.answer(200, b"role")
            key, secret = (server[1][name] for name in KEYS)
            found = {"AccessKeyId": key, "SecretAccessKey": secret, "Token": "", "Expiration": "2999-01-01T00:00:00Z"}
            self.answer(200, json.dumps(found).encode())

    with serving(Metadata) as service:
        service.look_ups = 0
        monkeypatch.setenv("AWS_EC2_METADATA_SERVICE_ENDPOINT", f"http://{service.host}")
        for name in (*KEYS, "AWS_EC2_METADATA_DISABLED"):
            monkeypatch.delenv(name)
        yield service


@pytest.fixture(params=["s3://bucket", "memory://", "local"])
def folder(request, tmp_path):
    return str(tmp_path) if request.param == "local" else f"{request.param}/{tmp_path.name}"


@pytest.mark.parametrize("name", ["exp[1]", "exp?", "e*"])
def test_a_name_is_never_taken_for_a_glob(folder, name):
    for run in (name, "exp1"):
        for file in ("a", "stage/b", ".unfinished"):
            storage.write_bytes(f"{folder}/{run}/{file}", run.encode())
    own = f"{folder}/{name}"
    assert storage.read_bytes(f"{own}/a") == name.encode()
    assert [file.name for file in find_files(own)] == ["a", "stage/b"]
    storage.remove(f"{own}/a")
    storage.remove_partial_files(own)
    assert storage.names_in(own) == ["stage"]
    storage.remove(own)
    assert not storage.exists(f"{own}/stage/b")
    storage.remove(own)
    assert storage.names_in(f"{folder}/exp1") == [".unfinished", "a", "stage"]
    assert storage.read_bytes(f"{folder}/exp1/stage/b") == b"exp1"


def test_nor_by_ray_which_deletes_through_arrow(server):
    server[0].pipe({"bucket/ray[1]/a": b"", "bucket/ray1/a": b""})
    fs, path = storage.filesystem("s3://bucket/ray[1]")
    pyarrow.fs.PyFileSystem(pyarrow.fs.FSSpecHandler(fs)).delete_dir(path)
    assert storage.exists("s3://bucket/ray1/a") and not storage.exists("s3://bucket/ray[1]/a")


@pytest.mark.parametrize("pattern", ["*.tar", "s-{0..1}.tar", "{s-0,*1}.tar"])
def test_a_pattern_below_a_folder_that_looks_like_one(folder, pattern):
    for name in ("set[1]/s-0.tar", "set[1]/s-1.tar", "set1/s-0.tar", "set1/s-1.tar"):
        storage.write_bytes(f"{folder}/{name}", name.encode())
    found = find_files(f"{folder}/set[1]/{pattern}")
    assert [storage.read_bytes(file.url) for file in found] == [b"set[1]/s-0.tar", b"set[1]/s-1.tar"]
    assert [file.name for file in found] == ["s-0.tar", "s-1.tar"]


def test_a_brace_range_costs_a_listing_and_not_a_request_for_each_name(server, relay):
    server[0].pipe({f"bucket/range/s-{number:02}.tar": b"x" for number in range(50)})
    before = relay.requests
    found = find_files("s3://bucket/range/s-{00..39}.tar")
    assert [file.name for file in found] == [f"s-{number:02}.tar" for number in range(40)]
    with pytest.raises(InputError, match=r"s-50\.tar does not exist"):
        find_files("s3://bucket/range/s-{00..99}.tar")
    assert relay.requests - before < 20


@pytest.mark.parametrize("first", [storage.names_in, storage.exists])
def test_a_throttled_look_up_of_credentials_is_made_again(role, first):
    role.refusals = 3
    assert first("s3://private/closed")
    assert (load(listed("s3://private/closed").rows, 8).pixels == noise(1)).all()
    assert role.look_ups == 4


def test_a_process_that_read_without_credentials_finds_them_when_it_needs_them(role):
    role.refusals = 1
    assert (load(listed("s3://bucket/open").rows, 8).pixels == noise(1)).all()
    assert role.look_ups == 1  # a public bucket waits for no more
    storage.write_bytes("s3://bucket/written", b"x")
    assert storage.read_bytes("s3://bucket/written") == b"x"


def test_without_credentials_a_private_bucket_is_refused_and_may_be_tried_again(role):
    role.refusals = 1000
    with pytest.raises(InputError, match="not public, and no credentials were found"):
        listed("s3://private/closed")
    before = role.look_ups
    with pytest.raises(PermissionError):
        storage.names_in("s3://private/closed")
    assert role.look_ups == before + 1
    role.refusals = 0
    assert len(listed("s3://private/closed").rows) == 1


def test_the_lock_outlasts_conflicts_and_has_one_holder(relay):
    relay.conflicts = 3
    first, second = lock_at("s3://bucket/run[1]/lock"), lock_at("s3://bucket/run[1]/lock")
    assert first.take() and not relay.conflicts
    assert not second.take()
    first.release()
    assert second.take()
    second.release()


def test_an_object_is_created_once(relay):
    assert storage.create("s3://bucket/once", b"first")
    assert storage.create("s3://bucket/once", b"first")  # as after an answer that was lost
    assert not storage.create("s3://bucket/once", b"second")
    relay.conflicts = 1
    assert not storage.create("s3://bucket/once", b"third")


def test_as_many_requests_are_under_way_as_a_fetch_makes(server, relay):
    server[0].pipe("bucket/apart.tar", tar_of({f"{n}.{end}": bytes(5000) for n in range(64) for end in ("png", "bin")}))
    rows = listed("s3://bucket/apart.tar").rows
    relay.delay, relay.most_at_once = 2, 0
    load(rows, 8)
    assert relay.most_at_once > retries.REQUESTS_AT_ONCE / 2


def test_a_list_of_images_in_a_bucket(tmp_path):
    (tmp_path / "a.csv").write_text("file,label\ns3://private/closed/1.png,cat\n")
    assert list(labels(tmp_path / "a.csv").values()) == ["cat"]


@pytest.mark.parametrize("site", ["s3://bucket", "http://{host}"])
@pytest.mark.parametrize("listens", [False, True], ids=["refuses", "is silent"])
def test_a_list_of_images_in_a_store_that_cannot_be_reached(tmp_path, monkeypatch, site, listens):
    monkeypatch.setattr(retries, "_FIRST_ANSWER_SECONDS", 0.3)
    monkeypatch.setattr(retries, "_FIRST_CONTACT_SHARE", 0.001)
    with socket.socket() as port:
        port.bind(("127.0.0.1", 0))
        if listens:
            port.listen()
        host = f"127.0.0.1:{port.getsockname()[1]}"
        monkeypatch.setenv("AWS_ENDPOINT_URL", f"http://{host}")
        (tmp_path / "a.csv").write_text("".join(f"{site.format(host=host)}/{n}.png,c{n % 2}\n" for n in range(99)))
        with pytest.raises(InputError, match=r"0\.png does not answer.*Check the address"):
            listed(tmp_path / "a.csv")
