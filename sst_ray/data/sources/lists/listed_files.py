"""Finds the image files of a source that is a list, on disk, in a store or on the web."""

from urllib.parse import unquote, urlsplit

import pyarrow as pa

from sst_ray import storage
from sst_ray.data.rows import File
from sst_ray.data.sources.files import find_files, look_up, look_up_on_web
from sst_ray.data.sources.lists.cells import read_lines
from sst_ray.data.sources.lists.lookup import ImageLookup, resolve
from sst_ray.data.sources.lists.selection import Document
from sst_ray.data.sources.names import is_image, safe_key
from sst_ray.stores.addresses import is_web

_MOST_LINKS = 100_000  # each costs a request whenever the source is listed


def stored_files(documents: list[Document]) -> list[File]:
    """The files that lists name outright and, if that is not all of them, everything below the lists' folders."""
    files: dict[str, File] = {}
    for document in documents:
        named = {resolve(document.folder, cell) for cell in _cells(document) if is_image(cell)}
        found = look_up(named, document.folder)
        if (not named or len(found) < len(named)) and not is_web(document.folder):
            found += find_files(document.folder)
        files |= {file.url: file for file in found}
    return sorted(files.values())


def web_files(documents: list[Document], downloaded: pa.Table) -> list[File]:
    """None for a crawl, which is long or on many servers, and none if the list fits some of the rows `downloaded`."""
    links = {
        url: cell
        for document in documents
        for cell in _cells(document)
        if (is_web(cell) or is_web(document.folder)) and is_image(cell.partition("?")[0])
        if is_web(url := resolve(document.folder, cell))
    }
    if len(links) > _MOST_LINKS or len({url.split("/")[2].rpartition("@")[2] for url in links}) != 1:
        return []
    if any(map(ImageLookup(downloaded).find, links.values())):
        return []
    names = {url: safe_key(unquote(urlsplit(url).path)) for url in map(storage.absolute, links)}
    # Cells find their rows by the path, so images that differ only in the query could not be told apart.
    return look_up_on_web(names) if len(set(names.values())) == len(names) else []


def _cells(document: Document) -> list[str]:
    return [cell for line in read_lines(document.key, document.content) for cell in line.cells]
