"""Lists a source's images with their masks or normals, or without them."""

import posixpath
from collections import defaultdict
from dataclasses import dataclass, field

import numpy as np
import pyarrow as pa

from sst_ray import storage
from sst_ray.data import large
from sst_ray.data.images.encoding import read_mask
from sst_ray.data.images.load import read_each
from sst_ray.data.options import ReadOptions, Role
from sst_ray.data.rows import Listing, with_columns, with_targets
from sst_ray.data.sources import parts
from sst_ray.data.sources.masks.class_tables import ClassTable
from sst_ray.data.sources.masks.detection import detect_task, in_label_folders
from sst_ray.data.sources.masks.matching import Pairing
from sst_ray.data.sources.masks.source_files import SourceFiles, read_source_files
from sst_ray.data.sources.masks.split_lists import find_parts, is_read_in_format_1
from sst_ray.data.sources.names import some
from sst_ray.errors import InputError

_LABELS = {"segment": "masks", "normals": "normals"}
_COMPARED = 16  # images whose several masks are compared


@dataclass
class Pairs(Listing):
    tables: list[ClassTable] = field(default_factory=list)
    unpaired: int = 0  # images that are not among the rows, as they have no label


def list_pairs(
    source: str, task: str, cache: str | None, options: ReadOptions, role: Role | None, format_1: bool = False
) -> Pairs:
    """Rows that have targets. Of a source that is divided, a role gets its own part and None gets all.

    A run that began in `format_1` keeps the parts that it had, which only VOC's train.txt and val.txt gave.
    """
    files = read_source_files(source, cache, options)
    if format_1:
        files.drop_lists("this run began without it", unless=is_read_in_format_1)
    return join_pairs(files, task, files.pairing(task), role)


def join_pairs(files: SourceFiles, task: str, pairing: Pairing, role: Role | None) -> Pairs:
    source, rows, keys, split = files.source, files.pictures, files.keys, parts.take_split(files.source)[1]
    _refuse_unpaired(task, files, pairing)
    labels = _one_label_each(source, task, rows, pairing)
    listing = Pairs(f"images and {_LABELS[task]}", rows, files.skipped, tables=files.tables)
    if pairing.is_by_pixels:
        image, label = next(iter(labels.items()))
        listing.notes.append(f"In {source}, {keys[label]} is taken for the mask of {keys[image]}, and so on.")

    if split == "none":
        files.drop_lists("?split=none is given")
    part_of = find_parts(files, pairing.images, labels, listing.notes)
    listing.notes += files.unused.notes() + _unused_pictures(files, pairing, labels)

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
        listing.unpaired = len(alone)
        listing.rows = listing.rows.filter([at in labels for at in chosen])
    targets = rows.take(pa.array([labels[at] for at in chosen if at in labels], pa.int64()))
    listing.rows = with_targets(listing.rows, targets)
    return listing


def list_photos(source: str, cache: str | None, options: ReadOptions, role: Role | None) -> Listing:
    """A source's images, without any masks or normals that lie beside them."""
    if "JPEGImages" in storage.names_in(source):
        files = read_source_files(source, cache, options)
        return _photos(files, [at for at, key in enumerate(files.keys) if "JPEGImages/" in key], role)
    listing, found = detect_task(source, cache, options, role)
    if found:
        return _photos(found.files, found.pairing.photos, role)
    if (is_label := in_label_folders(listing.rows)).any():
        listing.notes.append(_left_out(source, is_label.sum(), listing.rows["key"][int(is_label.argmax())]))
        listing.rows = large.keep(listing.rows, ~is_label)
    return listing


def _photos(files: SourceFiles, places: list[int], role: Role | None) -> Listing:
    """Images that no list names, as most of VOC's, are for training."""
    source, keys, split = files.source, files.keys, parts.take_split(files.source)[1]
    part_of = {at: files.paths[at].part for at in places}
    if (role or split) and split != "none":
        listed = find_parts(files, places, {}, [])
        part_of = {at: listed.get(at, "train") for at in places}
    rows = with_columns(files.pictures.take(pa.array(places, pa.int64())), part=list(part_of.values()))
    listing = Listing("images", rows, files.skipped)
    if labels := [key for at, key in enumerate(keys) if at not in part_of]:
        listing.notes.append(_left_out(source, len(labels), labels[0]))
    parts.choose(source, listing, role, split)
    return listing


def _left_out(source: str, count: int, example: str) -> str:
    return f"{count:,} files of {source} are labels of its images and are left out, such as {example}."


def _refuse_unpaired(task: str, files: SourceFiles, pairing: Pairing) -> None:
    source, keys = files.source, files.keys
    for first, second in pairing.ambiguous:
        raise InputError(
            f"{keys[first]} and {keys[second]} in {source} have the same name, so a label may be of either. Remove one "
            "of them, or name the folders to read, as in FOLDER/{images,masks}."
        )
    if not pairing.labels:
        found = some({posixpath.dirname(key): key for key in reversed(keys)}.values()) or "no pictures"
        files.drop_lists("it pairs no images with labels")
        skipped = [f"{entry.key}: {entry.cause}." for entry in files.skipped[:1]]
        raise InputError(
            f"{source} needs images and their {_LABELS[task]} under the same names, as in images/a.jpg and "
            f"{_LABELS[task]}/a.png, and has {found}. " + " ".join([*files.unused.notes(), *skipped])
        )


def _one_label_each(source: str, task: str, rows: pa.Table, pairing: Pairing) -> dict[int, int]:
    """Several masks for one image are refused, unless they mark the same regions."""
    disputed = [(image, fitting) for image, fitting in pairing.labels.items() if len(fitting) > 1]
    for image, fitting in disputed[:: len(disputed) // _COMPARED + 1]:
        masks = {at: mask.stored for at, mask in read_each(rows.take(fitting), read_mask, {})}
        for at in range(1, len(fitting)):
            if task != "segment" or not {0, at} <= masks.keys() or not _have_same_regions(masks[0], masks[at]):
                first, second, of = (rows["key"][place] for place in (fitting[0], fitting[at], image))
                raise InputError(
                    f"{first} and {second} in {source} are both labels of {of}, and may not agree. Merge them or "
                    "remove one, or name the folders to read, as in FOLDER/{images,masks}."
                )
    return {image: fitting[0] for image, fitting in pairing.labels.items()}


def _have_same_regions(first: np.ndarray, second: np.ndarray) -> bool:
    if first.shape != second.shape:
        return False
    together = np.unique((first.astype(np.int64) << 32) + second)
    return len(together) == len(np.unique(first)) == len(np.unique(second))


def _unused_pictures(files: SourceFiles, pairing: Pairing, labels: dict[int, int]) -> list[str]:
    source, keys = files.source, files.keys
    used, by_series = {*pairing.images, *labels.values()}, defaultdict(list)
    for at, key in enumerate(keys):
        if at not in used:
            by_series[files.paths[at].series].append(key)
    if not by_series:
        return []
    found = (own[0] + f" with {len(own) - 1:,} like it" * (len(own) > 1) for own in by_series.values())
    image, label = next(iter(labels.items()))
    return [f"{source} pairs files as {keys[image]} with {keys[label]}. These are not used: {some(found, 20)}."]
