"""What `check` says of a source of images with their masks or normals."""

from dataclasses import dataclass, field

import pyarrow.compute as pc

from sst_ray.data import large
from sst_ray.data.images.encoding import Encoding
from sst_ray.data.options import ReadOptions
from sst_ray.data.rows import SCHEMA, Listing, counts
from sst_ray.data.sources.masks.classes import find_classes
from sst_ray.data.sources.masks.detection import detect_task
from sst_ray.data.sources.masks.pairs import Pairs, join_pairs
from sst_ray.data.sources.masks.validation import class_counts, read_mask_values, usual_shape
from sst_ray.errors import InputError

_SAMPLE = 300


@dataclass
class Inspection:
    listing: Listing
    task: str = "classify"
    classes: dict[str, int] = field(default_factory=dict)  # of masks: in how many each occurs
    unlabeled: int = 0  # images that have no mask or normals


def inspect(source: str, options: ReadOptions, whole: bool) -> Inspection:
    """Lists a source for the task that it suits. Unless `whole`, only a sample of many masks is read."""
    classified, found = detect_task(source, None, options, None)
    if not found:
        return Inspection(classified)
    images = found.files.pictures.take(list(found.pairing.labels))
    if not classified.problems:
        paired = classified.rows.filter(pc.is_in(classified.rows["key"], images["key"].combine_chunks()))
        if len(counts(paired["label"])) > 1 and len(classified.rows) <= len(found.pairing.photos):
            classified.notes.append(
                f"{source} also suits --task {found.task}: {len(images):,} images have such labels."
            )
            return Inspection(classified)
    try:
        pairs = join_pairs(found.files, found.task, found.pairing, None)
    except InputError as error:
        return Inspection(Listing("images and labels", images, found.files.skipped, problems=[str(error)]), found.task)
    inspection = Inspection(pairs, found.task, unlabeled=pairs.unpaired)
    try:
        inspection.classes = _read_labels(pairs, found.task, len(pairs.rows) if whole else _SAMPLE)
    except InputError as error:
        pairs.problems.append(str(error))
    pairs.rows = pairs.rows.select(SCHEMA.names)
    pairs.notes.append(f"To train on {source}, add --task {found.task}.")
    return inspection


def _read_labels(pairs: Pairs, task: str, most: int) -> dict[str, int]:
    rows = large.spaced(pairs.rows, most)
    if len(rows) < len(pairs.rows):
        pairs.notes.append(f"A sample of {len(rows):,} labels was read. --all reads them all.")
    if task == "normals":
        usual_shape(rows, Encoding(kind="normals"))
        return {}
    encoding, names, notes = find_classes(read_mask_values(rows), tables=pairs.tables)
    pairs.notes += notes
    usual_shape(rows, encoding)
    return dict(zip(names, class_counts(rows, encoding), strict=True))
