"""Recognises a source's layout, and lists all its images with their labels and parts."""

import posixpath

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from sst_ray import storage
from sst_ray.data import large
from sst_ray.data.contents import file_rows, find_contents
from sst_ray.data.fetch import fetch
from sst_ray.data.files import find_files, look_up
from sst_ray.data.names import LIST_ENDINGS, is_image, is_parquet, some, without_ending
from sst_ray.data.options import ReadOptions
from sst_ray.data.readers import cub, folders, lists, webdataset
from sst_ray.data.readers.cells import read_lines
from sst_ray.data.readers.finder import resolve
from sst_ray.data.readers.lists import Document
from sst_ray.data.readers.member import DOCUMENT, Contents
from sst_ray.data.rows import File, Listing, counts, refuse_mostly_unreadable, values, with_columns
from sst_ray.errors import InputError, UnreadableImage

_LABELS_ELSEWHERE = {
    ".xlsx": 'If the labels are in the spreadsheet, save it as "CSV UTF-8".',
    ".xls": 'If the labels are in the spreadsheet, save it as "CSV UTF-8".',
    ".mat": "If torchvision knows this data set, give it as torchvision://NAME?root=FOLDER.",
}
_COMPANIONS = {".txt", ".json", ".md", ".cls"}  # not worth a note


def survey(source: str, location: str, cache: str | None, options: ReadOptions, find_parts: bool = True) -> Listing:
    """`location` is the source without its ?split=."""
    files = find_files(location)
    contents = find_contents(source, files, cache, options)
    rows, documents = _separate(contents)
    is_list = not len(rows) and not contents.skipped and _are_lists(location, files)
    if is_list:
        documents = _documents(contents, file_rows(source, files), options.image_folder)
        contents = find_contents(source, _images_of(documents), cache, options)
        rows, _ = _separate(contents)
    if not len(rows):
        raise _no_images(contents, documents if is_list else [], len(files))
    listing = Listing("", rows, contents.skipped, doubts=contents.doubts[:1])
    if not is_list:
        refuse_mostly_unreadable(len(rows), contents.skipped)
        documents = _check_descriptions(listing, documents)

    if cub_lists := cub.find_lists(documents):
        cub.annotate(source, listing, *cub_lists)
        documents = []
    folder_doubts = folders.annotate(listing, options, find_parts)
    documents = documents if is_list else _chosen(source, documents, options)
    if not (documents and lists.annotate(source, listing, documents, options, is_list)):
        listing.doubts += folder_doubts
    if not len(listing.rows):
        raise _no_images(contents, [], len(files))
    if not is_list:
        _mention_other_files(listing, contents)
    layout = f"{listing.layout}, split by {cub_lists[1].key}" if cub_lists else listing.layout
    listing.layout = ": ".join(filter(None, [" and ".join(sorted(contents.kinds)), layout])) or "flat folder"
    listing.rows = with_columns(listing.rows, decoding=options.decoding())
    return listing


def _separate(contents: Contents) -> tuple[pa.Table, list[Document]]:
    rows = contents.tables[0]
    is_document = np.concatenate([_are_documents(part) for part in large.parts(rows)])
    if not is_document.any():
        return rows, []
    images, documents = large.keep(rows, ~is_document), large.keep(rows, is_document)
    # Beside each tar, img2dataset writes a table of what is also in the tar.
    tars = {without_ending(url) for url in counts(images["file"]) if url.endswith(".tar")}
    wanted = [not (is_parquet(url) and without_ending(url) in tars) for url in values(documents["file"])]
    return images, _documents(contents, documents.filter(wanted))


def _are_documents(rows: pa.Table) -> np.ndarray:
    marked = pc.fill_null(pc.equal(rows["member"].cast(pa.string()), DOCUMENT), False)
    return np.asarray(pc.and_(marked, pc.less(rows["block"], 0)))


