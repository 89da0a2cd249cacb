import pytest
from made_sources import build, labels, listed

from sst_ray.data.sources.source import own_split
from sst_ray.errors import InputError

TRUTH = {"img/00042.jpg": "cat", "img/00043.jpg": "sea lion", "img/00044.jpg": "cat"}
CLEAN = "file,label\nimg/00042.jpg,cat\nimg/00043.jpg,sea lion\nimg/00044.jpg,cat\n"
SAVED_AS = {
    "clean": CLEAN,
    "ids": CLEAN.replace("img/", "").replace(".jpg", "").replace("file", "id"),
    "ids that lost their zeros": CLEAN.replace("img/000", "").replace(".jpg", ""),
    "semicolons": CLEAN.replace(",", ";"),
    "a line that names the delimiter": "sep=;\n" + CLEAN.replace(",", ";"),
    "tabs": CLEAN.replace(",", "\t"),
    "a byte-order mark and CRLF": "\ufeff" + CLEAN.replace("\n", "\r\n"),
    "UTF-16": CLEAN.replace(",", "\t").encode("utf-16"),
    "CR": CLEAN.replace("\n", "\r"),
    "backslashes": CLEAN.replace("/", "\\"),
    "paths from another machine": CLEAN.replace("img/", "C:\\Users\\me\\pets\\img\\"),
    "empty rows": CLEAN.replace("\n", "\n,\n\n"),
    "empty columns": "".join(f",{line},,\n" for line in CLEAN.splitlines()),
    "a title": "Pets, May 2025\nLabelled by the ward,\n\n" + CLEAN,
    "stray spaces": CLEAN.replace(",", " , ").replace("\n", "\xa0\n"),
    "letter case": CLEAN.replace("file,label", "File,LABEL").replace("jpg", "JPG"),
    "no header": CLEAN.partition("\n")[2],
    "a repeated header": CLEAN.replace("lion\n", "lion\nfile,label\n"),
    "unusual names": CLEAN.replace("file,label", "Aufnahme,Tierart"),
    "row numbers": ",id,label,age\n42,00043,sea lion,1\n43,00042,cat,2\n44,00044,cat,3\n",
    "one-hot with decimal commas": "image;cat;sea lion\n00042;1,0;0,0\n00043;0,0;1,0\n00044;1,0;0,0\n",
}


@pytest.mark.parametrize("form", SAVED_AS)
def test_lists_as_spreadsheets_save_them(tmp_path, form):
    source = build(tmp_path, *TRUTH, files={"pets.csv": SAVED_AS[form]})
    assert labels(source) == labels(f"{source}/pets.csv") == TRUTH
    assert listed(source).skipped == []


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (CLEAN.replace("sea lion", "sea li\xf6n").encode("latin-1"), "CSV UTF-8"),
        (CLEAN.replace("sea lion", '"sea lion'), "quotation marks"),
        (CLEAN.replace("sea lion", "lion, sea"), "line 3 has more cells"),
        (CLEAN.replace("sea lion", "Cat"), r"Cat and cat.*read\.label_case"),
        ("id,colour,shape\n00042,red,round\n00043,red,flat\n", r"colour, shape.*read\.label_column"),
        ("id,class,category\n00042,a,b\n00043,c,d\n", r"read\.label_column"),
        ("id,a,b\n00042,1,1\n00043,0,0\n00044,1,0\n", "none or several"),
        ("id,a,b\n" + "00042,1,0\n00043,0,1\n" * 3 + "00044,#REF!,0\n", "line 8 has #REF! in the column a"),
        (CLEAN + "".join(f"{n}.jpg,cat\n" for n in range(100, 104)), "mostly unreadable"),
    ],
)
def test_a_list_that_is_unclear_stops_only_what_needs_labels(tmp_path, content, message):
    source = build(tmp_path, *TRUTH, files={"pets.csv": content})
    for given in (source, f"{source}/pets.csv"):
        with pytest.raises(InputError, match=message):
            listed(given, "labeled")
    assert labels(source, "unlabeled") == dict.fromkeys(TRUTH)


def test_settings_settle_what_is_unclear(tmp_path):
    source = build(tmp_path, *TRUTH, files={"a.csv": "id,colour,shape\n00042,Red,o\n00043,red,x\n00044,blue,o\n"})
    assert list(labels(source, label_column="colour", label_case="lower").values()) == ["red", "red", "blue"]
    assert list(labels(source, label_column="colour", label_case="keep").values()) == ["Red", "red", "blue"]
    with pytest.raises(InputError, match="no column size"):
        listed(source, "labeled", label_column="size")


def test_a_list_given_as_the_source_picks_the_images(tmp_path):
    build(
        tmp_path, *TRUTH, "img/other.jpg", files={"pets.csv": CLEAN, "lists/up.csv": CLEAN.replace("img/", "../img/")}
    )
    assert labels(tmp_path / "pets.csv") == labels(tmp_path / "lists/up.csv") == TRUTH
    build(tmp_path, files={"lists/ids.csv": SAVED_AS["ids"]})
    with pytest.raises(InputError, match=r"read\.image_folder"):
        listed(tmp_path / "lists/ids.csv")
    assert labels(tmp_path / "lists/ids.csv", image_folder=str(tmp_path)) == TRUTH


