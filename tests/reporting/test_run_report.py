import html
import json
import re
import shutil
import threading
import time
from html.parser import HTMLParser

import fsspec
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from made_outputs import run_python

import sst_ray
from sst_ray.cli import main
from sst_ray.data.rows import with_columns
from sst_ray.reporting import thumbnails, words
from sst_ray.reporting.axes import Axis
from sst_ray.reporting.page import write_report
from sst_ray.reporting.stored_run import StoredRun
from sst_ray.reporting.tables import csv_bytes
from sst_ray.tasks.registry import scale_of

MEASURE = """const root = page.documentElement, wide = root.scrollWidth - root.clientWidth;
  this.style.width = '400px';
  return {
    overflow: [wide, root.scrollWidth - root.clientWidth],
    widths: [...page.images].map(image => image.naturalWidth),
    charts: [...page.querySelectorAll('svg')].map(chart => chart.getBBox().height),
    scripts: page.scripts.length,
    requests: this.contentWindow.performance.getEntriesByType('resource').length,
    text: page.body.innerText,
  }"""


class Page(HTMLParser):
    def __init__(self, run):
        super().__init__()
        self.source, self.tags, self.text = (run / "report.html").read_text(), [], ""
        self.feed(self.source.partition("</head>")[2])

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, dict(attributes)))

    def handle_data(self, data):
        self.text += data

    def section(self, name):
        return re.search(rf'<section id="{name}">(.*?)</section>', self.source, re.S)[1]


def rebuilt(run):
    sst_ray.report(run)
    return Page(run)


def summary_of(run, **changes):
    summary = json.loads((run / "summary.json").read_text()) | changes
    (run / "summary.json").write_text(json.dumps(summary))
    return summary


def give_labels(run, rows):
    pq.write_table(rows, run / "labels.parquet")
    summary_of(run, pseudo_labels="labels.parquet")


@pytest.fixture
def large_run(auto_run):
    """1,000 classes with long names, 200,000 pseudo-labels and 20,000 skipped files."""
    random, names = np.random.default_rng(0), [f"<script>{number} {'long name ' * 8}" for number in range(1000)]
    pairs = [[true, (true + 7 * step) % 1000, int(random.integers(1, 9))] for true in range(1000) for step in range(20)]
    (auto_run / "confusions.json").write_text(json.dumps({"classes": names, "pairs": pairs}))
    rows = StoredRun.at(str(auto_run)).pseudo_labels()[0]
    rows = rows.take(random.integers(len(rows), size=200_000))
    give_labels(auto_run, with_columns(rows, label=pa.array(names).take(random.integers(1000, size=len(rows)))))
    skipped = [["source", "key", "cause"], *(["/data", f"{'x' * 200}{n}.jpg", "damaged"] for n in range(20_000))]
    (auto_run / "skipped.csv").write_bytes(csv_bytes(skipped))
    return auto_run


def test_training_leaves_a_page_that_leads_with_the_verdict(soft_run):
    page, summary = Page(soft_run), summary_of(soft_run)
    assert html.unescape(re.search("<h1>(.*)</h1>", page.source)[1]) == words.outcome(summary)
    assert words.figure(summary["final"]["metrics"], scale_of("accuracy")) in page.text
    assert "Accuracy against cost" in page.text
    fits = re.findall("<h3>(.*?)</h3>", page.section("curves"))
    assert fits == [stage["name"] for stage in summary["stages"] if re.search("fit|train|tune", stage["name"])]
    assert all(stage["name"] in page.section("time") for stage in summary["stages"])
    assert sum(map(int, re.findall(r'transparent\)">(\d+)<', page.source))) == summary["final"]["metrics"]["images"]


def test_advice_has_pictures(auto_run):
    page = rebuilt(auto_run)
    assert "Accuracy against time" in page.text
    assert page.section("label-next").count("<img") == 16
    assert page.section("pseudo-labels").count("<img") >= 9
    assert "not shown" not in page.text


