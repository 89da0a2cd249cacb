"""Which of the files among a source's images are read as lists, and the notes that name all the others."""

import posixpath
from collections import defaultdict
from typing import NamedTuple

import pyarrow as pa

from sst_ray import storage
from sst_ray.data.fetch import fetch
from sst_ray.data.names import is_document, is_parquet, is_text_list, some, without_ending
from sst_ray.data.options import ReadOptions
from sst_ray.data.readers.cells import Line
from sst_ray.data.readers.columns import plain
from sst_ray.data.rows import counts, values
from sst_ray.errors import InputError, UnreadableImage

_SAVE_AS_CSV = 'If the labels are in the spreadsheet, save it as "CSV UTF-8".'
REMEDIES = {
    **dict.fromkeys((".xlsx", ".xls", ".xlsm", ".ods", ".numbers"), _SAVE_AS_CSV),
    ".mat": "If torchvision knows this data set, give it as torchvision://NAME?root=FOLDER.",
}
_CONVERT = "If the labels are there, write them as a CSV with the columns file and label."
_CHOOSE = "To take labels from such a list, add --set read.labels=NAME."
_MOST_NAMED = 20
_HEADER_LINES = 5
# The columns of the tables that sst-ray writes, as `plain` gives them.
_PREDICTIONS = {"key", "label", "score"}
_RECORDS = ({"key", "guess", "labelscore"}, {"source", "key", "cause"}, {"key", "container", "stamp"})
_SUGGESTIONS = {"key", "guess"}
GUESSES = "a model's guesses are not labels"


class Document(NamedTuple):
    key: str
    folder: str  # the path or URL that its cells are relative to
    content: bytes


class Unused:
    """The files that may hold labels and gave none, by the reason."""

    def __init__(self) -> None:
        self._keys: dict[tuple[str, str], list[str]] = defaultdict(list)

    def add(self, key: str, reason: str, remedy: str = "") -> None:
        self._keys[reason, remedy].append(key)

    def notes(self) -> list[str]:
        return [
            f"{some(keys, _MOST_NAMED)} {'is' if len(keys) == 1 else 'are'} not used, as {reason}. {remedy}".strip()
            for (reason, remedy), keys in self._keys.items()
        ]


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


def worth_reading(rows: pa.Table, images: pa.Table, options: ReadOptions, unused: Unused) -> pa.Table:
    """Of the rows that are not images, the lists and the descriptions of shards."""
    has_tables = any(map(is_parquet, counts(rows["file"])))
    tars = {without_ending(url) for url in counts(images["file"]) if url.endswith(".tar")} if has_tables else set()
    wanted = []
    for key, url in zip(values(rows["key"]), values(rows["file"]), strict=True):
        # Beside each numbered tar, img2dataset writes a table of what is also in the tar.
        is_twin = is_parquet(url) and without_ending(url) in tars
        is_list = is_parquet(key) or is_text_list(key)
        wanted.append((is_list and is_named(key, options)) or (not is_twin and (is_parquet(key) or is_document(key))))
        if wanted[-1] or (is_twin and without_ending(posixpath.basename(key)).isdecimal()):
            continue
        if is_list:
            unused.add(key, "the name does not suggest a list of labels", _CHOOSE)
        else:
            remedy = REMEDIES.get(posixpath.splitext(key)[1].lower(), _CONVERT)
            unused.add(key, "labels are not read from this kind of file", remedy)
    return rows.filter(pa.array(wanted, pa.bool_()))


def is_named(key: str, options: ReadOptions) -> bool:
    return f"/{key}".endswith(f"/{options.labels}")


def chosen(source: str, documents: list[Document], options: ReadOptions, unused: Unused) -> list[Document]:
    """The list that `read.labels` names, or else all but a competition's sample submission."""
    found = [document for document in documents if is_named(document.key, options)]
    reason = f"read.labels is {options.labels}"
    if not found:
        found = [document for document in documents if "submission" not in posixpath.basename(document.key).lower()]
        reason = "the labels of a sample submission are made up"
        if found and options.labels not in (None, "folders"):
            raise InputError(
                f"{source} has no list {options.labels}, only {some(document.key for document in found)}. "
                "Correct read.labels, or give a list itself as the source."
            )
    kept = {document.key for document in found}
    for document in documents:
        if document.key not in kept:
            unused.add(document.key, reason)
    return found


def own_output(lines: list[Line], options: ReadOptions) -> str | None:
    """Why a table that sst-ray wrote gives no labels. Columns tell, since `predict` writes under any name."""
    for at, header in enumerate(lines[:_HEADER_LINES]):
        titles = [plain(cell) for cell in header.cells]
        if options.label_column and plain(options.label_column) in set(titles) - _PREDICTIONS:
            return None
        if any(record <= set(titles) for record in _RECORDS):
            return "a run's own records are not labels"
        if set(titles) >= _SUGGESTIONS:
            is_filled_in = "label" in titles and any(line.cell(titles.index("label")) for line in lines[at + 1 :])
            return None if is_filled_in else GUESSES
        if set(titles) >= _PREDICTIONS:
            return GUESSES
    return None
