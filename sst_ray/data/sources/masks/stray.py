"""Finds the masks that lie among the images of a classification source.

A name only makes a file suspect, since `mask/` may be a class. A sample's pixels then decide for all of its kind.
"""

import re
from collections import defaultdict
from collections.abc import Iterator
from functools import partial

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from sst_ray.data import large
from sst_ray.data.rows import Listing, counts, values, with_stems
from sst_ray.data.sources.masks.appearance import look_like_masks, look_like_masks_of
from sst_ray.data.sources.masks.matching import pair
from sst_ray.data.sources.masks.paths import MASK_WORDS, parse, side_of
from sst_ray.data.sources.names import some, without_ending

_ANYWHERE = rf"(?i)(?:^|[-_. /])(?:{MASK_WORDS})[-_. /\d]"
_SUFFIX = re.compile(rf"(?i)[-_. ]+({MASK_WORDS})(?:[-_ ]?\d+)?$")
_PREFIX = re.compile(rf"(?i)^({MASK_WORDS})[-_. ]+")
_FOLDER = re.compile(rf"(?i)(?:^|[-_. /])({MASK_WORDS})/")
_PHOTO_ENDINGS = (".jpg", ".jpeg")
_FEW_CLASSES, _FIRST_IMAGES = 4, 60


def leave_out(listing: Listing) -> bool:
    """Removes the masks from the listing, and returns whether there were any."""
    rows = listing.rows
    wanted = np.ones(len(rows), bool)
    for kind, suspects, pairs in (*_marked(rows), _of_one_stem(rows)):
        if not pairs:
            continue
        if look_like_masks_of(rows, pairs):
            wanted[suspects] = False
        elif kind == "name":
            listing.notes.append(
                f"Files such as {rows['key'][pairs[0][0]]} are named like masks, but look like images and are read "
                "as images. If they are masks, move them out."
            )
    if wanted.all():
        return False
    examples = [rows["key"][at].as_py() for at in np.flatnonzero(~wanted)[:2]]
    listing.notes.append(
        f"{(~wanted).sum():,} files are masks of other images and are left out, such as {some(examples)}. "
        "To read them as images, end the source with ?split=none."
    )
    listing.rows = large.keep(rows, wanted)
    return True


def has_class_of_masks(rows: pa.Table) -> bool:
    """Whether one of a few class folders holds the masks of another, as gtFine/ does of leftImg8bit/."""
    classes = counts(rows["label"])
    if not 1 < len(classes) <= _FEW_CLASSES:
        return False
    members = (np.flatnonzero(pc.fill_null(pc.equal(rows["label"], name), False)) for name in classes)
    first = large.take(rows, np.concatenate([places[:_FIRST_IMAGES] for places in members]))
    paths, labels = parse(values(first["key"])), values(first["label"])
    if len({path.series[1:] for path in paths}) == 1 and not any(side_of(name, "segment") for name in classes):
        return False  # flat areas are not enough: plain/1.png and spotted/1.png are two classes
    pairing = pair(paths, "segment", partial(look_like_masks, first))
    pairs = [(masks[0], image) for image, masks in pairing.labels.items() if labels[masks[0]] != labels[image]]
    return len({labels[image] for _, image in pairs}) == 1 and look_like_masks_of(first, pairs)


_Group = tuple[str, list[int], list[tuple[int, int]]]  # what marks them, the suspects, and those with their images


def _marked(rows: pa.Table) -> Iterator[_Group]:
    """Files that have a word such as `mask` in their name or folder, and but for that the stem of another file."""
    groups: dict[tuple[str, str], dict[int, str]] = defaultdict(dict)
    for start, keys in _keys(rows):
        places = np.flatnonzero(pc.match_substring_regex(keys, _ANYWHERE))
        for at, key in zip((start + places).tolist(), values(keys.take(places)), strict=True):
            stem = without_ending(key.rpartition("/")[2])
            if mark := _SUFFIX.search(stem) or _PREFIX.search(stem):
                groups["name", mark[1].lower()][at] = stem[: mark.start()] + stem[mark.end() :]
            elif marks := _FOLDER.findall(key):
                groups["folder", marks[-1].lower()][at] = stem
    by_stem = with_stems(rows, (stem for group in groups.values() for stem in group.values()))
    for (kind, _), group in groups.items():
        images = {stem: next((at for at in by_stem[stem] if at not in group), None) for stem in set(group.values())}
        pairs = [(at, image) for at, stem in group.items() if (image := images[stem]) is not None]
        yield kind, list(group) if 2 * len(pairs) > len(group) else [at for at, _ in pairs], pairs


def _of_one_stem(rows: pa.Table) -> _Group:
    """Each a.png that follows an a.jpg."""
    pairs = []
    for start, keys in _keys(rows, overlap=1):
        places = np.flatnonzero(pc.ends_with(keys[1:], ".png", ignore_case=True))
        places = places[~np.asarray(pc.ends_with(keys.take(places), ".png", ignore_case=True))]
        neighbours = zip(places.tolist(), values(keys.take(places)), values(keys.take(places + 1)), strict=True)
        pairs += [
            (start + at + 1, start + at)
            for at, photo, key in neighbours
            if photo.lower().endswith(_PHOTO_ENDINGS) and without_ending(photo) == without_ending(key)
        ]
    return "ending", [at for at, _ in pairs], pairs


def _keys(rows: pa.Table, overlap: int = 0) -> Iterator[tuple[int, pa.ChunkedArray]]:
    for start in range(0, len(rows), large.PART_ROWS):
        yield start, rows["key"].slice(start, large.PART_ROWS + overlap).cast(pa.string())
        large.release()
