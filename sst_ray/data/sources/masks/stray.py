"""Finds the masks that lie among the images of a classification source.

A name only makes a file suspect, since `mask/` may be a class. A sample's pixels then decide for all of its kind.
"""

import re
from collections import defaultdict
from collections.abc import Iterator

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from sst_ray.data import large
from sst_ray.data.fetching.fetch import fetch
from sst_ray.data.images.decode import decode
from sst_ray.data.options import ReadOptions
from sst_ray.data.rows import Listing, values
from sst_ray.data.sources.lists.selection import STEM
from sst_ray.data.sources.names import some, without_ending
from sst_ray.errors import UnreadableImage

_WORDS = r"(?:masks?|seg|segmentations?|segmaps?|gt|ground[-_ ]?truths?|labels?|annotations?|annot|trimaps?)"
_ANYWHERE = rf"(?i)(?:^|[-_. /]){_WORDS}[-_. /\d]"
_SUFFIX = re.compile(rf"(?i)[-_. ]+({_WORDS})(?:[-_ ]?\d+)?$")
_PREFIX = re.compile(rf"(?i)^({_WORDS})[-_. ]+")
_FOLDER = re.compile(rf"(?i)(?:^|[-_. /])({_WORDS})/")
_PHOTO_ENDINGS = (".jpg", ".jpeg")
_SAMPLE_PAIRS = 5
_MOST_UNEVEN = 0.5  # a mask saved as JPEG is uneven around its edges


def leave_out(listing: Listing, options: ReadOptions) -> bool:
    """Returns whether there were any."""
    rows = listing.rows
    wanted = np.ones(len(rows), bool)
    for kind, suspects, pairs in (*_marked(rows), _of_one_stem(rows)):
        if not pairs:
            continue
        if _are_masks(rows, pairs, options):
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
    if not groups:
        return
    stems = pa.array({stem for group in groups.values() for stem in group.values()}, pa.string())
    by_stem = defaultdict(list)
    for start, keys in _keys(rows):
        own = pc.replace_substring_regex(keys, STEM, "")
        places = np.flatnonzero(pc.is_in(own, stems))
        for at, stem in zip((start + places).tolist(), values(own.take(places)), strict=True):
            by_stem[stem].append(at)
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


def _are_masks(rows: pa.Table, pairs: list[tuple[int, int]], options: ReadOptions) -> bool:
    """Whether most of a sample are made of flat areas, and much more so than their images."""
    sample = np.array(pairs[:: -(-len(pairs) // _SAMPLE_PAIRS)])
    uneven = np.full(sample.size, np.nan)
    for at, content in fetch(large.take(rows, sample.ravel())):
        uneven[at] = _unevenness(content, options)
    masks, images = uneven.reshape(-1, 2).T
    return bool(2 * np.sum((masks < _MOST_UNEVEN) & (2 * masks < images)) > len(sample))


def _unevenness(content: bytes | UnreadableImage, options: ReadOptions) -> float:
    """The share of pixels that differ from their left neighbour."""
    if isinstance(content, UnreadableImage):
        return np.nan
    try:
        pixels = np.asarray(decode(content, options=options))
    except UnreadableImage:
        return np.nan
    return float((pixels[:, 1:] != pixels[:, :-1]).any(-1).sum() / pixels[..., 0].size)
