"""Parts and classes from the folders of each key. The name of a shard counts as a folder."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterable

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from sst_ray.data import large
from sst_ray.data.options import ReadOptions
from sst_ray.data.rows import Listing, with_columns
from sst_ray.data.sources.class_names import placeholders
from sst_ray.data.sources.masks.paths import side_of, without_roles
from sst_ray.data.sources.names import is_parquet, is_shard, some, without_ending
from sst_ray.data.sources.parts import beside_part, part_named

Path = tuple[str, ...]

CLASS_FOLDERS = "class folders"
PIXEL_TASKS = "To train on them, add --task segment or --task normals."
_GENERIC_NAMES = {"images", "imgs", "img", "jpegimages", "jpg", "photos", "data"}  # they name no class
_PIXEL_TARGETS = {"masks", "normals", "labels", "annotations", "segmentationclass"}
_NUMBERED_SHARD = re.compile(r"(?i)^\d{4,}$|[-_.]\d{3,}|^(shard|part|batch|chunk|data|images|archive)[-_ ]?\(?\d+\)?$")
_IMG2DATASET_KEY = r"(^|/)\d{5}/\d{9,}\.\w+$"  # the name is the number of the shard and then of the image


def annotate(listing: Listing, options: ReadOptions, find_parts: bool) -> list[str]:
    """Fills in parts and, where the files gave none, labels. Returns why those labels may be wrong."""
    rows = listing.rows
    names, places = _folders(rows)
    paths = [tuple(folder.split("/")) if folder else () for folder in names]
    parts: list[str | None] = [None] * len(paths)
    if find_parts:
        parts, paths = _take_parts(paths)
    listing.rows = _filled(rows, "part", parts, places)
    if rows["label"].null_count < len(rows) and options.labels != "folders":
        return []
    numbered = (pc.all(pc.match_substring_regex(part["key"], _IMG2DATASET_KEY)).as_py() for part in large.parts(rows))
    if not options.class_level and all(numbered):
        listing.layout = "img2dataset folders"
        paths = [path[:-1] for path in paths]
    paths = [
        () if part == "unlabeled" else _without_shards(path, options) for path, part in zip(paths, parts, strict=True)
    ]
    paths = _below_common(paths)
    level = (options.class_level or 1) - 1
    labels = _drop_generic([path[level] if len(path) > level else None for path in paths], parts, options)
    if find_parts and not options.class_level and (unnamed := placeholders(set(filter(None, labels)))):
        labels = [None if label in unnamed else label for label in labels]
        listing.notes.append(
            f"The images in {some(sorted(unnamed))} have no label. If that is a class, add --set read.class_level=1."
        )
    listing.rows = _filled(with_columns(listing.rows, label=None), "label", labels, places)
    if any(labels):
        listing.layout = CLASS_FOLDERS
    return [] if options.class_level else _problems(rows["source"][0].as_py(), paths)


def per_pixel_problem(source: str, folders: Iterable[str]) -> str:
    return (
        f"{source} has the folders {some(folders)}, which look like images and their per-pixel labels. "
        f"{PIXEL_TASKS} If they are classes, add --set read.class_level=1."
    )


def _folders(rows: pa.Table) -> tuple[list[str], list[np.ndarray]]:
    """The folders that the keys are in, and for each part of the rows their places among those."""

    def rooted_folders(part: pa.Table) -> pa.DictionaryArray:
        rooted = pc.binary_join_element_wise("/", part["key"].cast(pa.string()), "")
        halves = pc.split_pattern(rooted, "/", max_splits=1, reverse=True)
        return pc.dictionary_encode(pc.list_element(halves, 0).combine_chunks())

    names, places = large.numbered(map(rooted_folders, large.parts(rows)))
    return [name[1:] for name in names], places


def _filled(rows: pa.Table, column: str, by_folder: list[str | None], places: list[np.ndarray]) -> pa.Table:
    """The rows with their folders' values, where they have none of their own."""
    if not any(by_folder):
        return rows
    given = pa.array(by_folder, pa.string())
    pairs = zip(large.parts(rows), places, strict=True)
    filled = (pc.coalesce(part[column].cast(pa.string()), given.take(at)) for part, at in pairs)
    tables = (pa.table({column: part.cast(rows[column].type)}) for part in filled)
    return with_columns(rows, **{column: large.gathered(tables)[0]})


def _take_parts(paths: list[Path]) -> tuple[list[str | None], list[Path]]:
    """Each path's part, from the first level of folders that divides the source, and the path without that level."""
    for depth in range(max(map(len, paths))):
        if parts := _dividing_names([path[depth:] for path in paths if len(path) > depth]):
            found = [parts.get(path[depth]) if len(path) > depth else None for path in paths]
            return found, [_without_part(path, depth, part) for path, part in zip(paths, found, strict=True)]
    return [None] * len(paths), paths


