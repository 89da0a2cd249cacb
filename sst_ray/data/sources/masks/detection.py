"""Whether a source holds images with their masks or normals, when no --task says so."""

from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from sst_ray.data.options import ReadOptions, Role
from sst_ray.data.rows import Listing, counts, make_rows
from sst_ray.data.sources import parts
from sst_ray.data.sources.masks.appearance import look_like_masks, look_like_normals
from sst_ray.data.sources.masks.matching import Pairing
from sst_ray.data.sources.masks.paths import side_of
from sst_ray.data.sources.masks.source_files import SourceFiles, read_source_files
from sst_ray.data.sources.names import is_archive, is_parquet, is_text_list
from sst_ray.data.sources.readers import vision
from sst_ray.data.sources.source import list_source
from sst_ray.errors import InputError

_IMAGE_FOLDERS = r"(?:jpeg)?images?|imgs?|rgb|photos"
_LABEL_FOLDERS = r"masks?|labels?|annotations?|gt|ground_?truth|segmentation(?:class)?|normals?|depths?"
_MOST_IMAGES = 30_000  # a longer source is not listed a second time on the mere chance
_MOST_ARCHIVES = 4


class PixelSource(NamedTuple):
    task: str
    files: SourceFiles
    pairing: Pairing


def detect_task(
    source: str, cache: str | None, options: ReadOptions, role: Role | None
) -> tuple[Listing, PixelSource | None]:
    """The source as it is listed for classification, and its pairs if it has any."""
    try:
        listing = list_source(source, cache, options, role)
    except InputError as error:  # which masks and their lists may be the cause of
        if error.__cause__ or not (found := _pairs_in(source, cache, options)):
            raise
        return Listing("", make_rows([]), problems=[str(error)]), found
    return listing, _pairs_in(source, cache, options) if _is_short(listing.rows) else None


def _pairs_in(source: str, cache: str | None, options: ReadOptions) -> PixelSource | None:
    """A name is not enough, as mask/ may hold photos of masks, and nor are flat areas, which drawings have."""
    location, _ = parts.take_split(source)
    if source.startswith(vision.PREFIX) or is_text_list(location) or is_parquet(location):
        return None
    files = read_source_files(source, cache, options)
    rows, found = files.pictures, []
    for task, look_right in (("segment", look_like_masks), ("normals", look_like_normals)):
        pairing = files.pairing(task)
        images, labels = list(pairing.labels), [masks[0] for masks in pairing.labels.values()]
        if not labels or not look_right(rows, labels):
            continue
        is_named = any(side_of(folder, task) == "image" for folder in files.paths[images[0]].folders)
        if is_named or not look_right(rows, images):
            found.append(PixelSource(task, files, pairing))
    if not found:
        return None
    others = {label for other in found[1:] for masks in other.pairing.labels.values() for label in masks}
    pairing = found[0].pairing
    return found[0]._replace(pairing=pairing._replace(photos=[at for at in pairing.photos if at not in others]))


def in_label_folders(rows: pa.Table) -> np.ndarray:
    """Marks the rows in a folder such as masks/ or train_labels/, if there is also one such as images/."""
    in_images, in_labels = (
        np.array(pc.match_substring_regex(rows["key"], rf"(?i)(^|/)(?:(train|val|test)[a-z]*[-_])?(?:{names})/"))
        for names in (_IMAGE_FOLDERS, _LABEL_FOLDERS)
    )
    return np.asarray(in_labels & ~in_images & in_images.any())


def _is_short(rows: pa.Table) -> bool:
    if len(rows) > _MOST_IMAGES:
        return False
    files = counts(rows["file"])
    return sum(map(is_archive, files)) <= _MOST_ARCHIVES and not any(map(is_parquet, files))