def test_doubtful_labels_have_pictures_and_their_own_names(auto_run, trained):
    key = StoredRun.at(str(auto_run)).checked_rows()["key"][0].as_py()
    header = ["source", "key", "label", "label_score", "guess", "guess_score"]
    rows = [header, [str(trained / "labeled"), key, "=1+1", 0.1, "'quoted", 0.9]]
    (auto_run / "doubtful_labels.csv").write_bytes(csv_bytes(rows))
    section = html.unescape(rebuilt(auto_run).section("doubtful-labels"))
    assert f'alt="{key}"' in section
    assert ">=1+1<" in section
    assert ">90% 'quoted<" in section


def test_users_text_stays_text(auto_run):
    summary_of(auto_run, notes=['<b onclick="x">{{ 1 + 1 }}</b>'])
    page = rebuilt(auto_run)
    for text in ("<script>", "=1+1", "café/<img src=x>.png", '<b onclick="x">{{ 1 + 1 }}</b>'):
        assert text in page.text
    assert not [tag for tag, attributes in page.tags if tag == "script" or "onclick" in attributes]
    assert all(attributes["src"].startswith("data:image/") for _, attributes in page.tags if "src" in attributes)


def test_credentials_stay_off_the_page(soft_run):
    url = "https://SECRET@files.example/a.tar?X-Amz-Signature=SECRET&b=SECRET"
    (soft_run / "skipped.csv").write_bytes(csv_bytes([["source", "key", "cause"], [url, "a", f"403, url='{url}'"]]))
    summary_of(soft_run, notes=[f"{url} is slow"], model=url)
    page = rebuilt(soft_run)
    assert "SECRET" not in page.source
    assert "https://files.example/a.tar is slow" in page.text


def test_a_thousand_classes_stay_small_and_quick_without_torch_or_ray(large_run):
    program = """
import time
from sst_ray.reporting.page import write_report
start = time.process_time()
write_report(sys.argv[1], 20)
print(time.process_time() - start)"""
    assert float(run_python(program, large_run, without=["torch", "ray"])) < 1.5
    page = Page(large_run)
    assert len(page.source) < 1_000_000
    assert "16 least accurate of 1,000 classes" in page.text
    assert page.section("pseudo-labels").count("<img") == 16 * 9
    assert page.section("skipped").count("<td>") == 20 * 3


def test_chromium_draws_it_with_no_network(large_run, chromium):
    sst_ray.report(large_run)
    seen = chromium(large_run, MEASURE)
    assert (seen["overflow"], seen["scripts"], seen["requests"]) == ([0, 0], 0, 0)
    assert len(seen["widths"]) > 144
    assert set(seen["widths"]) == {96}
    assert len(seen["charts"]) >= 2
    assert min(seen["charts"]) > 100
    assert "<script>" in seen["text"]


def test_images_that_are_gone_leave_gaps(soft_run):
    give_labels(soft_run, with_columns(StoredRun.at(str(soft_run)).pseudo_labels()[0], file=str(soft_run / "gone.png")))
    page = rebuilt(soft_run)
    assert "not shown: the file is gone" in page.text
    assert "<img" not in page.section("pseudo-labels")


def test_a_slow_source_does_not_hold_up_the_run(soft_run, monkeypatch):
    released, load = threading.Event(), thumbnails.load
    monkeypatch.setattr(thumbnails, "load", lambda *arguments: released.wait(60) and load(*arguments))
    start = time.time()
    write_report(str(soft_run), 0.05)
    released.set()
    assert time.time() - start < 10
    assert "no time to read them" in Page(soft_run).text


def test_a_run_whose_stages_were_deleted(auto_run):
    shutil.rmtree(auto_run / "stages")
    assert words.outcome(summary_of(auto_run)) in rebuilt(auto_run).text


