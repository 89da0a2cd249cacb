"""Divides the images of a pixel task into parts, by their folders and by lists such as val.txt or splits.json."""

import functools
import posixpath
from collections import defaultdict

import pyarrow as pa

from sst_ray.data.rows import with_columns
from sst_ray.data.sources.lists import splits
from sst_ray.data.sources.lists.lookup import ImageLookup
from sst_ray.data.sources.lists.parsing import ParsedList, parse_list
from sst_ray.data.sources.masks.source_files import SourceFiles
from sst_ray.data.sources.names import some, without_ending
from sst_ray.data.sources.parts import most_held_out, part_named, words
from sst_ray.errors import InputError

_VOC_FOLDER = "ImageSets/Segmentation"


def is_read_in_format_1(key: str) -> bool:
    return key.endswith((f"{_VOC_FOLDER}/train.txt", f"{_VOC_FOLDER}/val.txt"))


def find_parts(
    files: SourceFiles, images: list[int], labels: dict[int, int], notes: list[str]
) -> dict[int, str | None]:
    """The part of each image that the lists do not leave out. A list may also name an image by its label."""
    paths, keys = files.paths, files.keys
    by_folder = {at: paths[at].part or paths[labels.get(at, at)].part for at in images}
    listed: dict[int, dict[str, str]] = defaultdict(dict)  # for each image, the lists by the part that they give
    for parsed in _preferred(files, _parse(files, by_folder, labels)):
        for _, cell, found, _, part in parsed.entries:
            if part and len(found) > 1:
                raise InputError(
                    f"{parsed.name} in {files.source} names {cell}, which may be {keys[images[found[0]]]} or "
                    f"{keys[images[found[1]]]}. Write the names with their folders."
                )
            if part and found:
                listed[images[found[0]]][part] = parsed.name
        if missing := [entry.cell for entry in parsed.entries if entry.part and not entry.found]:
            notes.append(f"{parsed.name} names {len(missing):,} images that are not there, such as {missing[0]}.")
    if not listed:
        return by_folder
    has_train = any("train" in lists for lists in listed.values())
    parts: dict[int, str | None] = {at: part or "train" for at, part in by_folder.items() if part or not has_train}
    for at, lists in listed.items():
        _refuse_folds(files.source, keys[at], lists)
        parts[at] = functools.reduce(most_held_out, lists, by_folder[at])
    if left_out := [at for at in images if at not in parts]:
        used = some(sorted({key for lists in listed.values() for key in lists.values()}))
        notes.append(
            f"{len(left_out):,} images of {files.source} are in none of its lists ({used}) and are left out, such as "
            f"{keys[left_out[0]]}."
        )
    return dict(sorted(parts.items()))


def _parse(files: SourceFiles, by_folder: dict[int, str | None], labels: dict[int, int]) -> list[ParsedList]:
    """The lists that give parts. Their entries count the images in the order of `by_folder`."""
    if not files.lists:
        return []
    images, masks = (
        with_columns(files.pictures.take(pa.array(places, pa.int64())), part=list(by_folder.values()))
        for places in (list(by_folder), [labels.get(at, at) for at in by_folder])
    )
    lookup, keys, found = ImageLookup(images, masks), [document.key for document in files.lists], []
    part_of = splits.parts_of_lists(keys, by_folder=not any(by_folder.values()))
    in_voc = [key for key in keys if posixpath.dirname(key).endswith(_VOC_FOLDER)]
    for document, lines in files.lists.items():
        if in_voc and document.key not in in_voc:  # VOC has lists for other tasks too
            files.unused.add(document.key, f"the lists in {_VOC_FOLDER} divide the images")
            continue
        parsed = parse_list(document, lines, lookup, part_of[document.key], files.options, with_labels=False)
        if parsed.problem:
            raise InputError(parsed.problem)
        if parsed.has_parts:
            found.append(parsed)
        elif len({at for entry in parsed.entries for at in entry.found}) < len(images):
            cause = "it gives no part, such as train or val" if parsed.entries else "it names none of the images"
            files.unused.add(parsed.name, cause)
    return found


def _preferred(files: SourceFiles, lists: list[ParsedList]) -> list[ParsedList]:
    """train.txt comes before a trainval.txt or train_small.txt beside it."""
    bare, kept = {}, []
    for parsed in sorted(lists, key=lambda parsed: not _is_bare(parsed.name)):
        role = posixpath.dirname(parsed.name), frozenset(entry.part for entry in parsed.entries)
        if _is_bare(parsed.name):
            bare[role] = parsed.name
        if _is_bare(parsed.name) or role not in bare:
            kept.append(parsed)
        else:
            files.unused.add(parsed.name, f"{bare[role]} gives that part")
    return kept


def _is_bare(key: str) -> bool:
    """Whether a list is named for its part alone."""
    stem = without_ending(posixpath.basename(key))
    return stem.isalpha() and len(words(stem)) == 1 and part_named(stem) is not None


def _refuse_folds(source: str, image: str, lists: dict[str, str]) -> None:
    """The lists of one fold may overlap, and the image is then held out. Those of two folds may not."""
    if len(lists) > 1 and len(set(map(splits.name_without_part, lists.values()))) > 1:
        (part, key), (other, second) = list(lists.items())[:2]
        raise InputError(
            f"{source} is divided in more than one way: {image} is {part} in {key}, and {other} in {second}. "
            "Remove the lists that are not meant, or end the source with ?split=none to use none."
        )
