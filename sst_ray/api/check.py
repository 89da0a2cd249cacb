"""Says what a source holds, before any time is spent on training with it."""

import os
import time
from collections import Counter, defaultdict
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import xxhash

from sst_ray import storage
from sst_ray.config.resolve import command_settings
from sst_ray.data.images.decode import measure
from sst_ray.data.images.load import read_each
from sst_ray.data.options import ReadOptions
from sst_ray.data.rows import counts, refuse_mostly_unreadable, skipped_rows
from sst_ray.data.sources import tiff_pages
from sst_ray.data.sources.lists.labels import CONFLICT
from sst_ray.data.sources.masks.inspection import inspect
from sst_ray.data.sources.names import some
from sst_ray.data.sources.parts import part_of

_PIECE_ROWS = 128
_SHOWN = 10


def check(source: str | os.PathLike[str], seconds: float | None = 20, **options: Any) -> dict[str, Any]:
    """Lists a source and decodes its images for at most `seconds` (None: all of them). Options are those of `read.*`.

    `images` counts those not found unreadable. Sizes and duplicates are of the `examined` ones.
    """
    source = storage.absolute(source)
    inspection = inspect(source, command_settings({"read": options}, "read")["read"], whole=seconds is None)
    listing, rows = inspection.listing, inspection.listing.rows
    sizes, copies, causes, paged = _examine(rows, seconds)
    unreadable = skipped_rows(rows, dict(sorted(causes.items())))
    refuse_mostly_unreadable(sizes.total(), unreadable)
    is_usable = np.ones(len(rows), bool)
    is_usable[list(causes)] = False
    usable = rows.filter(is_usable)
    groups = [rows.select(["key", "label", "part"]).take(group).to_pydict() for group in copies]
    conflicts = [{"keys": g["key"], "labels": g["label"]} for g in groups if len(set(g["label"]) - {None}) > 1]
    conflicts += [
        {"keys": [entry.key], "labels": entry.cause.removeprefix(f"{CONFLICT}: ").split(", ")}
        for entry in listing.skipped
        if entry.cause.startswith(CONFLICT)
    ]
    notes = listing.notes
    if found := tiff_pages.notes(paged, sizes.total()):  # the listing has seen only a few of the files
        notes = [note for note in notes if tiff_pages.DROPPED not in note] + found
    return {
        "source": source,
        "layout": listing.layout,
        "task": inspection.task,
        "images": len(usable),
        "examined": sizes.total(),
        "classes": inspection.classes or counts(usable["label"]),
        "unlabeled": usable["label"].null_count if inspection.task == "classify" else inspection.unlabeled,
        "parts": counts(part_of(usable)) if usable["part"].null_count < len(usable) else {},
        "sizes": _summarize(sizes),
        "skipped": [entry._asdict() for entry in listing.skipped + unreadable],
        "duplicates": [group["key"] for group in groups],
        "conflicts": conflicts,
        "leaks": [group["key"] for group in groups if len(set(group["part"])) > 1],
        "notes": listing.problems + notes,
    }


def describe(result: dict[str, Any]) -> str:
    """The result of `check` as text for a terminal."""
    sizes, classes = result["sizes"], result["classes"]
    facts = {
        "Source": result["source"],
        "Layout": result["layout"],
        "Images": f"{result['images']:,}",
        "Parts": _tally(result["parts"]),
        "Classes": f"{len(classes):,}: {_tally(classes)}" if classes else "none",
        "No label": f"{result['unlabeled']:,}" if classes and result["unlabeled"] else "",
        "Sizes": _tally(sizes["commonest"]),
        "Short side": "{min} to {max} px, median {median}".format(**sizes["short_side"]),
    }
    if result["examined"] < result["images"]:
        facts["Images"] += f", of which a sample of {result['examined']:,} was decoded"
    lines = [f"{name:<11} {fact}" for name, fact in facts.items() if fact]
    findings = {
        "Skipped": [f"{entry['key']}: {entry['cause']}" for entry in result["skipped"]],
        "Duplicates": [some(keys) for keys in result["duplicates"]],
        "Conflicts": [f"{some(c['keys'])}: {some(map(str, c['labels']))}" for c in result["conflicts"]],
        "Leaks": [f"{some(keys)}: the same file in several parts" for keys in result["leaks"]],
    }
    for name, entries in findings.items():
        lines.append(f"{name:<11} {len(entries):,}")
        lines += [f"  {entry}" for entry in entries[:_SHOWN]]
        if len(entries) > _SHOWN:
            lines.append(f"  and {len(entries) - _SHOWN:,} more, which --json lists")
    return "\n".join(lines + result["notes"])


class _Findings(NamedTuple):
    sizes: Counter[tuple[int, int]]
    copies: list[list[int]]  # groups of rows with the same bytes
    causes: dict[int, str]  # why each unreadable row is so
    paged: dict[str, tuple[int, int]]  # for each key that loses pages, how many of how many


def _examine(rows: pa.Table, seconds: float | None) -> _Findings:
    paged, sizes = {}, Counter[tuple[int, int]]()
    by_content = defaultdict(list)
    causes: dict[int, str] = {}
    began = time.monotonic()
    # In a random order, so that a check that runs out of time has seen every region of the source.
    for start in np.random.default_rng(0).permutation(range(0, len(rows), _PIECE_ROWS)).tolist():
        failed: dict[int, str] = {}
        for at, (size, digest, (dropped, total)) in read_each(rows.slice(start, _PIECE_ROWS), _inspect, failed):
            if dropped:
                paged[rows["key"][start + at].as_py()] = dropped, total
            sizes[size] += 1
            by_content[digest].append(start + at)
        causes |= {start + at: cause for at, cause in failed.items()}
        if seconds is not None and time.monotonic() - began > seconds:
            break
    return _Findings(sizes, sorted(sorted(group) for group in by_content.values() if len(group) > 1), causes, paged)


def _inspect(content: bytes, options: ReadOptions) -> tuple[tuple[int, int], int, tuple[int, int]]:
    return measure(content, options), xxhash.xxh3_128_intdigest(content), tiff_pages.count(content, options)


def _summarize(sizes: Counter[tuple[int, int]]) -> dict[str, Any]:
    sides = np.repeat([min(size) for size in sizes], list(sizes.values()))
    return {
        "commonest": {f"{width}x{height}": count for (width, height), count in sizes.most_common(5)},
        "short_side": {"min": int(sides.min()), "median": int(np.median(sides)), "max": int(sides.max())},
    }


def _tally(tallies: dict[str, int]) -> str:
    return some((f"{name} ({count:,})" for name, count in tallies.items()), 20)
