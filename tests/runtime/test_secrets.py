"""Signatures and tokens in URLs reach their server, and no file or output."""

import io
import subprocess
import sys
import tarfile
import traceback

import pyarrow.parquet as pq
import pytest
from toys import class_folders, class_tars, settings_file, stages, toy_job
from web_server import guarded_files

import sst_ray
from sst_ray import storage
from sst_ray.cli import main
from sst_ray.data.options import DEFAULTS
from sst_ray.data.sources import contents
from sst_ray.data.sources.files import find_files
from sst_ray.errors import InputError
from sst_ray.redaction import redacted
from sst_ray.runtime.file_tasks import run_file_tasks

WORD = "hunter"  # in every secret


@pytest.fixture
def server(tmp_path):
    site = tmp_path / "site"
    class_folders(site / "labeled", (4, 4, 4), 1)
    class_tars(site / "stream", 21, 2)
    with tarfile.open(site / "test.tar", "w") as archive:
        archive.add(class_folders(tmp_path / "test", (4, 4, 3), 3), "")
    with tarfile.open(site / "stream/blue-2.tar", "a") as archive:
        archive.addfile(tarfile.TarInfo("empty.png"))
    with guarded_files(site, f"{WORD}1") as server:
        yield server


def signed_job(tmp_path, server, **changes):
    """A list of signed links, one of them dead, a signed brace range, and a token before the host."""
    query = f"X-Amz-Credential={server.secret}%2Fs3&X-Amz-Signature={server.secret}"
    images = [path.relative_to(tmp_path / "site") for path in sorted((tmp_path / "site/labeled").glob("*/*"))]
    lines = [f"http://{server.host}/{image}?{query},{image.parent.name}\n" for image in images]
    links = tmp_path / "links/labels.csv"
    links.parent.mkdir(exist_ok=True)
    links.write_text("".join(["file,label\n", *lines, f"http://{server.secret}@{server.host}/gone.png?{query},red\n"]))
    sources = {
        "labeled": links,
        "unlabeled": [f"http://{server.host}/stream/{{blue,green,red}}-2.tar?{query}"],
        "test": f"http://{server.secret}@{server.host}/test.tar",
    }
    return toy_job(tmp_path / "job", **sources, **changes)


def files_with_secrets(folder):
    def content(path):
        stored = path.read_bytes()
        return stored + str(pq.read_table(io.BytesIO(stored)).to_pydict()).encode() if stored[:4] == b"PAR1" else stored

    return [path for path in folder.rglob("*") if path.is_file() and WORD.encode() in content(path)]


def test_a_run_stores_no_secret_and_resumes_with_new_ones(tmp_path, server, capfd):
    job = signed_job(tmp_path, server)
    first = sst_ray.train(**job)
    run = job["out"]
    assert stages(first, reused=False) and "gone.png" in (run / "skipped.csv").read_text()

    server.secret = f"{WORD}2"
    job = signed_job(tmp_path, server)
    assert not stages(sst_ray.train(**job), reused=False)
    assert main(["predict", str(run), job["test"], "--out", str(tmp_path / "job/predictions.parquet")]) == 0
    assert pq.read_table(tmp_path / "job/predictions.parquet").num_rows == 11
    assert main(["check", str(job["labeled"]), "--json"]) == main(["check", job["unlabeled"][0]]) == 0
    assert main(["report", str(run)]) == 0
    assert not files_with_secrets(tmp_path / "job")
    output = "".join(capfd.readouterr())
    assert "gone.png" in output and WORD not in output

    stored = [sys.executable, "-m", "sst_ray", "check", storage.absolute(job["test"])]  # as config.yaml has it
    assert "must be given again" in subprocess.run(stored, capture_output=True, text=True).stderr


@pytest.mark.xdist_group("ray")
def test_a_worker_on_ray_gets_the_secret(tmp_path, server):
    source, counts = storage.absolute(signed_job(tmp_path, server)["test"]), []
    shard = contents.Group(source, find_files(source), None, DEFAULTS)
    run_file_tasks([shard.count], None, str(tmp_path), lambda _, images: counts.append(images), print)
    assert counts == [11]


