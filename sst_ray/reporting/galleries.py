"""Which images the report shows: pseudo-labels, those left out, those to label next, and doubtful labels."""

from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from sst_ray.data.rows import counts
from sst_ray.reporting.stored_run import StoredRun
from sst_ray.reporting.thumbnails import Thumbnails

_MOST_CLASSES = 16
_IN_A_BAND = 3
_MOST_LISTED = 16


def pseudo_labels(run: StoredRun, worst_first: list[str], thumbnails: Thumbnails) -> dict[str, Any] | None:
    """For each class, its surest, middling and least sure images. Of many classes, the worst or else the largest."""
    if not (found := run.pseudo_labels()):
        return None
    table, total = found
    sizes, scores = counts(table["label"]), table["score"].to_numpy()
    ranked = [name for name in worst_first if name in sizes] + sorted(sizes, key=lambda name: -sizes[name])
    classes = []
    for name in sorted(list(dict.fromkeys(ranked))[:_MOST_CLASSES]):
        places = np.flatnonzero(pc.equal(table["label"], name))
        places = places[np.argsort(-scores[places], kind="stable")]
        high, middle, low = np.array_split(places, 3)
        bands = [high[:_IN_A_BAND], middle[max(0, len(middle) - _IN_A_BAND) // 2 :][:_IN_A_BAND], low[-_IN_A_BAND:]]
        tiles = iter(thumbnails.tiles(table.take(np.concatenate(bands))))
        shown = [[next(tiles) for _ in band] for band in bands]
        classes.append({"name": name, "share": len(places) / len(table), "bands": shown})
    return {"total": total, "sampled": len(table), "class_count": len(sizes), "classes": classes}


def left_out(run: StoredRun, thumbnails: Thumbnails) -> list[dict[str, Any]] | None:
    if not (rows := run.left_out_groups()):
        return None
    groups = (rows.filter(pc.equal(rows["group"], number)) for number in pc.unique(rows["group"]))
    return [{"share": own["share"][0].as_py(), "tiles": thumbnails.tiles(own)} for own in groups]


def label_next(run: StoredRun, thumbnails: Thumbnails) -> dict[str, Any] | None:
    rows = run.label_next()
    return {"total": len(rows), "tiles": thumbnails.tiles(rows.slice(0, _MOST_LISTED))} if rows else None


def doubtful_labels(run: StoredRun, thumbnails: Thumbnails) -> dict[str, Any] | None:
    if not (entries := run.csv_rows("doubtful_labels.csv")):
        return None
    shown, tiles = entries[:_MOST_LISTED], {}
    if rows := run.checked_rows():
        wanted = pc.is_in(rows["key"], pa.array([entry["key"] for entry in shown]))
        wanted = pc.and_(wanted, pc.equal(rows["source"], shown[0]["source"]))
        tiles = {tile.key: tile for tile in thumbnails.tiles(rows.filter(wanted))}
    return {"total": len(entries), "entries": [{**entry, "tile": tiles.get(entry["key"])} for entry in shown]}
