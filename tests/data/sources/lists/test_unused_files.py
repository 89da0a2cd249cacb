"""Files that lie among the images and give no labels: each is named, and none is misread."""

import json

import pytest
from made_sources import build, labels, listed, parquet_of

from sst_ray.errors import InputError

CLASSES = {f"{('ash', 'elm')[at // 6]}/{at}.jpg": ("ash", "elm")[at // 6] for at in range(12)}
FLAT = [f"p{at}.jpg" for at in range(4)]


def each(line):
    return "".join(line.format(key=key, at=at, odd=at % 2) + "\n" for at, key in enumerate(CLASSES))


BESIDE_CLASSES = {
    "labels.xlsx": b"PK",
    "annotations.xml": "<a/>",
    "instances.json": "{}",
    "annotations.json": json.dumps({"images": [{"id": 1}]}),
    "labels.txt": "0 ash\n1 elm\n",
    "sample_submission.csv": each("{key},elm"),
    "old/elsewhere.csv": "file,label\nx.jpg,oak\n",
    "captions.csv": "file,text\n" + each("{key},tree {at}"),
    "credits.txt": each("{key} author{odd}"),
    "image_list.txt": each("{key} camera{odd}"),
    "pretrained_on.txt": "ash/0.jpg\nelm/6.jpg\n",
    "valid_files.txt": each("{key}").partition("\n")[2],
    "test_log.txt": each("{at} 0.12{at}"),
    "test notes.txt": "café".encode("latin-1"),
    "ash/0.txt": "a caption",
}


@pytest.mark.parametrize("name", BESIDE_CLASSES)
@pytest.mark.parametrize("root", ["", "all.tar/"])
def test_a_file_that_is_not_used_is_named_and_changes_nothing(tmp_path, root, name):
    source = build(tmp_path, *(root + key for key in CLASSES), files={root + name: BESIDE_CLASSES[name]})
    listing = listed(source, "labeled")
    assert labels(source) == {root + key: label for key, label in CLASSES.items()}
    assert listing.skipped == [] and listing.rows["part"].null_count == len(CLASSES)
    assert any(name in note and "not used" in note and source in note for note in listing.notes)


def test_the_error_for_a_source_without_labels_names_its_files(tmp_path):
    source = build(tmp_path, *FLAT, files={"trees.txt": "p0.jpg ash\np1.jpg elm\np2.jpg ash\np3.jpg elm\n"})
    with pytest.raises(InputError, match=r"has no labels\. trees\.txt is not used.*read\.labels=NAME"):
        listed(source, "labeled")
    assert list(labels(source, labels="trees.txt").values()) == ["ash", "elm"] * 2


def test_a_file_for_each_image_does_not_crowd_out_the_others(tmp_path):
    images = [f"ash/{at}.jpg" for at in range(30)]
    files = {key.replace("jpg", "txt"): "0 0.5 0.5" for key in images} | {"test_2.txt": "ash/1.jpg", "z.txt": ""}
    source = build(tmp_path, *images, files=files)
    assert labels(source, "test") == {"ash/1.jpg": "ash"}
    first, second = listed(source).notes
    assert "Files such as ash/0.txt" in first and "z.txt is not used" in second


GUESSES = {"key": FLAT, "label": ["ash", "elm"] * 2, "score": [0.9] * 4}
WRITTEN_BY_SST_RAY = {
    "predictions.csv": "key,label,score\np0.jpg,ash,0.9\np1.jpg,elm,0.8\n",
    "labels.csv": "key,label,score,unknown\np0.jpg,ash,0.9,False\np1.jpg,elm,0.8,False\n",
    "test.csv": "\ufeffkey;label;score\np0.jpg;ash;0,9\np1.jpg;elm;0,8\n",
    "out/truth.parquet": parquet_of(GUESSES),
    "run/label_next.csv": "source,key,guess,score\nx,p0.jpg,ash,0.5\nx,p1.jpg,ash,0.5\n",
    "run/doubtful_labels.csv": "source,key,label,label_score,guess,guess_score\nx,p0.jpg,ash,0.1,elm,0.9\n",
    "run/skipped.csv": "source,key,cause\nx,p0.jpg,damaged\nx,p1.jpg,damaged\n",
}


@pytest.mark.parametrize("name", WRITTEN_BY_SST_RAY)
def test_what_sst_ray_wrote_is_never_the_truth(tmp_path, name):
    source = build(tmp_path, *FLAT, files={name: WRITTEN_BY_SST_RAY[name]})
    for options in ({}, {"label_column": "label"}, {"labels": "*"}):
        with pytest.raises(InputError, match=f"has no labels. {name} is not used"):
            listed(source, "test", **options)
    build(tmp_path, files={"mine.csv": "file,label\n" + "".join(f"{key},oak\n" for key in FLAT)})
    assert labels(source, "test") == dict.fromkeys(FLAT, "oak")


def test_a_run_folder_is_named_once(tmp_path):
    files = {f"run/{name}": "{}" for name in ("summary.json", "config.yaml", "skipped.csv", "model/model.json")}
    (note,) = [note for note in listed(build(tmp_path, *FLAT, files=files)).notes if "not used" in note]
    assert note.endswith("run/ is not used, as it is a run folder.")


def test_corrected_predictions_are_read_when_asked_for_by_name(tmp_path):
    source = build(tmp_path, *FLAT, files={"a.parquet": parquet_of(GUESSES)})
    for listing in (listed(source, "labeled", labels="a.parquet"), listed(f"{source}/a.parquet", "labeled")):
        assert listing.rows["label"].to_pylist() == GUESSES["label"]
        assert "a model's predictions" in listing.notes[0]
