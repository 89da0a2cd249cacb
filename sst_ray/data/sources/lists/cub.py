"""The layout of CUB-200: `images.txt` numbers the images, and `train_test_split.txt` marks each number 1 or 0."""

import posixpath

from sst_ray.data.rows import Listing, Skipped, with_columns
from sst_ray.data.sources.lists.lookup import ImageLookup
from sst_ray.data.sources.lists.selection import Document
from sst_ray.errors import InputError

_NAMES, _SPLIT = "images.txt", "train_test_split.txt"


def find_lists(documents: list[Document]) -> tuple[Document, Document] | None:
    by_key = {document.key: document for document in documents}
    for key, split in by_key.items():
        folder, name = posixpath.split(key)
        if name == _SPLIT and (names := by_key.get(posixpath.join(folder, _NAMES))):
            return names, split
    return None


def annotate(source: str, listing: Listing, names: Document, split: Document) -> None:
    """Keeps the images that are listed, with their parts. Their folders give the classes."""
    paths, marks, parts = _numbered(names), _numbered(split), {}
    lookup = ImageLookup(listing.rows).for_list(names)
    fits = lookup.find_all([f"images/{path}" for path in paths.values()], [None] * len(paths))
    for (number, path), found in zip(paths.items(), fits, strict=True):
        if marks.get(number) not in ("0", "1"):
            raise InputError(f"{split.key} gives image {number} neither 1 (train) nor 0 (test). Mend that line.")
        if found:
            parts[found[0]] = "train" if marks[number] == "1" else "test"
        else:
            listing.skipped.append(Skipped(source, path, f"it is listed in {names.key}, and is not among the images"))
    if not parts:
        raise InputError(f"{source} has none of the images that {names.key} lists. Put images/ beside that file.")
    kept = sorted(parts)
    listing.rows = with_columns(listing.rows.take(kept), part=[parts[at] for at in kept])


def _numbered(document: Document) -> dict[str, str]:
    lines = (line.strip().partition(" ") for line in document.content.decode("utf-8-sig", "replace").splitlines())
    return {number: rest.strip() for number, _, rest in lines if number}
