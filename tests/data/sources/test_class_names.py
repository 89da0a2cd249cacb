import unicodedata

import pytest
from made_sources import build, labels, listed, parquet_of, picture

from sst_ray.data.options import ReadOptions
from sst_ray.data.sources.class_names import unify_classes
from sst_ray.errors import InputError

NFC, NFD = (unicodedata.normalize(form, "café") for form in ("NFC", "NFD"))
LAYOUTS = {
    "folders": lambda names: {f"{name}/{at}.png": picture(at) for at, name in enumerate(names)},
    "parts": lambda names: {f"{('train', 'test')[at % 2]}/{k}/{at}.png": picture(at) for at, k in enumerate(names)},
    "a list": lambda names: (
        {f"p{at}.png": picture(at) for at in range(len(names))}
        | {"l.csv": "file,label\n" + "".join(f'p{at}.png,"{name}"\n' for at, name in enumerate(names))}
    ),
    "Parquet": lambda names: {"a.parquet": parquet_of({"image": [*map(picture, names)], "label": names})},
    "WebDataset": lambda names: (
        {f"a.tar/{at}.png": picture(at) for at in range(len(names))}
        | {f"a.tar/{at}.cls": name for at, name in enumerate(names)}
    ),
}


def classes(source, **options):
    return set(labels(f"{source}?split=all", **options).values())


@pytest.mark.parametrize("layout", LAYOUTS)
def test_letter_case_is_for_the_user_to_decide(tmp_path, layout):
    source = build(tmp_path, files=LAYOUTS[layout](["Cat", "cat", "dog"]))
    with pytest.raises(InputError, match=r"Cat and cat.*read\.label_case"):
        listed(source, "labeled")
    assert classes(source, label_case="lower") == {"cat", "dog"}
    assert classes(source, label_case="keep") == {"Cat", "cat", "dog"}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_two_forms_of_an_accent_are_one_class(tmp_path, layout):
    assert classes(build(tmp_path / "both", files=LAYOUTS[layout]([NFD, NFC, "tea"]))) == {NFC, "tea"}
    assert classes(build(tmp_path / "one", files=LAYOUTS[layout]([NFD, "tea"]))) == {NFD, "tea"}


def test_a_list_agrees_with_folders_in_the_other_form(tmp_path):
    source = build(tmp_path, f"{NFD}/a.png", "tea/b.png", files={"l.csv": f"file,label\na.png,{NFC}\nb.png,tea\n"})
    assert classes(source) == {NFC, "tea"}


def test_classes_that_are_known_keep_their_spelling(tmp_path):
    rows = listed(build(tmp_path, "cat/1.png", f"{NFC}/2.png")).rows

    def respelled(known, **options):
        return set(unify_classes(rows, ReadOptions(**options), "--test", known)["label"].to_pylist())

    assert respelled(["cat", "Cat", NFD]) == {"cat", NFD}
    assert respelled(["Cat", NFD], label_case="lower") == {"Cat", NFD}
    with pytest.raises(InputError, match="--test has the label cat for the class Cat"):
        respelled(["Cat"])
