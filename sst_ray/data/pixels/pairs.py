"""Lists a source's images with their masks or normals, or without them."""

import posixpath
from collections import defaultdict
from dataclasses import dataclass, field
from functools import partial

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from sst_ray import storage
from sst_ray.data import large, parts
from sst_ray.data.load import read_each
from sst_ray.data.names import some
from sst_ray.data.options import ReadOptions, Role
from sst_ray.data.pixels.class_tables import ClassTable
from sst_ray.data.pixels.encoding import read_mask
from sst_ray.data.pixels.inventory import Inventory, look_like_masks, look_like_normals, take_inventory
from sst_ray.data.pixels.matching import Pairing, pair
from sst_ray.data.pixels.paths import Path, parse, side_of
from sst_ray.data.pixels.split_lists import Division, Names, is_read_in_format_1, stated_pairs
from sst_ray.data.rows import Listing, values, with_columns, with_targets
from sst_ray.data.source import list_source
from sst_ray.errors import InputError

_LABELS = {"segment": "masks", "normals": "normals"}
_IMAGE_FOLDERS = r"(?:jpeg)?images?|imgs?|rgb|photos"
_LABEL_FOLDERS = r"masks?|labels?|annotations?|gt|ground_?truth|segmentation(?:class)?|normals?|depths?"
_MOST_PAIRED = 50_000  # a longer stream is cleared of labels by the usual names of their folders alone
_COMPARED = 16  # images whose rival masks are read


@dataclass
class Pairs(Listing):
    tables: list[ClassTable] = field(default_factory=list)


def list_pairs(
    source: str, task: str, cache: str | None, options: ReadOptions, role: Role | None, format_1: bool = False
) -> Pairs:
    """Rows that have targets. Of a source that is divided, a role gets its own part and None gets all.

    A run that began in `format_1` keeps the parts that it had, which only VOC's train.txt and val.txt gave.
    """
    location, split = parts.take_split(source)
    inventory = take_inventory(source, location, cache, options)
    rows, keys = inventory.pictures, values(inventory.pictures["key"])
    paths = parse(keys)
    pairing = pair(paths, task, partial(look_like_masks, rows), stated_pairs(inventory.lists, keys))
    _refuse_unpaired(source, task, inventory, pairing)
    labels = _one_label_each(source, task, rows, pairing)
    listing = Pairs(f"images and {_LABELS[task]}", rows, inventory.skipped, tables=inventory.tables)
    if pairing.is_by_pixels:
        image, label = next(iter(labels.items()))
        listing.notes.append(f"In {source}, files like {keys[label]} are taken for masks, as of {keys[image]}.")

    for key in list(inventory.lists):
        if split == "none" or (format_1 and not is_read_in_format_1(key)):
            inventory.unused.add(key, "?split=none is given" if split == "none" else "this run began without it")
            del inventory.lists[key]
    part_of = {at: paths[at].part or paths[labels.get(at, at)].part for at in pairing.images}
    names = Names({keys[at]: at for at in pairing.images}, {keys[label]: at for at, label in labels.items()})
    division = Division(source, keys, paths, names, inventory.unused)
    part_of = dict(sorted(division.parts(inventory.lists, part_of).items()))
    listing.notes += division.notes + inventory.unused.notes() + _unused_pictures(source, keys, paths, pairing, labels)

    listing.rows = with_columns(rows.take(list(part_of)), part=list(part_of.values()))
    listing.rows = listing.rows.append_column("place", pa.array(list(part_of)))
    parts.choose(source, listing, role, split)
    chosen = listing.rows["place"].to_pylist()
    if alone := [at for at in chosen if at not in labels]:
        finding = (
            f"{keys[alone[0]]} in {source} has no file of the same name among the {_LABELS[task]} ({len(alone)} of "
            f"{len(chosen)} images have none)."
        )
        if role is not None:
            raise InputError(f"{finding} Add it, or move the image to an --unlabeled source.")
        listing.notes.append(finding)
        listing.rows = listing.rows.filter([at in labels for at in chosen])
    targets = rows.take(pa.array([labels[at] for at in chosen if at in labels], pa.int64()))
    listing.rows = with_targets(listing.rows, targets)
    return listing


def list_photos(source: str, cache: str | None, options: ReadOptions, role: Role | None) -> Listing:
    """A source's images, without any masks or normals that lie beside them."""
    if "JPEGImages" in storage.names_in(source):
        return _voc_photos(source, cache, options, role)
    listing = list_source(source, cache, options, role)
    rows = listing.rows
    is_label = np.zeros(len(rows), bool)
    if _in_folders(rows, _IMAGE_FOLDERS).any():
        is_label = _in_folders(rows, _LABEL_FOLDERS)
    if len(rows) <= _MOST_PAIRED:
        is_label[_labels_among(rows)] = True
    if is_label.any():
        example = rows["key"][int(is_label.argmax())]
        listing.notes.append(f"{is_label.sum():,} files of {source} are labels and are left out, such as {example}.")
        listing.rows = large.keep(rows, ~is_label)
    return listing


