"""A class is spelled one way across all the sources of a command."""

import json
import unicodedata

import pytest
from toys import class_folders, toy_job

import sst_ray
from sst_ray.errors import InputError

NFC, NFD = (unicodedata.normalize(form, "rosé") for form in ("NFC", "NFD"))


def job_with(root, first, second, test, **changes):
    """Two labelled sources and a test set, each with its own name for the class red."""
    job = toy_job(root, unlabeled=[], supervised={"steps": 2, "batch": 8}, **changes)
    del job["pretrain"]
    job["labeled"] = [job["labeled"], class_folders(root / "more", (2, 2, 2), 8)]
    for folder, name in zip([*job["labeled"], job["test"]], (first, second, test), strict=True):
        (folder / "red").rename(folder / name)
    return job


@pytest.mark.parametrize(("second", "test", "flag"), [("Red", "red", "--labeled"), ("red", "Red", "--test")])
def test_letter_case_that_differs_between_sources_is_refused(tmp_path, second, test, flag):
    with pytest.raises(InputError, match=rf"{flag} .* has the label Red for the class red.*read\.label_case"):
        sst_ray.train(**job_with(tmp_path, "red", second, test))


def test_the_first_source_spells_the_class_for_the_others_and_for_eval(tmp_path):
    job = job_with(tmp_path, NFC, NFD, NFD)
    accuracy = sst_ray.train(**job)["final"]["metrics"]["accuracy"]
    classes = json.loads((job["out"] / "model/model.json").read_text())["classes"]
    assert len(classes) == 3 and NFC in classes
    assert sst_ray.evaluate(job["out"], job["test"])["accuracy"] == pytest.approx(accuracy)
