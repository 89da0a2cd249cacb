"""The files of a pixel task's source, sorted into pictures, lists and tables of classes."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property, partial

import pyarrow as pa

from sst_ray.data.options import ReadOptions
from sst_ray.data.rows import Skipped, values, with_columns
from sst_ray.data.sources import names
from sst_ray.data.sources.contents import file_rows, find_contents
from sst_ray.data.sources.files import find_files
from sst_ray.data.sources.lists.cells import Line, decode_text, read_lines
from sst_ray.data.sources.lists.lookup import ImageLookup
from sst_ray.data.sources.lists.selection import (
    Document,
    is_plainly_a_list,
    named_like_images,
    read_documents,
)
from sst_ray.data.sources.masks.appearance import look_like_masks
from sst_ray.data.sources.masks.class_tables import ClassTable, may_be_table, read_table
from sst_ray.data.sources.masks.matching import Pairing, pair
from sst_ray.data.sources.masks.paths import PicturePath, parse
from sst_ray.data.sources.names import is_archive, is_image, is_picture
from sst_ray.data.sources.parts import take_split
from sst_ray.data.sources.unused import UnusedFiles
from sst_ray.errors import InputError

_MOST_LIST_BYTES = 16 << 20
_NOT_READ = "only masks, split lists and tables of classes are read"
_DRAW = "Polygons, boxes and run lengths must first be drawn as PNG masks."


@dataclass
class SourceFiles:
    source: str
    options: ReadOptions
    pictures: pa.Table
    skipped: list[Skipped]
    lists: dict[Document, list[Line]] = field(default_factory=dict)
    tables: list[ClassTable] = field(default_factory=list)
    unused: UnusedFiles = field(default_factory=UnusedFiles)

    @cached_property
    def keys(self) -> list[str]:
        return values(self.pictures["key"])

    @cached_property
    def paths(self) -> list[PicturePath]:
        return parse(self.keys)

    @cached_property
    def lookup(self) -> ImageLookup:
        return ImageLookup(self.pictures)

    def pairing(self, task: str) -> Pairing:
        return pair(self.paths, task, partial(look_like_masks, self.pictures), self._listed_pairs)

    @cached_property
    def _listed_pairs(self) -> list[tuple[int, int]]:
        """The pictures that a line of a list names together."""
        pairs = []
        for document, lines in self.lists.items():
            for line in lines:
                if len(cells := set(filter(is_picture, line.cells))) > 1:
                    fits = map(self.lookup.for_list(document).find, cells)
                    pairs.append(sorted({found[0] for found in fits if len(found) == 1}))
        return [(line[0], line[1]) for line in pairs if len(line) == 2]

    def drop_lists(self, reason: str, unless: Callable[[str], bool] = lambda _: False) -> None:
        for document in [document for document in self.lists if not unless(document.key)]:
            self.unused.add(document.key, reason)
            del self.lists[document]

    def add_text(self, document: Document) -> None:
        """As a table of classes, or else as a list."""
        key, text = document.key, decode_text(document.key, document.content, errors="replace")
        table = read_table(key, text) if may_be_table(key, len(text)) else None
        try:
            if table and 2 * sum(self.lookup.fits_exactly(entry.name) for entry in table.entries) < len(table.entries):
                self.tables.append(table._replace(key=f"{key} in {self.source}"))
            elif lines := read_lines(key, text.encode()):
                self.lists[document._replace(content=text.encode())] = lines
            else:
                self.unused.add(key, _NOT_READ, _DRAW * bool(text.strip()))
        except InputError as error:
            self.unused.add(key, "it cannot be read as a list", _DRAW if names.is_json(key) else str(error))


def read_source_files(source: str, cache: str | None, options: ReadOptions) -> SourceFiles:
    found = find_files(take_split(source)[0])
    # Listing for classification would drop all but a few arrays, and look into Parquet files.
    usual = [file for file in found if is_image(file.name) or is_archive(file.name) or names.is_unsupported(file.name)]
    contents, loose = find_contents(source, usual, cache, options), sorted(set(found) - set(usual))
    rows = pa.concat_tables([*contents.tables, file_rows(source, loose)]).combine_chunks()
    rows = with_columns(rows, label=None, decoding=options.decoding())
    keys = values(rows["key"])
    arrays = [key for key in keys if is_picture(key) and not is_image(key) and any(map(is_archive, key.split("/")))]
    cut_short = arrays if len(arrays) < contents.other_endings[".npy"] else []  # an archive's index has the first few
    pictures = rows.filter(pa.array([is_picture(key) and key not in cut_short for key in keys], pa.bool_()))
    files = SourceFiles(source, options, pictures, contents.skipped)
    for key in cut_short[:1]:
        files.unused.add(f"{key} with those like it", "only a few arrays are read from an archive", "Unpack it.")

    sidecars, texts = named_like_images([key for key in keys if not is_picture(key)], pictures), []
    for at, (key, size) in enumerate(zip(keys, values(rows["size"]), strict=True)):
        if is_picture(key) or not (names.may_hold_labels(key) or is_plainly_a_list(key)):
            continue
        if key in sidecars and not may_be_table(key, size):
            files.unused.add(key, "the labels of an image are read only from a picture or an array", _DRAW)
        elif names.is_text_list(key) and size <= _MOST_LIST_BYTES:
            texts.append(at)
        else:
            files.unused.add(key, _NOT_READ, _DRAW)
    for document in read_documents(source, rows.take(pa.array(texts, pa.int64()))):
        files.add_text(document)
    return files
