"""Builds and runs each example in docs/data.md."""

import re
import shlex
from pathlib import Path

import pytest
import yaml
from made_sources import build, parquet_of, picture

from sst_ray.api.check import check, describe
from sst_ray.data.options import ReadOptions

PAGE = (Path(__file__).parents[3] / "docs" / "data.md").read_text()
EXAMPLES = re.findall(r"```text\n(.*?)```\n```console\n\$ (.*?)\n(.*?)```", PAGE, re.DOTALL)


def content_of(path, text):
    if path.endswith(".parquet"):
        names, classes = zip(*(line.split(",") for line in text.splitlines()[1:]), strict=True)
        return parquet_of({"image": [picture(name) for name in names], "label": classes})
    return text or picture(path)


@pytest.mark.parametrize(("tree", "command", "printed"), EXAMPLES, ids=[command for _, command, _ in EXAMPLES])
def test_example(tmp_path, monkeypatch, tree, command, printed):
    entries = re.findall(r"^(\S.*)\n((?:    .*\n)*)", tree, re.MULTILINE)
    build(tmp_path, files={path: content_of(path, re.sub(r"(?m)^    ", "", text)) for path, text in entries})
    monkeypatch.chdir(tmp_path)
    source, *flags = shlex.split(command)[2:]
    settings = dict(flag.removeprefix("read.").split("=") for flag in flags[1::2])
    result = check(source, **{name: yaml.safe_load(value) for name, value in settings.items()})
    assert set(printed.splitlines()) <= set(describe(result).splitlines())
    assert result["skipped"] == result["notes"] == []


def test_every_example_is_run_and_every_setting_is_described():
    assert len(EXAMPLES) == PAGE.count("```console")
    assert [name for name in ReadOptions.model_fields if f"`{name}`" not in PAGE] == []