@pytest.mark.parametrize("status", ["running", "failed", "interrupted"])
def test_a_run_with_no_model_yet_shows_its_fit(status, soft_run):
    summary_of(soft_run, status=status, baseline=None, final=None, gain=None, judged_on=None, models=[], stages=[])
    (soft_run / "stages/new").mkdir()
    (soft_run / "stages/new/progress.json").write_text(json.dumps({"done": 0.25, "curve": [[1, 0.25, 2.3, 0.1]]}))
    assert "no model yet" in sst_ray.report(soft_run)
    page = Page(soft_run)
    assert "The same command resumes it" in page.text
    assert "unfinished fit 25% done" in page.text


def test_a_run_that_fails_leaves_a_page(trained, tmp_path, monkeypatch):
    def fail(*_):
        raise sst_ray.RunError("the loss is not a number")

    monkeypatch.setattr("sst_ray.engine.fit.Fit.work", fail)
    sources = {part: trained / part for part in ("labeled", "unlabeled")}
    with pytest.raises(sst_ray.RunError):
        sst_ray.train(out=tmp_path, inline=True, preset="soft", init="scratch", model="test_resnet", **sources)
    assert "This run failed" in Page(tmp_path).text


def test_a_baseline_alone_is_no_verdict_on_the_stream(soft_run):
    summary = summary_of(soft_run)
    summary_of(soft_run, status="running", final=summary["baseline"], models=summary["models"][:1])
    text = rebuilt(soft_run).text
    assert "only the baseline so far" in text
    assert "The stream" not in text


def test_a_run_with_nothing_to_judge_it(soft_run):
    models = [model | {"metrics": {"accuracy": None}} for model in summary_of(soft_run)["models"]]
    summary_of(soft_run, baseline=models[0], final=models[1], models=models, gain=None, judged_on=None)
    assert "The gain is unmeasured" in rebuilt(soft_run).text


def test_a_run_in_an_object_store(soft_run):
    store = fsspec.filesystem("memory")
    (soft_run / "report.html").unlink()
    store.put(str(soft_run), "/reported", recursive=True)
    sst_ray.report("memory://reported")
    assert b"data:image/jpeg" in store.cat("/reported/report.html")
    store.rm("/reported", recursive=True)


def test_the_command_compares_runs(soft_run, auto_run, tmp_path, capsys):
    twin = shutil.copytree(soft_run, tmp_path / "again/soft")
    assert main(["report", *map(str, (soft_run, auto_run, twin)), "--out", str(tmp_path / "report.html")]) == 0
    lines = capsys.readouterr().out.splitlines()
    for line, run in zip(lines[1:4], (soft_run, auto_run, twin), strict=True):
        assert line.startswith(f"{run.parent.name}/{run.name} ")
        assert f"{summary_of(run)['final']['metrics']['accuracy']:.1%}" in line
    assert [tag for tag, _ in Page(tmp_path).tags].count("polyline") == 3


@pytest.mark.parametrize(
    ("content", "message"), [(None, "holds no run"), ("{", "cannot be read"), ("[]", "is not that")]
)
def test_a_folder_that_is_no_run_is_refused(content, message, tmp_path, capsys):
    if content:
        (tmp_path / "summary.json").write_text(content)
    assert main(["report", str(tmp_path)]) == 2
    assert message in capsys.readouterr().err
    assert not (tmp_path / "report.html").exists()


def test_the_comparison_replaces_only_a_page(soft_run):
    with pytest.raises(sst_ray.InputError, match=r"End it with \.html"):
        sst_ray.report(soft_run, out=soft_run / "summary.json")


@pytest.mark.parametrize("values", [[0], [2.3], [0.891, 0.957], [0, 1], [-3e-5, 1e-5], [0, 487_000]])
def test_an_axis_holds_its_values(values):
    axis = Axis.over(values, 100, 0)
    assert 2 <= len(axis.ticks) <= 7
    assert all(0 <= axis(value) <= 100 for value in values)
