"""Chooses which of the files among a source's images are read as lists."""

import posixpath
from fnmatch import fnmatchcase
from typing import NamedTuple

import pyarrow as pa

from sst_ray import storage
from sst_ray.data.fetching.fetch import fetch
from sst_ray.data.options import ReadOptions
from sst_ray.data.rows import counts, values, with_stems
from sst_ray.data.sources import names
from sst_ray.data.sources.lists.cells import Line
from sst_ray.data.sources.lists.columns import normalized
from sst_ray.data.sources.names import is_parquet, some, without_ending
from sst_ray.data.sources.unused import ONE_FOR_EACH, UnusedFiles
from sst_ray.errors import InputError, UnreadableImage

_SAVE_AS_CSV = 'If the labels are in the spreadsheet, save it as "CSV UTF-8".'
REMEDIES = {
    **dict.fromkeys((".xlsx", ".xls", ".xlsm", ".ods", ".numbers"), _SAVE_AS_CSV),
    ".mat": "If torchvision knows this data set, give it as torchvision://NAME?root=FOLDER.",
}
_CONVERT = "If the labels are there, write them as a CSV with the columns file and label."
CHOOSE = "To take labels from such a list, add --set read.labels=NAME."
# A list is tried on the strength of its name only where that costs little.
_MOST_IMAGES_TO_TRY, _MOST_JSON_BYTES_TO_TRY = 500_000, 32 << 20
_HEADER_LINES = 5
# The columns of the tables that sst-ray writes, as `normalized` gives them.
_PREDICTIONS = {"key", "label", "score"}
_RECORDS = ({"key", "guess", "labelscore"}, {"source", "key", "cause"}, {"key", "container", "stamp"})
_SUGGESTIONS = {"key", "guess"}
GUESSES = "a model's guesses are not labels"


class Document(NamedTuple):
    """A file of a source that is not an image."""

    key: str
    folder: str  # the path or URL that its cells are relative to
    content: bytes


def read_documents(source: str, rows: pa.Table, image_folder: str | None = None) -> list[Document]:
    documents = []
    for at, content in sorted(fetch(rows), key=lambda fetched: fetched[0]):
        key, url = rows["key"][at].as_py(), rows["file"][at].as_py()
        if isinstance(content, UnreadableImage):
            if rows["size"][at].as_py():
                raise InputError(f"{key} in {source} cannot be read: {content}. Mend or remove it.")
            content = b""
        folder = posixpath.dirname(url) if rows["container"][at].as_py() == "file" else url
        documents.append(Document(key, storage.absolute(image_folder) if image_folder else folder, content))
    return documents


def worth_reading(rows: pa.Table, images: pa.Table, options: ReadOptions, unused: UnusedFiles) -> pa.Table:
    """Of the rows that are not images, the lists and the descriptions of shards."""
    keys = values(rows["key"])
    has_tables = any(map(is_parquet, counts(rows["file"])))
    tars = {without_ending(url) for url in counts(images["file"]) if url.endswith(".tar")} if has_tables else set()
    sidecars = named_like_images([key for key in keys if not is_plainly_a_list(key)], images)
    runs = _run_folders(keys)
    for run in runs:
        unused.add(run, "it is a run folder")
    wanted = []
    for key, url, size in zip(keys, values(rows["file"]), values(rows["size"]), strict=True):
        is_list = is_parquet(key) or names.is_text_list(key)
        is_cheap = len(images) <= _MOST_IMAGES_TO_TRY and not (names.is_json(key) and size > _MOST_JSON_BYTES_TO_TRY)
        is_likely = is_plainly_a_list(key) or (names.suggests_list(key) and is_cheap and key not in sidecars)
        # Beside each numbered tar, img2dataset writes a table of what is also in the tar.
        is_twin = is_parquet(url) and without_ending(url) in tars
        is_in_run = key.startswith(runs)
        wanted.append((is_list and is_named(key, options)) or (is_likely and not (is_twin or is_in_run)))
        if wanted[-1] or is_in_run or (is_twin and without_ending(posixpath.basename(key)).isdecimal()):
            continue
        if key in sidecars:
            unused.add(key, ONE_FOR_EACH, _CONVERT)
        elif is_list:
            unused.add(key, "nothing shows that it is a list of labels", CHOOSE)
        else:
            remedy = REMEDIES.get(posixpath.splitext(key)[1].lower(), _CONVERT)
            unused.add(key, "labels are not read from this kind of file", remedy)
    return rows.filter(pa.array(wanted, pa.bool_()))


def is_plainly_a_list(key: str) -> bool:
    return is_parquet(key) or names.is_document(key)


def is_named(key: str, options: ReadOptions) -> bool:
    """Whether `read.labels` is the list's name, or a pattern for it."""
    return is_named_exactly(key, options) or (
        options.labels is not None and fnmatchcase(f"/{key}", f"*/{options.labels}")
    )


def is_named_exactly(key: str, options: ReadOptions) -> bool:
    return options.labels is not None and f"/{key}".endswith(f"/{options.labels}")


def chosen(source: str, documents: list[Document], options: ReadOptions, unused: UnusedFiles) -> list[Document]:
    """The lists that `read.labels` names, or else all but a competition's sample submission."""
    found = [document for document in documents if is_named(document.key, options)]
    reason = f"read.labels is {options.labels}"
    if not found:
        found = [document for document in documents if "submission" not in posixpath.basename(document.key).lower()]
        reason = "the labels of a sample submission are made up"
        if options.labels not in (None, "folders") and any(is_plainly_a_list(document.key) for document in found):
            raise InputError(
                f"{source} has no list {options.labels}, only {some(document.key for document in found)}. "
                "Correct read.labels, or give a list itself as the source."
            )
    kept = {document.key for document in found}
    for document in documents:
        if document.key not in kept:
            unused.add(document.key, reason)
    return found


def _run_folders(keys: list[str]) -> tuple[str, ...]:
    folders = [key.removesuffix("summary.json") for key in keys if key.endswith("/summary.json")]
    known = set(keys)
    return tuple(folder for folder in folders if {f"{folder}config.yaml", f"{folder}skipped.csv"} <= known)


def named_like_images(keys: list[str], images: pa.Table) -> set[str]:
    """Those keys that have the stem of an image, as a caption or a file of boxes does."""
    stems = {key: posixpath.splitext(posixpath.basename(key))[0] for key in keys}
    found = with_stems(images, stems.values())
    return {key for key, stem in stems.items() if stem in found}


def own_output(lines: list[Line], options: ReadOptions) -> str | None:
    """Why a table that sst-ray wrote gives no labels. Columns tell, since `predict` writes under any name."""
    for at, header in enumerate(lines[:_HEADER_LINES]):
        titles = [normalized(cell) for cell in header.cells]
        if options.label_column and normalized(options.label_column) in set(titles) - _PREDICTIONS:
            return None
        if any(record <= set(titles) for record in _RECORDS):
            return "a run's own records are not labels"
        if set(titles) >= _SUGGESTIONS:
            is_filled_in = "label" in titles and any(line.cell(titles.index("label")) for line in lines[at + 1 :])
            return None if is_filled_in else GUESSES
        if set(titles) >= _PREDICTIONS:
            return GUESSES
    return None
