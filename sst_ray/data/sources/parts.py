"""The parts of a source (train, val, test, unlabeled), and which of them each flag reads."""

import functools
import re

import pyarrow as pa
import pyarrow.compute as pc

from sst_ray import storage
from sst_ray.data import large
from sst_ray.data.options import Role
from sst_ray.data.rows import Listing, counts, with_columns
from sst_ray.errors import InputError

OTHER = "other"  # the images of a divided source that are in no named part
_WORDS = {
    **dict.fromkeys(("train", "training", "trainset", "labeled", "labelled"), "train"),
    **dict.fromkeys(("val", "valid", "validation", "valset", "dev"), "val"),
    **dict.fromkeys(("test", "testing", "testset", "holdout"), "test"),
    **dict.fromkeys(("unlabeled", "unlabelled"), "unlabeled"),
}
_LEAST_TO_MOST_HELD_OUT = (None, "unlabeled", "train", "val", "test")
_CHOICES = {"labeled": ("train",), "unlabeled": ("unlabeled", "train"), "val": ("val",), "test": ("test", "val")}


def words(name: str) -> list[str]:
    return [word.lower() for word in re.findall(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])", name)]


@functools.lru_cache(1024)
def part_named(name: str) -> str | None:
    """The one part that a name such as `seg_train` or `test-00001-of-00004` contains."""
    found = {_WORDS[word] for word in words(name) if word in _WORDS}
    return found.pop() if len(found) == 1 else None


def beside_part(name: str) -> tuple[str, ...]:
    """The other words of such a name."""
    return tuple(word for word in words(name) if word not in _WORDS)


def most_held_out(first: str | None, second: str | None) -> str | None:
    """An image that anything calls a test image is never trained on."""
    return max(first, second, key=_LEAST_TO_MOST_HELD_OUT.index)


def take_split(source: str) -> tuple[str, str | None]:
    """Separates ROOT?split=val into its two halves. A path that exists is taken literally."""
    location, mark, split = source.rpartition("?split=")
    return (location, split) if mark and not (storage.is_local(source) and storage.exists(source)) else (source, None)


def part_of(rows: pa.Table) -> pa.ChunkedArray:
    return pc.fill_null(rows["part"].cast(pa.string()), OTHER)


def sizes_of(rows: pa.Table) -> dict[str, int]:
    others = {OTHER: rows["part"].null_count} if rows["part"].null_count else {}
    return dict(sorted((counts(rows["part"]) | others).items()))


def with_the_rest_as_train(rows: pa.Table) -> pa.Table:
    """For a source whose lists name only the images to hold out."""
    held = set(counts(rows["part"]))
    if not held or not held <= {"val", "test"}:
        return rows
    return with_columns(rows, part=pc.fill_null(rows["part"].cast(pa.string()), "train"))


def classes_in(rows: pa.Table, part: str) -> set[str]:
    return set(counts(rows["label"].filter(pc.equal(part_of(rows), part))))


def choose(source: str, listing: Listing, role: Role | None, split: str | None) -> None:
    """Leaves in the listing the part that is asked for by name, or else the one that suits the role."""
    sizes = sizes_of(listing.rows)
    found = ", ".join(f"{part} ({size:,} images)" for part, size in sizes.items())
    if split in ("all", "none") or (split is None and (role is None or len(sizes) == 1)):
        return
    if split is not None:
        chosen = [part_named(name) or name for name in split.split(",")]
        if not set(chosen) <= set(sizes):
            held = f"has the parts {found}" if set(sizes) != {OTHER} else "is not divided into parts"
            raise InputError(f"{source} {held}. Correct or remove ?split={split}.")
    else:
        assert role is not None
        choices = [part for part in _CHOICES[role] if part in sizes]
        if role == "labeled" and set(sizes) == {"unlabeled", OTHER}:
            choices = [OTHER]
        if role == "test":  # public test sets often come without labels
            choices.sort(key=lambda part: not is_scorable(listing.rows, part))
        if not choices:
            raise InputError(
                f"{source} has the parts {found}, and none of them is for --{role}. Add ?split=NAME to its path to "
                "choose one, ?split=all for all, or ?split=none if those names are classes."
            )
        # A folder called unlabeled/ that is mixed with others does not divide the source.
        chosen = list(sizes) if role == "unlabeled" and set(sizes) == {"unlabeled", OTHER} else choices[:1]
    is_chosen = large.marks(listing.rows, lambda rows: pc.is_in(part_of(rows), pa.array(chosen)))
    listing.rows = large.keep(listing.rows, is_chosen)
    if len(chosen) < len(sizes):
        listing.notes.append(f"{source} has the parts {found}. Only {' and '.join(chosen)} is read here.")


def is_scorable(rows: pa.Table, part: str) -> bool:
    """Whether a part has labels that a model could get right, unlike test/unknown/."""
    own, trained = classes_in(rows, part), classes_in(rows, "train")
    return bool(own & trained if trained else own)
