"""How much of the stream a run has learned from, going by its stages."""

from collections import Counter
from typing import Any

_PASSES = ("label", "screen")  # a round's or task's slice goes through one of these
_FITS = ("pretrain", "fixmatch", "self-train", "warm-up", "fit", "fit-all")


def stream_use(images: int, stages: list[dict[str, Any]]) -> dict[str, int]:
    """`used` is an upper bound. It includes the images that were skipped, as skipped.csv accounts for those."""
    passed, shown = Counter[str](), Counter[str]()
    for stage in stages:
        group, _, name = stage["name"].partition("/")
        if name in _PASSES:
            passed[group] += stage["images"] + stage["skipped"]
        elif name in _FITS:
            shown[group] += stage["images"]
    used = sum(min(count, shown.get(group, count)) for group, count in passed.items())
    return {"images": images, "used": min(images, used)}


def unused_stream_lines(summary: dict[str, Any]) -> list[str]:
    stream = summary.get("stream")
    if not stream or stream["used"] == stream["images"]:
        return []
    return [
        f"Only part of the stream was used: at most {stream['used']:,} of its {stream['images']:,} images. "
        "A longer --time, longer schedules or larger rounds can use more."
    ]
