"""Lists the images that a SRC gives to one flag of a command."""

from sst_ray.data.options import DEFAULTS, ReadOptions, Role
from sst_ray.data.rows import Listing, counts, with_columns
from sst_ray.data.sources import parts, tiff_pages
from sst_ray.data.sources.layout import list_all_parts
from sst_ray.data.sources.readers import vision
from sst_ray.data.sources.unused import NOT_USED
from sst_ray.errors import InputError

_NEED_LABELS = ("labeled", "val", "test")


def list_source(
    source: str, cache: str | None = None, options: ReadOptions = DEFAULTS, role: Role | None = None
) -> Listing:
    """The images of an absolute SRC. Shard indexes are kept in the folder `cache`, if one is given.

    Of a source that is divided, a role gets its own part and None gets all. Doubtful labels are an error for
    a role that needs labels, and are dropped for the others.
    """
    if source.startswith(vision.PREFIX):
        listing = vision.index(source, role)
        listing.rows = with_columns(listing.rows, decoding=options.decoding())
    else:
        location, split = parts.take_split(source)
        listing = list_all_parts(source, location, cache, options, split)
        parts.choose(source, listing, role, split)
        listing.notes += tiff_pages.sampled_notes(listing.rows)
    listing.redact()
    if listing.problems:
        if role in _NEED_LABELS:
            raise InputError(listing.problems[0])
        listing.rows = with_columns(listing.rows, label=None)
    passed_over = [note.removeprefix(f"{source}: ") for note in listing.notes if NOT_USED in note]
    if passed_over and role in _NEED_LABELS and listing.rows["label"].null_count == len(listing.rows):
        raise InputError(f"{source} has no labels. {' '.join(passed_over)}")
    return listing


def own_split(source: str, role: Role, options: ReadOptions = DEFAULTS, cache: str | None = None) -> bool:
    """Whether a source holds, beside its training images, a part of its own that serves this role."""
    if source.startswith(vision.PREFIX):
        return vision.has_split(source, role)
    location, split = parts.take_split(source)
    if split is not None:
        return False
    rows = list_all_parts(source, location, cache, options).rows
    held, part = counts(rows["part"]), "train" if role == "labeled" else role
    return "train" in held and part in held and (role == "unlabeled" or parts.is_scorable(rows, part))
