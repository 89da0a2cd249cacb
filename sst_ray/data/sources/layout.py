"""Recognises a source's layout, and lists all its images with their labels and parts."""

import pyarrow as pa
import pyarrow.compute as pc

from sst_ray.data import large
from sst_ray.data.options import ReadOptions
from sst_ray.data.rows import File, Listing, counts, refuse_mostly_unreadable, with_columns
from sst_ray.data.sources import folders, parts
from sst_ray.data.sources.class_names import joined_labels, printed_list, unify_classes
from sst_ray.data.sources.contents import file_rows, find_contents
from sst_ray.data.sources.files import find_files
from sst_ray.data.sources.folders import PIXEL_TASKS
from sst_ray.data.sources.lists import cub
from sst_ray.data.sources.lists.cells import is_fraction
from sst_ray.data.sources.lists.labels import ListLabels
from sst_ray.data.sources.lists.listed_files import stored_files, web_files
from sst_ray.data.sources.lists.selection import REMEDIES, Document, chosen, read_documents, worth_reading
from sst_ray.data.sources.masks import stray
from sst_ray.data.sources.names import is_parquet, is_picture, is_text_list, some
from sst_ray.data.sources.readers import webdataset
from sst_ray.data.sources.readers.member import DOCUMENT, Contents
from sst_ray.data.sources.unused import UnusedFiles
from sst_ray.errors import InputError

_COMPANIONS = {".txt", ".json", ".md", ".cls"}  # not worth counting
_LEAST_JOINED_SHARE = 0.1


def list_all_parts(
    source: str, location: str, cache: str | None, options: ReadOptions, split: str | None = None
) -> Listing:
    """`source` is `location`, perhaps followed by ?split=`split`."""
    find_parts = split != "none"
    files = find_files(location)
    contents = find_contents(source, files, cache, options)
    rows, others = _separate(contents)
    unused = UnusedFiles()
    is_list = not len(rows) and not contents.skipped and _are_lists(location, files)
    if is_list:
        documents = read_documents(source, file_rows(source, files), options.image_folder)
        contents = find_contents(source, stored_files(documents), cache, options)
        if linked := web_files(documents, _separate(contents)[0]):
            contents = find_contents(source, linked, cache, options)
        rows, _ = _separate(contents)
    if not len(rows):
        raise _no_images(contents, documents if is_list else [], len(files))
    listing = Listing("", rows, contents.skipped, problems=contents.problems[:1])
    if not is_list:
        refuse_mostly_unreadable(len(rows), contents.skipped)
        documents = _check_descriptions(listing, read_documents(source, worth_reading(others, rows, options, unused)))
    listing.rows = with_columns(rows, decoding=options.decoding())
    had_masks = find_parts and not is_list and stray.leave_out(listing)

    if cub_lists := cub.find_lists(documents):
        cub.annotate(source, listing, *cub_lists)
        for document in documents:
            if document not in cub_lists:
                unused.add(document.key, "the folders give the classes of this layout")
        documents = []
    folder_problems = folders.annotate(listing, options, find_parts)
    documents = documents if is_list else chosen(source, documents, options, unused)
    lists, had_parts = ListLabels(source, listing, options, is_list, unused), bool(counts(listing.rows["part"]))
    if not lists.annotate(documents):
        listing.problems[:0] = folder_problems  # they may be why the lists make no sense
    if documents and not had_parts and parts.OTHER not in (split or ""):
        listing.rows = parts.with_the_rest_as_train(listing.rows)
    if not len(listing.rows):
        raise _no_images(contents, [], len(files))
    if had_masks and listing.rows["label"].null_count == len(listing.rows):
        listing.problems.append(f"{source} has no classes, but images and their per-pixel labels. {PIXEL_TASKS}")
    _check_classes(source, listing, options)
    for key in [key for key in lists.with_labels if listing.problems and key not in unused]:
        unused.add(key, "it is unclear what the classes are", what="The labels in ")
    if not is_list:
        _mention_other_files(listing, contents)
    listing.notes += [f"{source}: {note}" for note in unused.notes()]
    layout = f"{listing.layout}, split by {cub_lists[1].key}" if cub_lists else listing.layout
    listing.layout = ": ".join(filter(None, [" and ".join(sorted(contents.kinds)), layout])) or "flat folder"
    return listing


