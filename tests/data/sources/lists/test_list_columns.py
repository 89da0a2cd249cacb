"""Which column of a list names the images, and which gives their classes."""

import json
import random

import pytest
from made_sources import build, labels, listed

from sst_ray.errors import InputError

ORDER = [7, 2, 10, 5, 0, 9, 3, 11, 6, 1, 8, 4]


def tree(image):
    return ("ash", "elm", "oak")[image // 4]


def written(header, line):
    """`line` may hold {row}, {image}, {other} and {label}."""
    lines = (line.format(row=at, image=n, other=ORDER[n], label=tree(n)) for at, n in enumerate(ORDER))
    return "\n".join([header, *lines])


def truth(key):
    return {key.format(image): tree(image) for image in ORDER}


@pytest.mark.parametrize(
    ("header", "line"),
    [
        (",img_no,label", "{row},{image},{label}"),
        ("Unnamed: 0,sample,class", "{row},{image}.0,{label}"),
        ("index,id,label", "{row},{image},{label}"),
        ("id,image,label", "{row},{image},{label}"),
        ("id,name,label", "{row},{image}.png,{label}"),
        ("frame,label,#", "{image},{label},{row}"),
        (",Unnamed: 0,number,label", "{row},{other},{image},{label}"),
        ("id,age,label", "{image},{other},{label}"),
        (",label", "{image},{label}"),
    ],
)
def test_row_numbers_are_not_taken_for_numbered_images(tmp_path, header, line):
    source = build(tmp_path, *truth("images/{}.jpg"), files={"trees.csv": written(header, line)})
    assert labels(source) == labels(f"{source}/trees.csv") == truth("images/{}.jpg")


@pytest.mark.parametrize(
    ("header", "line"),
    [
        ("id,sample,label", "{row},{image},{label}"),
        ("id,tile,label", "{other},{image},{label}"),
        ("", "{row},{image},{label}"),
        ("left,right,label", "{image}.jpg,{row}.jpg,{label}"),
        (",file,label", "{row},gone_{image}.jpg,{label}"),
        (",id,label", "{row},50{image},{label}"),
        ("id,name,label", "{row},img_{image},{label}"),
    ],
)
def test_two_columns_that_could_name_the_images_are_refused(tmp_path, header, line):
    source = build(tmp_path, *truth("{}.jpg"), files={"trees.csv": written(header, line)})
    with pytest.raises(InputError, match=r"trees\.csv, the images could be named by.*read\.image_column"):
        listed(source, "labeled")
    assert any("trees.csv are not used" in note for note in listed(source, "unlabeled").notes)


def test_a_spreadsheet_error_does_not_turn_row_numbers_into_names(tmp_path):
    text = written(",img_no,label", "{row},{image},{label}").replace("\n0,", "\n#DIV/0!,")
    assert labels(build(tmp_path, *truth("{}.jpg"), files={"a.csv": text})) == truth("{}.jpg")


def test_a_long_list_tells_its_ids_from_measurements_that_seldom_repeat(tmp_path):
    images = {f"a.tar/{at}.jpg": tree(at % 12) for at in range(1200)}
    widths = random.Random(0).choices(range(1200), k=1200)
    text = "id,w,label\n" + "".join(f"{at},{width},{tree(at % 12)}\n" for at, width in enumerate(widths))
    assert labels(build(tmp_path, files=dict.fromkeys(images, "x") | {"a.csv": text})) == images


@pytest.mark.parametrize("first", [0, 1])
def test_numbers_that_are_one_off_from_the_images_are_refused(tmp_path, first):
    text = "id,label\n" + "".join(f"{at + first},{tree(at)}\n" for at in range(12))
    source = build(tmp_path, *(f"{at + 1 - first}.jpg" for at in range(12)), files={"a.csv": text})
    with pytest.raises(InputError, match=f"counts from {first}.*one off.*image_column=1"):
        listed(source, "labeled")
    assert labels(source, image_column="1")["4.jpg"] == tree(4 - first)


def test_the_user_can_say_which_column_names_the_images(tmp_path):
    source = build(tmp_path, *truth("{}.jpg"), files={"a.csv": written("id,sample,label", "{row},{image},{label}")})
    assert labels(source, image_column="sample") == labels(source, image_column="2") == truth("{}.jpg")


@pytest.mark.parametrize(
    "path",
    [
        "/data/local-files/?d=images/leaf%20{image}.jpg",
        "/data/upload/1/8f3a2b1c-leaf_{image}.jpg",
        "/content/drive/My Drive/trees/leaf {image}.jpg",
        "D:\\scans\\leaf {image}.tif",
        "gs://bucket/leaf {image}.jpg?generation=1",
    ],
)
def test_paths_from_elsewhere_pair_by_their_stems(tmp_path, path):
    text = written("annotator,choice,id,image", "1,{label},{row}," + path)
    assert labels(build(tmp_path, *truth("images/leaf {}.jpg"), files={"a.csv": text})) == truth("images/leaf {}.jpg")


def test_a_stem_does_not_pair_a_missing_test_image_with_a_training_image(tmp_path):
    lists = {"a.csv": "file,label\n/x/train/1.jpg,ash\n/x/train/2.jpg,elm\n/x/test/1.jpg,oak\n"}
    source = build(tmp_path, "train/img/1.jpg", "train/img/2.jpg", "test/img/3.jpg", files=lists)
    assert labels(source) == {"train/img/1.jpg": "ash", "train/img/2.jpg": "elm"}


@pytest.mark.parametrize(
    ("header", "line", "suffix"),
    [
        ("", "images/my leaf, {image}.jpg {label} tree", " tree"),
        ("", "my leaf, {image} {label} 2", " 2"),
        ("", '"my leaf, {image}.jpg" {label}', ""),
        ("", "{label} images/my leaf, {image}.jpg", ""),
        ("", "{row} my leaf, {image}.jpg {label}", ""),
        ("", "my leaf, {image}.jpg {label} 0 {row} 8 8", ""),
        ("file width label", "my leaf, {image}.jpg  5{row}  {label}", ""),
    ],
)
def test_names_and_labels_with_spaces_in_a_text_list(tmp_path, header, line, suffix):
    images = truth("images/my leaf, {}.jpg")
    source = build(tmp_path, *images, files={"my labels.txt": written(header, line)})
    assert labels(source) == labels(f"{source}/my labels.txt") == {key: k + suffix for key, k in images.items()}


@pytest.mark.parametrize(
    "content", [truth("p{}.jpg"), [{"image": key, "label": label} for key, label in truth("p{}.jpg").items()]]
)
def test_labels_in_json(tmp_path, content):
    assert labels(build(tmp_path, *truth("p{}.jpg"), files={"labels.json": json.dumps(content)})) == truth("p{}.jpg")


@pytest.mark.parametrize("classes", [("bottle", "cap", "label"), ("miss", "target"), ("car", "train", "set")])
def test_a_one_hot_class_may_have_the_name_of_a_usual_column(tmp_path, classes):
    images = {f"p{at}.jpg": classes[at % len(classes)] for at in range(12)}
    lines = [", ".join([key, *(str(int(k == own)) for k in classes)]) for key, own in images.items()]
    text = "\n".join([", ".join(["filename", *classes]), *lines])
    assert labels(build(tmp_path, *images, files={"_classes.csv": text})) == images


def test_a_target_of_yes_or_no_is_not_one_hot_with_another_flag(tmp_path):
    images = {f"p{at}.jpg": str(at % 2) for at in range(12)}
    text = "file,smoker,target\n" + "".join(f"p{at}.jpg,{at // 6},{at % 2}\n" for at in range(12))
    assert labels(build(tmp_path, *images, files={"a.csv": text})) == images


def with_labels(root, names):
    lines = "".join(f'p{at}.jpg,"{name}"\n' for at, name in enumerate(names))
    return build(root, *(f"p{at}.jpg" for at in range(len(names))), files={"a.csv": f"image,labels\n{lines}"})


@pytest.mark.parametrize(
    ("names", "cause"),
    [
        (["scab", "rust", "healthy", "scab rust"], "several labels"),
        (["scab", "healthy", "scab;rust"], "several labels"),
        (["healthy", "scab rust", "rust scab"], "several labels"),
        (["0", "1", "16 0", "7 1 2"], "several labels"),
        (["['scab', 'rust']", "['rust']"], "one class"),
        (["0.137", "1.942", "2.718"], "measurements"),
    ],
)
def test_labels_that_are_not_one_class_each_are_refused(tmp_path, names, cause):
    with pytest.raises(InputError, match=rf"a\.csv.*{cause}"):
        listed(with_labels(tmp_path, names), "labeled")


@pytest.mark.parametrize(
    "names",
    [
        ["fox", "red fox", "red panda"],
        ["grade 1", "grade 2"],
        ["dog", "hot dog", "not hot dog"],
        ["sea", "lion", "sea lion", *"abcdefghij"],
    ],
)
def test_a_class_may_have_several_words(tmp_path, names):
    assert set(labels(with_labels(tmp_path, names)).values()) == set(names)


def test_lists_that_agree_with_some_folders_label_the_rest(tmp_path):
    parts = {"Train": "Train/{0}/a.png", "Test": "Test/{0}b.png", "Meta": "Meta/{0}.png"}
    images = {path.format(k): k for path in parts.values() for k in "012"}
    lists = {
        f"{part}.csv": "Width,ClassId,Path\n" + "".join(f"8,{k},{path.format(k)}\n" for k in "012")
        for part, path in parts.items()
    }
    assert labels(build(tmp_path, *images, files=lists), None) == images
