import json

import pytest
from made_sources import SHARED, build, needs_shared, picture

from sst_ray.api.check import check, describe
from sst_ray.errors import InputError


def test_check_reports_what_is_wrong(tmp_path):
    files = {"train/cat/a.png": picture(0), "train/dog/a.png": picture(0), "train/dog/bad.png": "oops"}
    files |= {"train/cat/b.png": picture(1), "test/cat/b.png": picture(1)}
    result = json.loads(json.dumps(check(build(tmp_path, files=files))))
    assert (result["images"], result["classes"], result["parts"]) == (4, {"cat": 3, "dog": 1}, {"test": 1, "train": 3})
    assert [entry["key"] for entry in result["skipped"]] == ["train/dog/bad.png"]
    assert result["sizes"]["commonest"] == {"8x8": 4}
    assert len(result["duplicates"]) == 2
    assert result["conflicts"] == [{"keys": ["train/cat/a.png", "train/dog/a.png"], "labels": ["cat", "dog"]}]
    assert result["leaks"] == [["test/cat/b.png", "train/cat/b.png"]]
    assert "train/dog/bad.png: not an image" in describe(result)


def test_check_reports_a_file_that_is_listed_twice_over(tmp_path):
    source = build(tmp_path, "a.png", "b.png", files={"l.csv": "file,label\na.png,x\na.png,y\nb.png,x\n"})
    assert check(source)["conflicts"] == [{"keys": ["a.png"], "labels": ["x", "y"]}]


def test_a_source_that_is_mostly_unreadable_is_an_error(tmp_path):
    with pytest.raises(InputError, match=r"mostly unreadable \(2 of 3 tried\), for example 2\.png"):
        check(build(tmp_path, "1.png", files={"2.png": "x", "3.png": "x"}))


def test_a_check_that_runs_out_of_time_says_so(tmp_path):
    result = check(build(tmp_path, files={f"a.tar/{n}.png": picture(0) for n in range(256)}), seconds=0)
    assert (result["images"], result["examined"]) == (256, 128)
    assert "a sample of 128" in describe(result)


def test_an_unknown_setting_is_refused(tmp_path):
    with pytest.raises(InputError, match=r"read\.band`.*bands"):
        check(tmp_path, band=1)


@needs_shared
@pytest.mark.parametrize(
    ("name", "images", "classes"),
    [
        ("eurosat/labeled-0", 200, 10),
        ("eurosat/unlabeled", 8000, 0),
        ("imagenet-small", 16000, 200),
        ("cifar100?split=test", 10000, 100),
    ],
)
def test_the_sample_data(name, images, classes):
    result = check(SHARED / name, seconds=0)
    assert (result["images"], len(result["classes"]), result["skipped"]) == (images, classes, [])
