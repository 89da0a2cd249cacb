"""Everything in a source of a pixel task: its pictures, lists and tables of classes."""

import posixpath
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property, partial

import numpy as np
import pyarrow as pa

from sst_ray.data import large
from sst_ray.data.images.decode import read_image
from sst_ray.data.images.encoding import NPY_START, read_mask, read_normals
from sst_ray.data.images.load import read_each
from sst_ray.data.options import ReadOptions
from sst_ray.data.rows import Skipped, values, with_columns
from sst_ray.data.sources.contents import file_rows, find_contents
from sst_ray.data.sources.files import find_files
from sst_ray.data.sources.lists.selection import UnusedFiles, read_documents
from sst_ray.data.sources.masks.class_tables import ClassTable, may_be_table, read_table
from sst_ray.data.sources.masks.matching import Pairing, pair
from sst_ray.data.sources.masks.paths import PicturePath, is_picture, parse
from sst_ray.data.sources.masks.split_lists import Entry, Names, read_entries, stated_pairs
from sst_ray.data.sources.names import (
    LIST_ENDINGS,
    TEXT_ENDINGS,
    is_archive,
    is_image,
    is_unsupported,
    may_hold_labels,
    without_ending,
)
from sst_ray.errors import InputError

_READ_ENDINGS = (*LIST_ENDINGS, *TEXT_ENDINGS, ".json")
_MOST_LIST_BYTES = 16 << 20
_SAMPLE = 3
_FEW_VALUES = 12
_LEAST_SHARE = 0.6  # a mask saved as JPEG is uneven around its edges
_NOT_READ = "only masks, split lists and tables of classes are read"
_DRAW = "Polygons, boxes and run lengths must first be drawn as PNG masks."


@dataclass
class SourceFiles:
    pictures: pa.Table
    skipped: list[Skipped]
    lists: dict[str, list[Entry]] = field(default_factory=dict)
    tables: list[ClassTable] = field(default_factory=list)
    unused: UnusedFiles = field(default_factory=UnusedFiles)

    @cached_property
    def keys(self) -> list[str]:
        return values(self.pictures["key"])

    @cached_property
    def paths(self) -> list[PicturePath]:
        return parse(self.keys)

    def pairing(self, task: str) -> Pairing:
        return pair(self.paths, task, partial(look_like_masks, self.pictures), stated_pairs(self.lists, self.keys))


def read_source_files(source: str, location: str, cache: str | None, options: ReadOptions) -> SourceFiles:
    """`location` is the source without its ?split=."""
    found = find_files(location)
    is_loose = [not (is_image(file.name) or is_archive(file.name) or is_unsupported(file.name)) for file in found]
    loose, rest = ([file for file, own in zip(found, is_loose, strict=True) if own == kind] for kind in (True, False))
    contents = find_contents(source, rest, cache, options)
    rows = pa.concat_tables([*contents.tables, file_rows(source, loose)]).combine_chunks()
    rows = with_columns(rows, label=None, decoding=options.decoding())
    keys = values(rows["key"])
    arrays = [key for key in keys if is_picture(key) and not is_image(key)]
    in_archives = [key for key in arrays if any(map(is_archive, key.split("/")))]
    # An archive's index has only the first few.
    cut_short = in_archives if len(in_archives) < contents.other_endings[".npy"] else []
    wanted = [is_picture(key) and key not in cut_short for key in keys]
    files = SourceFiles(rows.filter(pa.array(wanted, pa.bool_())), contents.skipped)
    for key in cut_short[:1]:
        files.unused.add(f"{key} with those like it", "only a few arrays are read from an archive", "Unpack it.")

    names = Names({key: at for at, key in enumerate(keys) if is_picture(key)} if not all(wanted) else {})
    worth_reading = []
    for at, (key, size) in enumerate(zip(keys, values(rows["size"]), strict=True)):
        if is_picture(key) or not (may_hold_labels(key) or key.lower().endswith((*LIST_ENDINGS, ".parquet"))):
            continue
        if names.find(without_ending(posixpath.basename(key))) and not may_be_table(key, size):
            files.unused.add(key, "the labels of an image are read only from a picture or an array", _DRAW)
        elif key.lower().endswith(_READ_ENDINGS) and size <= _MOST_LIST_BYTES:
            worth_reading.append(at)
        else:
            files.unused.add(key, _NOT_READ, _DRAW)
    for document in read_documents(source, rows.take(pa.array(worth_reading, pa.int64()))):
        key, content = document.key, document.content
        table = read_table(key, content.decode("utf-8-sig", "replace")) if may_be_table(key, len(content)) else None
        if table and 2 * sum(bool(names.find(entry.name)) for entry in table.entries) < len(table.entries):
            files.tables.append(table._replace(key=f"{key} in {source}"))
            continue
        try:
            entries = read_entries(document)
        except InputError as error:
            files.unused.add(key, "it cannot be read", str(error))
            continue
        if entries:
            files.lists[key] = entries
        else:
            files.unused.add(key, _NOT_READ, _DRAW * bool(content.strip()))
    return files


def look_like_masks(rows: pa.Table, places: list[int]) -> bool:
    """Whether most of a sample are made of flat areas of a few values."""
    return _most_of_a_sample(rows, places, _is_even)


def look_like_normals(rows: pa.Table, places: list[int]) -> bool:
    """Whether most of a sample are made of unit vectors."""
    return _most_of_a_sample(rows, places, _has_unit_vectors)


def _most_of_a_sample(rows: pa.Table, places: list[int], test: Callable[[bytes, ReadOptions], bool]) -> bool:
    sample = large.take(rows, np.array(places[:: -(-len(places) // _SAMPLE)]))
    return 2 * sum(passes for _, passes in read_each(sample, test, {})) > len(sample)


def _is_even(content: bytes, options: ReadOptions) -> bool:
    stored = read_mask(content, options).stored
    commonest = np.sort(np.unique(stored, return_counts=True)[1])[-_FEW_VALUES:]
    is_flat = stored[:, 1:] == stored[:, :-1]
    return bool(is_flat.sum() > _LEAST_SHARE * is_flat.size and commonest.sum() > _LEAST_SHARE * stored.size)


def _has_unit_vectors(content: bytes, options: ReadOptions) -> bool:
    if content.startswith(NPY_START):
        return bool(read_normals(content, options).any())
    lengths = np.linalg.norm(read_image(content, options) / 127.5 - 1, axis=2)
    return bool(np.mean(abs(lengths - 1) < 0.05) > 0.5)