def _documents(contents: Contents, rows: pa.Table, image_folder: str | None = None) -> list[Document]:
    documents = []
    for at, content in sorted(fetch(rows), key=lambda fetched: fetched[0]):
        key, url = rows["key"][at].as_py(), rows["file"][at].as_py()
        if isinstance(content, UnreadableImage):
            if rows["size"][at].as_py():
                raise InputError(f"{key} in {contents.source} cannot be read: {content}. Mend or remove it.")
            content = b""
        folder = posixpath.dirname(url) if rows["container"][at].as_py() == "file" else url
        documents.append(Document(key, storage.absolute(image_folder) if image_folder else folder, content))
    return documents


def _are_lists(location: str, files: list[File]) -> bool:
    """Whether SRC names lists, and not a folder that happens to hold nothing else."""
    is_named = bool(files) and not files[0].url.startswith(f"{location}/")
    return is_named and all(
        file.name.lower().endswith((*LIST_ENDINGS, ".txt")) or is_parquet(file.name) for file in files
    )


def _images_of(documents: list[Document]) -> list[File]:
    """The files that lists name outright and, if that is not all of them, everything below the lists' folders."""
    files: dict[str, File] = {}
    for document in documents:
        cells = (cell for line in read_lines(document.key, document.content) for cell in line.cells)
        named = {resolve(document.folder, cell) for cell in cells if is_image(cell)}
        found = look_up(named, document.folder)
        if not named or len(found) < len(named):
            found += find_files(document.folder)
        files |= {file.url: file for file in found}
    return sorted(files.values())


def _check_descriptions(listing: Listing, documents: list[Document]) -> list[Document]:
    """Compares shards with their `_info.json`, and returns the other documents."""
    reported = {entry.key for entry in listing.skipped}
    for key, _, content in documents:
        if key.endswith(".json"):
            listing.skipped += [e for e in webdataset.short_shards(key, content, listing.rows) if e.key not in reported]
    return [document for document in documents if not document.key.endswith(".json")]


def _chosen(source: str, documents: list[Document], options: ReadOptions) -> list[Document]:
    """A competition's sample submission is never read: its labels are made up."""
    named = [document for document in documents if f"/{document.key}".endswith(f"/{options.labels}")]
    found = [document for document in documents if "submission" not in posixpath.basename(document.key).lower()]
    if options.labels in (None, "folders") or not found:
        return named or found
    if not named:
        raise InputError(
            f"{source} has no list {options.labels}, only {some(document.key for document in found)}. "
            "Correct read.labels, or give a list itself as the source."
        )
    return named


def _mention_other_files(listing: Listing, contents: Contents) -> None:
    others = {ending: count for ending, count in contents.other_endings.most_common() if ending not in _COMPANIONS}
    if others:
        found = some(f"{ending} ({count:,})" for ending, count in others.items())
        listing.notes.append(f"{contents.source} also has files that are not taken for images: {found}.")
    if listing.rows["label"].null_count == len(listing.rows):
        listing.notes += sorted({_LABELS_ELSEWHERE[ending] for ending in others if ending in _LABELS_ELSEWHERE})


def _no_images(contents: Contents, lists_given: list[Document], files: int) -> InputError:
    if lists_given:
        return InputError(
            f"{contents.source} is a list, and there are no images in {lists_given[0].folder}. Add --set "
            "read.image_folder=FOLDER to say where they are. Images on the web must be downloaded first."
        )
    endings = contents.other_endings
    cause = f"it has {files} files" + (f": {some(endings)}" if endings else "")
    if contents.skipped:
        cause = f"{contents.skipped[0].key}: {contents.skipped[0].cause}"
    usual = "Point to image files, archives, Parquet files or a list of images."
    remedy = next((_LABELS_ELSEWHERE[ending] for ending in endings if ending in _LABELS_ELSEWHERE), usual)
    return InputError(f"{contents.source} holds no images ({cause}). {remedy}")
