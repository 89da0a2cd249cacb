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
from sst_ray.data.sources.masks.detection import in_label_folders, recognise
from sst_ray.data.sources.masks.matching import Pairing
from sst_ray.data.sources.masks.paths import PicturePath
from sst_ray.data.sources.masks.source_files import SourceFiles, read_source_files
from sst_ray.data.sources.masks.split_lists import Division, Names, is_read_in_format_1
from sst_ray.data.sources.names import some
from sst_ray.errors import InputError

_LABELS = {"segment": "masks", "normals": "normals"}
_COMPARED = 16  # images whose rival masks are read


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
    files = read_source_files(source, parts.take_split(source)[0], cache, options)
    for key in [key for key in files.lists if format_1 and not is_read_in_format_1(key)]:
        files.unused.add(key, "this run began without it")
        del files.lists[key]
    return join_pairs(source, task, files, files.pairing(task), role)


def join_pairs(source: str, task: str, files: SourceFiles, pairing: Pairing, role: Role | None) -> Pairs:
    rows, keys, paths, split = files.pictures, files.keys, files.paths, parts.take_split(source)[1]
    _refuse_unpaired(source, task, files, pairing)
    labels = _one_label_each(source, task, rows, pairing)
    listing = Pairs(f"images and {_LABELS[task]}", rows, files.skipped, tables=files.tables)
    if pairing.is_by_pixels:
        image, label = next(iter(labels.items()))
        listing.notes.append(f"In {source}, {keys[label]} is taken for the mask of {keys[image]}, and so on.")

    for key in files.lists if split == "none" else []:
        files.unused.add(key, "?split=none is given")
    part_of = {at: paths[at].part or paths[labels.get(at, at)].part for at in pairing.images}
    names = Names({keys[at]: at for at in pairing.images}, {keys[label]: at for at, label in labels.items()})
    division = Division(source, keys, paths, names, files.unused)
    part_of = dict(sorted(division.parts({} if split == "none" else files.lists, part_of).items()))
    listing.notes += division.notes + files.unused.notes() + _unused_pictures(source, keys, paths, pairing, labels)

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
        files = read_source_files(source, source, cache, options)
        return _photos(source, files, [at for at, k in enumerate(files.keys) if "JPEGImages/" in k], role)
    plain, found = recognise(source, cache, options, role)
    if found:
        return _photos(source, found.files, found.pairing.photos, role)
    if (is_label := in_label_folders(plain.rows)).any():
        plain.notes.append(_left_out(source, is_label.sum(), plain.rows["key"][int(is_label.argmax())]))
        plain.rows = large.keep(plain.rows, ~is_label)
    return plain


def _photos(source: str, files: SourceFiles, places: list[int], role: Role | None) -> Listing:
    """Images that no list names, as most of VOC's, are for training."""
    keys, split = files.keys, parts.take_split(source)[1]
    part_of = {at: files.paths[at].part for at in places}
    if (role or split) and split != "none":
        division = Division(source, keys, files.paths, Names({keys[at]: at for at in places}), files.unused)
        listed = division.parts(files.lists, part_of)
        part_of = {at: listed.get(at, "train") for at in places}
    rows = with_columns(files.pictures.take(pa.array(places, pa.int64())), part=list(part_of.values()))
    listing = Listing("images", rows, files.skipped)
    if labels := [key for at, key in enumerate(keys) if at not in part_of]:
        listing.notes.append(_left_out(source, len(labels), labels[0]))
    parts.choose(source, listing, role, split)
    return listing


def _left_out(source: str, count: int, example: str) -> str:
    return f"{count:,} files of {source} are labels of its images and are left out, such as {example}."


def _refuse_unpaired(source: str, task: str, files: SourceFiles, pairing: Pairing) -> None:
    keys = files.keys
    for first, second in pairing.twins:
        raise InputError(
            f"{keys[first]} and {keys[second]} in {source} have the same name, so a label may be of either. Remove one "
            "of them, or name the folders to read, as in FOLDER/{images,masks}."
        )
    if not pairing.labels:
        found = some({posixpath.dirname(key): key for key in reversed(keys)}.values()) or "no pictures"
        for key in files.lists:
            files.unused.add(key, "it pairs no images with labels")
        skipped = [f"{entry.key}: {entry.cause}." for entry in files.skipped[:1]]
        raise InputError(
            f"{source} needs images and their {_LABELS[task]} under the same names, as in images/a.jpg and "
            f"{_LABELS[task]}/a.png, and has {found}. " + " ".join([*files.unused.notes(), *skipped])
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
    source: str, keys: list[str], paths: list[PicturePath], pairing: Pairing, labels: dict[int, int]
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
