"""Finds images beside their masks or normals, and pairs them by name."""

import re

import pyarrow as pa
import pyarrow.compute as pc

from sst_ray import storage
from sst_ray.data import parts
from sst_ray.data.contents import file_rows, find_contents
from sst_ray.data.fetch import fetch
from sst_ray.data.files import find_files
from sst_ray.data.names import is_archive, is_image, some, without_ending
from sst_ray.data.options import ReadOptions, Role
from sst_ray.data.rows import Listing, values, with_columns, with_targets
from sst_ray.data.source import list_source
from sst_ray.errors import InputError, UnreadableImage

_IMAGES = r"(?:jpeg)?images?|imgs?|rgb|photos"
_TARGETS = {
    "segment": r"masks?|labels?|annotations?|gt|ground_?truth|segmentation(?:class)?",
    "normals": r"normals?",
}
_USUAL = {"segment": "masks/", "normals": "normals/"}
_TARGET_SUFFIX = re.compile(r"(?i)[-_.](mask|label|gt|seg|segmentation|normals?|L)$")
_VOC_LIST = re.compile(r"(?:^|/)ImageSets/Segmentation/(train|val)\.txt$")


def list_pairs(source: str, task: str, cache: str | None, options: ReadOptions, role: Role | None) -> Listing:
    """Rows that have targets. Of a source that is divided, a role gets its own part and None gets all."""
    location, split = parts.take_split(source)
    listing, rows, voc_parts = _everything(source, location, cache, options)
    keys = rows["key"].to_pylist()
    images, targets = _below(keys, _IMAGES, source), _below(keys, _TARGETS[task], source)
    if not images or not targets:
        found = some(sorted({key.rpartition("/")[0] or "." for key in keys}))
        raise InputError(f"{source} needs the folders images/ and {_USUAL[task]} side by side, and has {found}.")
    targets = {_TARGET_SUFFIX.sub("", name): at for name, at in targets.items()} | targets
    names = [name for name in images if not voc_parts or name.rpartition("/")[2] in voc_parts]
    divided = [voc_parts.get(name.rpartition("/")[2]) or _part_of(name) for name in names]
    listing.rows = with_columns(rows.take([images[name] for name in names]), part=divided)
    listing.rows = listing.rows.append_column("name", pa.array(names))
    parts.choose(source, listing, role, split)
    names = listing.rows["name"].to_pylist()
    if alone := [name for name in names if name not in targets]:
        if role is not None:
            raise InputError(
                f"{keys[images[alone[0]]]} in {source} has no file of the same name in {_USUAL[task]} ({len(alone)} of "
                f"{len(names)} images have none). Add it, or move the image to an --unlabeled source."
            )
        listing.rows = listing.rows.filter([name in targets for name in names])
    listing.rows = with_targets(listing.rows, rows.take([targets[name] for name in names if name in targets]))
    return listing


def list_photos(source: str, cache: str | None, options: ReadOptions, role: Role | None) -> Listing:
    """A source's images, without any masks or normals that lie beside them."""
    if "JPEGImages" in storage.names_in(source):
        listing, rows, voc_parts = _everything(source, source, cache, options)
        images = _below(rows["key"].to_pylist(), _IMAGES, source).items()
        listing.rows = rows.take([at for name, at in images if not role or voc_parts.get(name) != "val"])
        return listing
    listing = list_source(source, cache, options, role)
    others = "|".join([*_TARGETS.values(), "depths?"])
    is_photo = pc.invert(pc.match_substring_regex(listing.rows["key"], _folder(others), ignore_case=True))
    if pc.any(pc.match_substring_regex(listing.rows["key"], _folder(_IMAGES), ignore_case=True)).as_py():
        listing.rows = listing.rows.filter(is_photo)
    return listing


def _everything(
    source: str, location: str, cache: str | None, options: ReadOptions
) -> tuple[Listing, pa.Table, dict[str, str]]:
    """An empty listing, the rows of all images and arrays, and the part of each name that VOC's lists give."""
    files = find_files(location)
    contents = find_contents(
        source, [file for file in files if is_image(file.name) or is_archive(file.name)], cache, options
    )
    others = file_rows(source, [file for file in files if file.name.lower().endswith((".npy", ".txt"))])
    rows = with_columns(
        pa.concat_tables([*contents.tables, others]).combine_chunks(), label=None, decoding=options.decoding()
    )
    keys = values(rows["key"])
    lists = [(at, found[1]) for at, key in enumerate(keys) if (found := _VOC_LIST.search(key))]
    voc_parts: dict[str, str] = {}
    for number, content in sorted(
        fetch(rows.take(pa.array([at for at, _ in lists], pa.int64()))), key=lambda got: got[0]
    ):
        if not isinstance(content, UnreadableImage):
            voc_parts |= dict.fromkeys(content.decode("utf-8-sig").split(), lists[number][1])
    wanted = pa.array([is_image(key) or key.lower().endswith(".npy") for key in keys], pa.bool_())
    return Listing("images and labels", rows.slice(0, 0), contents.skipped), rows.filter(wanted), voc_parts


def _folder(names: str) -> str:
    """Matches a folder of one of these names, which may also say its part, as train_masks/ does."""
    return rf"(^|/)(?:(train|val|test)[a-z]*[-_])?(?:{names})/"


def _below(keys: list[str], folders: str, source: str) -> dict[str, int]:
    """Where each key that is in such a folder is, by its path without that folder and its ending."""
    pattern, found = re.compile(rf"(?i)(.*){_folder(folders)}"), dict[str, int]()
    for at, key in enumerate(keys):
        if match := pattern.match(key):
            name = "/".join(filter(None, [match[1], match[3], without_ending(key[match.end() :])]))
            if name in found:
                raise InputError(f"{keys[found[name]]} and {key} in {source} have the same name. Remove one of them.")
            found[name] = at
    return found


def _part_of(name: str) -> str | None:
    return next(filter(None, map(parts.part_named, name.split("/")[:-1])), None)