def _voc_photos(source: str, cache: str | None, options: ReadOptions, role: Role | None) -> Listing:
    """Most of VOC's images are in no list and have no mask, which makes them its stream."""
    inventory = take_inventory(source, source, cache, options)
    keys = values(inventory.pictures["key"])
    images = {key: at for at, key in enumerate(keys) if key.startswith("JPEGImages/")}
    division = Division(source, keys, parse(keys), Names(images), inventory.unused)
    part_of = division.parts(inventory.lists, dict.fromkeys(images.values())) if role else {}
    # Test images are known by their pixels later, and stored runs have them in their streams.
    wanted = pa.array([at for at in images.values() if part_of.get(at) != "val"], pa.int64())
    return Listing("images", inventory.pictures.take(wanted), inventory.skipped)


def _in_folders(rows: pa.Table, names: str) -> np.ndarray:
    """Marks the rows below a folder of one of these names, which may also say its part, as train_masks/ does."""
    pattern = rf"(^|/)(?:(train|val|test)[a-z]*[-_])?(?:{names})/"
    return np.array(pc.match_substring_regex(rows["key"], pattern, ignore_case=True))


def _labels_among(rows: pa.Table) -> list[int]:
    """A name is not enough, as mask/ may hold photos of masks, and nor are flat areas, which drawings have."""
    paths = parse(values(rows["key"]))
    pairing = pair(paths, "segment", lambda places: False)
    images, labels = list(pairing.labels), [at for rivals in pairing.labels.values() for at in rivals]
    found = labels if labels and look_like_masks(rows, labels) and not look_like_masks(rows, images) else []
    if any(side_of(name, "normals") == "label" for path in paths for name in (*path.folders, path.stem)):
        normals = [at for rivals in pair(paths, "normals", bool).labels.values() for at in rivals]
        found += normals if normals and look_like_normals(rows, normals) else []
    series = {paths[at].series for at in found} - {paths[at].series for at in images}
    return [*found, *(at for at, path in enumerate(paths) if path.series in series)]


def _refuse_unpaired(source: str, task: str, inventory: Inventory, pairing: Pairing) -> None:
    keys = values(inventory.pictures["key"])
    for first, second in pairing.twins:
        raise InputError(
            f"{keys[first]} and {keys[second]} in {source} have the same name, so a label may be of either. Remove one "
            "of them, or name the folders to read, as in FOLDER/{images,masks}."
        )
    if not pairing.labels:
        found = some({posixpath.dirname(key): key for key in reversed(keys)}.values()) or "no pictures"
        for key in inventory.lists:
            inventory.unused.add(key, "it pairs no images with labels")
        skipped = [f"{entry.key}: {entry.cause}." for entry in inventory.skipped[:1]]
        raise InputError(
            f"{source} needs images and their {_LABELS[task]} under the same names, as in images/a.jpg and "
            f"{_LABELS[task]}/a.png, and has {found}. " + " ".join([*inventory.unused.notes(), *skipped])
        )


def _one_label_each(source: str, task: str, rows: pa.Table, pairing: Pairing) -> dict[int, int]:
    """Rival masks are a choice that only the user can make, unless they mark the same regions."""
    disputed = [(image, rivals) for image, rivals in pairing.labels.items() if len(rivals) > 1]
    for image, rivals in disputed[:: len(disputed) // _COMPARED + 1]:
        masks = {at: mask.stored for at, mask in read_each(rows.take(rivals), read_mask, {})}
        for at in range(1, len(rivals)):
            if task != "segment" or not {0, at} <= masks.keys() or not _have_same_regions(masks[0], masks[at]):
                first, second, of = (rows["key"][place] for place in (rivals[0], rivals[at], image))
                raise InputError(
                    f"{first} and {second} in {source} are both labels of {of}, and may not agree. Merge them or "
                    "remove one, or name the folders to read, as in FOLDER/{images,masks}."
                )
    return {image: rivals[0] for image, rivals in pairing.labels.items()}


def _have_same_regions(first: np.ndarray, second: np.ndarray) -> bool:
    if first.shape != second.shape:
        return False
    together = np.unique((first.astype(np.int64) << 32) + second)
    return len(together) == len(np.unique(first)) == len(np.unique(second))


def _unused_pictures(
    source: str, keys: list[str], paths: list[Path], pairing: Pairing, labels: dict[int, int]
) -> list[str]:
    used, by_series = {*pairing.images, *labels.values()}, defaultdict(list)
    for at, key in enumerate(keys):
        if at not in used:
            by_series[paths[at].series].append(key)
    if not by_series:
        return []
    found = (own[0] + f" with {len(own) - 1:,} like it" * (len(own) > 1) for own in by_series.values())
    image, label = next(iter(labels.items()))
    return [f"{source} pairs files as {keys[image]} with {keys[label]}. These are not used: {some(found, 20)}."]
