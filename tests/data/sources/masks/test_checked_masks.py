"""What `check` says of images with masks."""

import shutil

from made_masks import pairs, put

import sst_ray


def test_check_counts_pairs_and_the_masks_that_hold_each_class(tmp_path):
    pairs(tmp_path, "img_dir/{}.png", "ann_dir/{}.png", range(3))
    pairs(tmp_path, "img_dir/{}.png", "ann_dir/{}.png", (3, 4), classes=2)
    (tmp_path / "ann_dir/4.png").unlink()
    put(tmp_path / "classes.txt", "ground\ncrack\nrust")
    result = sst_ray.check(tmp_path)
    assert (result["task"], result["images"], result["unlabeled"]) == ("segment", 4, 1)
    assert result["classes"] == {"ground": 4, "crack": 4, "rust": 3}


def test_check_says_what_train_would_refuse(tmp_path):
    pairs(tmp_path, classes=2)
    pairs(tmp_path, names=(4, 5), save=lambda numbers: numbers * 255, classes=2)
    assert "saved in two ways" in sst_ray.check(tmp_path)["notes"][0]


def test_a_json_list_in_an_archive_divides_it(tmp_path):
    pairs(tmp_path / "set")
    put(tmp_path / "set/splits.json", '{"train": [0, 1, 2], "val": [3]}')
    assert sst_ray.check(shutil.make_archive(tmp_path / "set", "zip", tmp_path / "set"))["parts"] == {
        "train": 3,
        "val": 1,
    }
