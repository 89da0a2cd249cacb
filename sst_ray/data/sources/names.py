"""What a file's name says about it, and how names become keys."""

import re
from collections.abc import Iterable
from itertools import takewhile

IMAGE_ENDINGS = (
    *(".jpg", ".jpeg", ".jpe", ".jfif", ".mpo", ".png", ".webp", ".tif", ".tiff"),
    *(".bmp", ".gif", ".avif", ".heic", ".heif", ".hif", ".jp2", ".ppm", ".pgm", ".pbm"),
)
ARCHIVE_ENDINGS = (".tar", ".zip", ".tar.gz", ".tgz", ".tar.bz2", ".tar.xz")
LIST_ENDINGS = (".csv", ".tsv", ".jsonl", ".ndjson")
TEXT_ENDINGS = (".txt", ".lst", ".list")
_OTHER_LABEL_ENDINGS = (
    *(".json", ".xml", ".yaml", ".yml", ".cls", ".xlsx", ".xls", ".xlsm", ".ods", ".numbers", ".mat", ".npy", ".npz"),
    *(".pkl", ".pickle", ".h5", ".feather", ".db", ".sqlite", ".arff", ".tab", ".dat", ".manifest", ".geojson", ".gz"),
)
# The captions and statistics of img2dataset, and what comes with any download.
_NOT_LABELS = re.compile(
    r"(?:^|/)(?:\d{5}(?:\.tar)?/\d{9,}\.\w+|\d{5}_stats\.json|(?:readme|licen[cs]e|alteration|attribution)[^/]*)$"
)
_UNSUPPORTED_ENDINGS = (
    *(".dcm", ".nii", ".nii.gz", ".svs", ".czi", ".nd2", ".jxl", ".exr", ".svg", ".psd"),
    *(".dng", ".cr2", ".cr3", ".nef", ".arw", ".7z", ".rar", ".zst", ".tfrecord", ".arrow"),
)
_LITTER = re.compile(r"(?:^|/)(?:\.(?!\.?(?:/|$))|(?:__MACOSX|@eaDir|_temporary|_SUCCESS|Thumbs\.db)(?:/|$))")
_TEXT_LIST = re.compile(
    r"(?:^|/)(?:(?:train(?:ing)?|val(?:id|idation)?|test(?:ing)?|labels?|annotations?|images|list|split)[-_ ]?)+\.txt$"
)
_LIST_WORD = re.compile(
    r"train|test|label|annot|truth|split|partition|list|\.lst$|class|holdout|(?<![a-z])(?:e?val|valid|gt(?![a-z])|dev(?![a-z]))"
)
_OUTPUT_WORD = re.compile(r"result|predict|output|(?<![a-z])(?:logs?|preds?|scores?|loss|b?box(?:es)?)(?![a-z])")


def is_litter(name: str) -> bool:
    """Whether a path below a source was left by an editor, an operating system or a job that wrote the data."""
    return _LITTER.search(name) is not None


def is_image(name: str) -> bool:
    return name.lower().endswith(IMAGE_ENDINGS)


def is_picture(name: str) -> bool:
    """An image, or a NumPy array, as masks and normals may be saved."""
    return is_image(name) or name.lower().endswith(".npy")


def is_archive(name: str) -> bool:
    return name.lower().endswith(ARCHIVE_ENDINGS)


def is_parquet(name: str) -> bool:
    return name.lower().endswith((".parquet", ".pq"))


def is_shard(name: str) -> bool:
    return is_archive(name) or is_parquet(name)


def is_document(name: str) -> bool:
    """Whether a file is meant to say something about the images around it."""
    lower = name.lower()
    return lower.endswith((*LIST_ENDINGS, "_info.json")) or _TEXT_LIST.search(lower) is not None


def is_text_list(name: str) -> bool:
    """Whether a file is read as a list when the user names it."""
    return name.lower().endswith((*LIST_ENDINGS, *TEXT_ENDINGS, ".json"))


def is_plain_text(name: str) -> bool:
    return not (is_parquet(name) or name.lower().endswith((".jsonl", ".ndjson", ".json")))


def is_json(name: str) -> bool:
    return name.lower().endswith(".json")


def suggests_list(name: str) -> bool:
    """Whether a file such as `trees_train.txt` or `my labels.json` is worth trying as a list."""
    own = name.rpartition("/")[2].lower()
    is_readable = own.endswith((*TEXT_ENDINGS, ".json")) or "." not in own
    return is_readable and _LIST_WORD.search(own) is not None and _OUTPUT_WORD.search(own) is None


def may_hold_labels(name: str) -> bool:
    lower = name.lower()
    is_of_the_kind = lower.endswith((*TEXT_ENDINGS, *_OTHER_LABEL_ENDINGS)) or suggests_list(name)
    return is_of_the_kind and _NOT_LABELS.search(lower) is None


def is_unsupported(name: str) -> bool:
    """Whether a file holds images in a form that is not read, so that leaving it out must be reported."""
    return name.lower().endswith(_UNSUPPORTED_ENDINGS)


def without_ending(name: str) -> str:
    return re.sub(r"(?i)(\.tar)?\.[a-z0-9]+$", "", name)


def shared_start(paths: list[list[str]]) -> list[str]:
    """The steps that all the paths begin with."""
    return [steps[0] for steps in takewhile(lambda steps: len(set(steps)) == 1, zip(*paths, strict=False))]


def safe_key(name: str) -> str:
    """A relative path that stays inside any folder that it is joined to."""
    if name[:1] not in "./" and "/." not in name and "\\" not in name and "//" not in name:
        return name
    return "/".join(step for step in re.split(r"[/\\]", name) if step not in ("", ".", ".."))


def distinct(keys: Iterable[str]) -> list[str]:
    """Numbers the repeats of a key: a.jpg, a#2.jpg."""
    found: dict[str, int] = {}
    for key in keys:
        numbered = key
        while numbered in found:
            found[key] += 1
            stem = without_ending(key)
            numbered = f"{stem}#{found[key]}{key[len(stem) :]}"
        found[numbered] = 1
    return list(found)


def some(names: Iterable[str], most: int = 8) -> str:
    """The first few names, for a message."""
    listed = list(names)
    return ", ".join(listed[:most]) + (f" and {len(listed) - most} more" if len(listed) > most else "")