def _dividing_names(paths: list[Path]) -> dict[str, str]:
    """Tells train/ and test/ from classes such as train, bullet_train and test_tube."""
    names = {path[0]: _stem(path[0]) for path in paths}
    parts = {name: part for name, stem in names.items() if (part := part_named(stem))}
    if len(parts) == len(names):
        return parts if len(set(parts.values())) > 1 else {}
    alike: dict[Path, dict[str, str]] = defaultdict(dict)
    for name, part in parts.items():
        alike[beside_part(names[name])][name] = part
    if agreeing := [group for group in alike.values() if len(set(group.values())) > 1]:
        return {name: part for group in agreeing for name, part in group.items()}
    lone = {name: part for name, part in alike[()].items() if names[name].lower() != "valid"}  # beside invalid/
    if set(lone.values()) == {"train"}:  # a class of vehicles, unless it alone has subfolders
        return lone if {path[0] for path in paths if len(path) > 1} == set(lone) else {}
    return lone


def _without_part(path: Path, depth: int, part: str | None) -> Path:
    """Also drops the repeat in train.zip/train/."""
    end = depth + (part is not None or len(path) > depth + 1)
    while (
        part and end < len(path) and path[end] == _stem(path[depth]) and (end + 1 < len(path) or is_shard(path[depth]))
    ):
        end += 1
    return path[:depth] + path[end:]


def _stem(name: str) -> str:
    return without_ending(name) if is_shard(name) else name


def _without_shards(path: Path, options: ReadOptions) -> Path:
    """An archive is a class if it has no folders of its own and is not one of a numbered series."""
    kept = []
    for depth, name in enumerate(path):
        is_last = all(inner.lower() in _GENERIC_NAMES for inner in path[depth + 1 :])
        is_numbered = not options.class_level and _NUMBERED_SHARD.search(_stem(name))
        if not is_shard(name) or (is_last and not is_parquet(name) and not is_numbered):
            kept.append(name)
    return tuple(kept)


def _below_common(paths: list[Path]) -> list[Path]:
    """Drops the leading folders that all paths share, other than those of stray images beside them."""
    while len({path[0] for path in paths if path}) == 1 and any(len(path) > 1 for path in paths):
        if all(len(path) < 2 or path[1].lower() in _GENERIC_NAMES for path in paths) and max(map(len, paths)) == 2:
            break
        paths = [path[1:] for path in paths]
    return paths


def _drop_generic(names: list[str | None], parts: list[str | None], options: ReadOptions) -> list[str | None]:
    """A part's only folder is no class if it is called images/ or test/, or is an archive."""
    by_part = defaultdict(set)
    for name, part in zip(names, parts, strict=True):
        if name:
            by_part[part].add(name)
    is_alone = len({name for name in names if name}) == 1

    def label(name: str | None, part: str | None) -> str | None:
        if name is None or (len(by_part[part]) == 1 and not options.class_level and says_nothing(name)):
            return None
        return _stem(name)

    def says_nothing(name: str) -> bool:
        return _stem(name).lower() in _GENERIC_NAMES or (is_alone and (is_shard(name) or part_named(name) is not None))

    return [label(name, part) for name, part in zip(names, parts, strict=True)]


def _problems(source: str, paths: list[Path]) -> list[str]:
    below: dict[str, set[str]] = defaultdict(set)
    for path in filter(None, paths):
        below[path[0]].update(name for name in path[1:2] if not is_shard(name))
    names = {name.lower() for name in below}
    bare = [name for name in below if not without_roles(name)]  # such as img_dir, and not `tumour images`
    has_images = any(side_of(name, "segment") == side_of(name, "normals") == "image" for name in bare)
    has_masks = any(side_of(name, "segment") == "label" for name in bare)
    if (names & _GENERIC_NAMES and names & _PIXEL_TARGETS) or (has_images and has_masks):
        return [per_pixel_problem(source, below)]
    shared = [name for name, count in Counter(name for inner in below.values() for name in inner).items() if count > 1]
    held = [name for outer, inner in below.items() if outer.lower() in _GENERIC_NAMES for name in inner]
    if len(inner_names := shared if len(shared) > 1 else held) > 1:
        return [
            f"{source} has two levels of folders: {some(below)}, and below them {some(sorted(inner_names))}. "
            "Say which level names the classes with --set read.class_level=1 or --set read.class_level=2."
        ]
    return []
