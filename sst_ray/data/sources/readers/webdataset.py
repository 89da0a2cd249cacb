"""WebDataset: a label in `<key>.cls` or `<key>.json` beside each image, and shard lengths in `_info.json`."""

import json
import posixpath
from collections import Counter

import pyarrow as pa
import pyarrow.compute as pc

from sst_ray.data import large
from sst_ray.data.options import ReadOptions
from sst_ray.data.rows import Skipped, counts
from sst_ray.data.sources.lists.columns import label_columns
from sst_ray.data.sources.names import is_document

_MOST_SIDECAR_BYTES = 1 << 20


def is_sidecar(name: str, size: int) -> bool:
    return name.endswith((".cls", ".json")) and size <= _MOST_SIDECAR_BYTES and not is_document(name)


class Sidecars:
    def __init__(self, options: ReadOptions) -> None:
        self._options = options
        self._labels: dict[str, str] = {}
        self._used: set[str] = set()

    def add(self, name: str, content: bytes) -> None:
        """`.cls` comes before `.json`, unless `label_column` names a field of the latter."""
        stem, _, ending = name.rpartition(".")
        label = content.decode(errors="replace").strip() if ending == "cls" else self._from_json(content)
        if label and (stem not in self._labels or ending == ("json" if self._options.label_column else "cls")):
            self._labels[stem] = label

    def label(self, image: str) -> str | None:
        """The longest stem decides, so that `scan 2.0.jpg` and `scan 2.1.jpg` keep their own labels."""
        stem, ending = posixpath.splitext(image)
        while ending and stem not in self._labels:
            stem, ending = posixpath.splitext(stem)
        if stem in self._labels:
            self._used.add(stem)
        return self._labels.get(stem)

    def is_used(self, name: str) -> bool:
        """Whether `label` has found a label under this file's stem."""
        return name.rpartition(".")[0] in self._used

    def _from_json(self, content: bytes) -> str | None:
        try:
            record = json.loads(content)
        except (ValueError, RecursionError):
            return None
        fields = label_columns(list(record), self._options) if isinstance(record, dict) else []
        return str(record[fields[0]]) if fields and isinstance(record[fields[0]], str | int) else None


def short_shards(name: str, content: bytes, rows: pa.Table) -> list[Skipped]:
    """The shards that hold fewer images than the description `name` says."""
    try:
        splits = json.loads(content)["splits"].values()
        promised = {
            posixpath.join(posixpath.dirname(name), shard): int(length)
            for split in splits
            for shard, length in zip(split["filenames"], split["shard_lengths"], strict=True)
        }
    except (ValueError, LookupError, TypeError, AttributeError):
        return []  # other tools write files of this name too
    found = Counter[str]()
    for part in large.parts(rows):
        shards = pc.list_element(pc.split_pattern(part["key"], ".tar/", max_splits=1), 0)
        found.update({f"{stem}.tar": count for stem, count in counts(shards).items()})
    return [
        Skipped(rows["source"][0].as_py(), shard, f"the shard has {found[shard]} images, and {name} says {length}")
        for shard, length in promised.items()
        if found.get(shard, length) < length
    ]