def test_missing_ambiguous_and_conflicting_lines_are_named(tmp_path):
    lines = "gone.jpg,cat\ntwin.jpg,cat\nboth.jpg,cat\nboth.jpg,dog\ndog/only.jpg,dog\nimg/00042.jpg,cat\n"
    source = build(
        tmp_path, *TRUTH, "a/twin.jpg", "b/twin.jpg", "both.jpg", "cat/only.jpg", files={"a.csv": CLEAN + lines}
    )
    assert labels(f"{source}/a.csv") == TRUTH
    causes = {entry.key: entry.cause for entry in listed(f"{source}/a.csv").skipped}
    assert set(causes) == {"gone.jpg", "twin.jpg", "both.jpg", "dog/only.jpg"}
    assert "line 5" in causes["gone.jpg"] and "fits 2 files" in causes["twin.jpg"] and "cat, dog" in causes["both.jpg"]


def test_a_competition_folder(tmp_path):
    lists = {
        "train.csv": "id,breed\n1,pug\n2,akita\n",
        "test.csv": "id\n1\n",
        "sample_submission.csv": "id,label\n1,pug\n",
    }
    source = build(tmp_path, "train/1.jpg", "train/2.jpg", "test/1.jpg", files=lists)
    assert labels(source) == labels(f"{source}/train.csv") == {"train/1.jpg": "pug", "train/2.jpg": "akita"}
    assert not own_split(source, "test")


def test_hugging_face_metadata_in_each_part(tmp_path):
    lists = {f"{part}/metadata.csv": f"file_name,label\n1.png,{k}\n" for part, k in (("train", "cat"), ("test", "dog"))}
    source = build(tmp_path, "train/1.png", "test/1.png", files=lists)
    assert (labels(source), labels(source, "test")) == ({"train/1.png": "cat"}, {"test/1.png": "dog"})


@pytest.mark.parametrize(
    "lists",
    [
        {"a.csv": "path,label,split\ncat/1.jpg,cat,train\ndog/2.jpg,dog,train\ncat/3.jpg,cat,test\n"},
        {"meta/train.txt": "cat/1\ndog/2\n", "meta/test.txt": "cat/3\n"},
        {"train.txt": "cat/1.jpg 0\ndog/2.jpg 1\ncat/3.jpg 0\n", "test.txt": "cat/3.jpg 0\n"},
    ],
)
def test_lists_divide_a_source(tmp_path, lists):
    source = build(tmp_path, "cat/1.jpg", "dog/2.jpg", "cat/3.jpg", files=lists)
    assert labels(source) == labels(source, "unlabeled") == {"cat/1.jpg": "cat", "dog/2.jpg": "dog"}
    assert labels(source, "test") == {"cat/3.jpg": "cat"}


def test_a_list_overrules_folders_that_are_not_its_classes(tmp_path):
    source = build(
        tmp_path, "one/a.jpg", "one/b.jpg", "two/c.jpg", files={"m.csv": "image_id,dx,age\na,mel,3\nb,nv,4\nc,mel,5\n"}
    )
    assert list(labels(source).values()) == ["mel", "nv", "mel"]


def test_captions_leave_the_folders_their_say(tmp_path):
    source = build(
        tmp_path, "cat/1.jpg", "dog/2.jpg", files={"metadata.csv": "file_name,text\ncat/1.jpg,hi\ndog/2.jpg,ho\n"}
    )
    assert list(labels(source).values()) == ["cat", "dog"]


def test_folders_and_lists_that_disagree_are_for_the_user_to_choose_between(tmp_path):
    source = build(tmp_path, "cat/1.jpg", "dog/2.jpg", files={"out.csv": "key,label\ncat/1.jpg,dog\ndog/2.jpg,dog\n"})
    with pytest.raises(InputError, match=r"cat/1\.jpg is cat by its folder.*read\.labels=out\.csv"):
        listed(source, "labeled")
    assert list(labels(source, labels="folders").values()) == ["cat", "dog"]
    build(tmp_path, files={"new.csv": "key,label\ncat/1.jpg,lynx\ndog/2.jpg,dog\n"})
    with pytest.raises(InputError, match=r"new\.csv and out\.csv"):
        listed(source, "labeled")
    assert list(labels(source, labels="new.csv").values()) == ["lynx", "dog"]


def test_isic_with_its_list_in_a_folder_beside_the_images(tmp_path):
    images = {"Task3_Training_Input/ISIC_01.jpg": "NV", "Task3_Training_Input/ISIC_02.jpg": "MEL"}
    truth = "image,MEL,NV,BCC\nISIC_01,0.0,1.0,0.0\nISIC_02,1.0,0.0,0.0\n"
    assert (
        labels(build(tmp_path, *images, files={"Task3_Training_GroundTruth/Task3_Training_GroundTruth.csv": truth}))
        == images
    )


def test_a_line_of_totals_does_not_hide_one_hot_columns(tmp_path):
    text = "id,cat,sea lion\n00042,1.0E+00,0\n00043,0,1\n00044,1,0\nTotal,2,1\n"
    source = build(tmp_path, *TRUTH, files={"a.csv": text})
    assert labels(source) == TRUTH
    assert [entry.key for entry in listed(source).skipped] == ["Total"]