def _separate(contents: Contents) -> tuple[pa.Table, pa.Table]:
    """The rows of images, and the others."""
    rows = contents.tables[0]
    is_document = large.marks(rows, _are_documents)
    return large.keep(rows, ~is_document), large.keep(rows, is_document)


def _are_documents(rows: pa.Table) -> pa.ChunkedArray:
    marked = pc.fill_null(pc.equal(rows["member"].cast(pa.string()), DOCUMENT), False)
    return pc.and_(marked, pc.less(rows["block"], 0))


def _are_lists(location: str, files: list[File]) -> bool:
    """Whether SRC names lists, and not a folder that happens to hold nothing else."""
    is_named = bool(files) and not files[0].url.startswith(f"{location}/")
    return is_named and all(is_text_list(file.name) or is_parquet(file.name) for file in files)


def _check_descriptions(listing: Listing, documents: list[Document]) -> list[Document]:
    """Compares shards with their `_info.json`, and returns the other documents."""
    reported = {entry.key for entry in listing.skipped}
    for key, _, content in documents:
        if key.endswith("_info.json"):
            listing.skipped += [e for e in webdataset.short_shards(key, content, listing.rows) if e.key not in reported]
    return [document for document in documents if not document.key.endswith("_info.json")]


def _check_classes(source: str, listing: Listing, options: ReadOptions) -> None:
    try:
        listing.rows = unify_classes(listing.rows, options, source)
    except InputError as error:
        listing.problems.append(str(error))
    if listing.layout == folders.CLASS_FOLDERS:
        if not (options.class_level or listing.problems) and stray.has_class_of_masks(listing.rows):
            listing.problems.append(folders.per_pixel_problem(source, counts(listing.rows["label"])))
        return
    names = counts(listing.rows["label"])
    where = f"{source} ({listing.layout})" if listing.layout else source
    measured = [name for name, count in names.items() if count == 1 and is_fraction(name)]
    if name := printed_list(names):
        listing.problems.append(f"{where} has the label {name}, and an image has one class. Give one label a line.")
    elif 2 * sum(map(is_picture, names)) > len(names):
        listing.problems.append(f"{where} has files such as {min(names)} for labels. {PIXEL_TASKS}")
    elif 2 * len(measured) > len(names):
        listing.problems.append(f"{where} has measurements such as {measured[0]} for labels. Group them into classes.")
    elif joined := joined_labels(names):
        finding = f"{where} has the label {joined[0]!r}, which looks like several labels, and an image has one class."
        # Among many names, some `sea lion` always meets a `sea` and a `lion`.
        if options.label_column or len(joined) < _LEAST_JOINED_SHARE * len(names):
            listing.notes.append(f"{finding} It is read as a class of its own.")
        else:
            listing.problems.append(
                f"{finding} Give one label a line. To make each combination a class, name the column with "
                "--set read.label_column=NAME."
            )


def _mention_other_files(listing: Listing, contents: Contents) -> None:
    others = {ending: count for ending, count in contents.other_endings.most_common() if ending not in _COMPANIONS}
    if others:
        found = some(f"{ending} ({count:,})" for ending, count in others.items())
        listing.notes.append(f"{contents.source} also has files that are not taken for images: {found}.")


def _no_images(contents: Contents, lists_given: list[Document], files: int) -> InputError:
    if lists_given:
        return InputError(
            f"{contents.source} is a list, and there are no images in {lists_given[0].folder}. Add --set "
            "read.image_folder=FOLDER to say where they are. Images on the web must be downloaded first, unless they "
            "are at most 100,000 files of one server."
        )
    endings = contents.other_endings
    cause = f"it has {files} files" + (f": {some(endings)}" if endings else "")
    if contents.skipped:
        cause = f"{contents.skipped[0].key}: {contents.skipped[0].cause}"
    usual = "Point to image files, archives, Parquet files or a list of images."
    remedy = next((REMEDIES[ending] for ending in endings if ending in REMEDIES), usual)
    return InputError(f"{contents.source} holds no images ({cause}). {remedy}")