@pytest.mark.long
@pytest.mark.xdist_group("ray")
def test_workers_on_ray_index_train_and_label_from_signed_addresses(tmp_path, server, capfd, monkeypatch):
    monkeypatch.setattr(contents, "WORTH_SPREADING_BYTES", 0)
    summary = sst_ray.train(**signed_job(tmp_path, server, inline=False))
    assert summary["status"] == "done" and "round-1/label" in stages(summary, reused=False)
    assert not files_with_secrets(tmp_path / "job") and WORD not in "".join(capfd.readouterr())


@pytest.mark.long
@pytest.mark.xdist_group("ray")
def test_so_do_the_trials_of_a_sweep(tmp_path, server, capfd):
    job = signed_job(tmp_path, server)
    sweep = {
        "command": "train",
        "settings": {**job, "val": job["test"], "test": None},
        "space": {"pretrain.steps": [4]},
    }
    summary = sst_ray.sweep(settings_file(tmp_path / "sweep.yaml", sweep))
    assert [trial["status"] for trial in summary["trials"]] == ["done"]
    assert not files_with_secrets(tmp_path / "job") and WORD not in "".join(capfd.readouterr())


def test_a_list_of_signed_links_labels_the_images_beside_it(tmp_path, server):
    links = signed_job(tmp_path, server)["labeled"].rename(tmp_path / "site/labels.csv")
    server.secret = "none that was given"
    found = sst_ray.check(links)
    assert found["images"] == 12 and "gone.png" in str(found) and WORD not in str(found)


def test_a_list_on_the_web_lends_its_signature_to_its_images(tmp_path, server):
    (tmp_path / "site/labeled/list.csv").write_text("file,label\nred/0.png,a\nblue/0.png,b\n")
    assert sst_ray.check(f"http://{server.host}/labeled/list.csv?sig={server.secret}")["images"] == 2


@pytest.mark.parametrize(
    ("url", "cause"),
    [
        ("s3://me:hunter/2+a@bucket/a.png", "holds a password"),
        ("s3://me:/hunter@bucket/a.png", "holds a password"),
        ("s3://me:12/hunter@bucket/a.png", "holds a password"),
        ("s3://hunter@bucket/a.png", "signature or token"),
        ("http://me:hunter/2@{host}/a.png", "holds a password"),
        ("http://me:2/hunter@{host}/a.png", "holds a password"),
        ("http://me:hunter?#@{host}/a.png", "password|no images"),
        ("http://hunter/2@{host}/a.png", "holds a password"),
        ("http://{host}/test.png?anything=hunter", "may have expired"),
        ("http://hunter@{host}/test.png", "may have expired"),
        ("http://hunter1@{host}/missing.png", "does not exist|no images"),
        ("http://hunter@{host}x/a.png", "not valid"),
    ],
)
@pytest.mark.parametrize("place", ["source", "cell"])
def test_a_refusal_shows_no_secret_even_in_its_traceback(tmp_path, server, url, cause, place):
    url = url.format(host=server.host)
    (tmp_path / "list").mkdir()
    (tmp_path / "list/a.csv").write_text(f"file,label\n{url},cat\n")
    with pytest.raises(InputError, match=cause) as refusal:
        sst_ray.check(url if place == "source" else tmp_path / "list/a.csv")
    assert WORD not in "".join(traceback.format_exception(refusal.value))


def test_nor_does_a_slip_in_the_settings(tmp_path, server, capfd):
    url = f"http://{server.host}/a.tar?sig={server.secret}"
    with pytest.raises(SystemExit):
        main(["train", url])
    with pytest.raises(InputError) as refusal:
        sst_ray.train(config=settings_file(tmp_path / "job.yaml", toy_job(tmp_path, unlabelled=url, seed=url)))
    assert WORD not in "".join([*traceback.format_exception(refusal.value), *capfd.readouterr()])


@pytest.mark.parametrize(
    "text",
    [
        "s3://bucket/icons/a@2x.png",
        "http://localhost:8000/icons/a@2x.png",
        "https://files.example/a@2x.png?download=true",
        "abfs://container@account.dfs.core.windows.net/a",
        "s3://bucket/data?split=test",
        "s3://bucket/shard-?.tar",
        "torchvision://DTD?root=/data&split=train",
    ],
)
def test_what_is_no_secret_stays(text):
    assert storage.absolute(text) == redacted(text) == text
