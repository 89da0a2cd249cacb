"""Plans the paper's three slices from a generated listing of ImageNet-21k's size.

The shards are empty files of the right length, each with the index that a pass over it would have kept. Only the few
images that a run samples at its start are written into them.
"""

import json
import os
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from sst_ray.data import large
from sst_ray.data.fetching.fetch import _neighbours
from sst_ray.data.options import DEFAULTS
from sst_ray.data.rows import make_rows, values
from sst_ray.data.sources.contents import Group, grouped
from sst_ray.data.sources.files import find_files
from sst_ray.data.sources.readers.member import Contents
from sst_ray.data.sources.source import list_source

LAYOUTS = {"19,167 class tars": 19_167, "2,048 shuffled shards": 2_048}
SLICES = (1 / 14, 3 / 14, 7 / 14)
_MEAN_BYTES = 90_000


def measure(data: Path, scratch: Path, share: float) -> list[list[str]]:
    labeled, images = data / "eurosat/labeled-0", round(14_000_000 * share)
    lines = [[f"Planning from {images:,} images", "Time", "Peak memory", "Of that, imports", "Bytes asked for"]]
    for name, shards in LAYOUTS.items():
        folder = scratch / str(shards)
        _generate(folder, labeled, images, shards)
        for command in ("first", "resumed"):
            call = [sys.executable, "-m", __spec__.name, str(folder), str(labeled), str(images)]
            seconds, peak, imports, fetched = json.loads(
                subprocess.run(call, check=True, stdout=subprocess.PIPE).stdout
            )
            lines.append(
                [
                    f"{name}, {command} command",
                    f"{seconds:.0f} s",
                    f"{peak:,.0f} MB",
                    f"{imports:,.0f} MB",
                    f"{fetched:.3f}",
                ]
            )
    return lines


def _generate(folder: Path, labeled: Path, images: int, shards: int) -> None:
    by_class, source, random = shards > 10_000, str(folder / "shards"), np.random.default_rng(0)
    os.makedirs(source)
    counts = {}
    for number, count in enumerate(np.diff(np.linspace(0, images, shards + 1).astype(int))):
        name = f"n{number:08}.tar" if by_class else f"imagenet_w21-train-{number:04}.tar"
        counts[name] = count
        with open(f"{source}/{name}", "wb") as file:
            file.truncate(count * _MEAN_BYTES)

    def rows_of(file) -> pa.Table:
        count = counts[file.name]
        sizes = random.integers(_MEAN_BYTES // 10, _MEAN_BYTES * 3 // 2, count)
        spans = (sizes + 511) // 512 * 512 + 512 * (1 if by_class else 5)  # with a .cls and a .json beside each
        numbers = pa.array(np.arange(count)).cast(pa.string())
        keys = pc.binary_join_element_wise(f"{file.name}/n{random.integers(1e8):08}_", numbers, ".JPEG", "")
        labels = None if by_class else pa.array(random.integers(19_167, size=count))
        place = {"file": file.url, "stamp": file.stamp, "offset": spans.cumsum() - spans + 512, "size": sizes}
        return make_rows(keys, source=source, label=labels, container="tar", **place)

    for files in grouped(find_files(source)):
        Group(source, files, str(folder / "index"), DEFAULTS).keep(Contents(source, list(map(rows_of, files))))
    rows, jpeg = list_source(source, str(folder / "index")).rows, next(labeled.rglob("*.jpg")).read_bytes()
    for row in large.take(rows, np.linspace(0, len(rows) - 1, 32).astype(int)).to_pylist():
        before = os.stat(row["file"])
        with open(row["file"], "r+b") as file:
            os.pwrite(file.fileno(), jpeg, row["offset"])
        os.utime(row["file"], ns=(before.st_atime_ns, before.st_mtime_ns))


def _plan(folder: str, labeled: str, images: int) -> list[float]:
    """What a command does before its first stage, and the key of each round's labelling. Imports are counted."""
    import psutil

    from sst_ray.config.resolve import train_settings
    from sst_ray.data.rows import fingerprint
    from sst_ray.planning.slices import cut
    from sst_ray.recipes.command import list_inputs
    from sst_ray.run.inputs import Sources
    from sst_ray.run.plan import StoredPlan

    imports = _peak_megabytes()
    rounds = [{"images": round(share * images)} for share in SLICES]
    places = {"labeled": labeled, "unlabeled": f"{folder}/shards", "out": f"{folder}/run"}
    settings = train_settings({**places, "preset": "paper", "rounds": rounds})
    inputs = list_inputs(settings, Sources(settings, f"{folder}/index"))
    for segment in inputs.stream:
        segment.freeze()
    plan = StoredPlan(settings, inputs)
    slices = [plan.rows(part) for _, part in cut(plan.segment_sizes[0], settings.rounds, settings.rounds[-1])]
    assert len({fingerprint(rows) for rows in slices}) == len(SLICES)
    seconds = time.time() - psutil.Process().create_time()
    return [seconds, _peak_megabytes(), imports, _fetched_share(slices[-1])]


def _peak_megabytes() -> float:
    """Unlike `ru_maxrss`, this does not start from the parent's peak."""
    line = next(line for line in Path("/proc/self/status").read_text().splitlines() if line.startswith("VmHWM"))
    return int(line.split()[1]) * 1024 / 1e6


def _fetched_share(rows: pa.Table) -> float:
    """The bytes that reading asks for, over those of the images, for all of the slice that is in some of the shards."""
    files = pa.array(sorted(set(values(rows["file"][:20]))))
    chosen = pa.concat_tables(
        part.filter(pc.is_in(part["file"].cast(pa.string()), files)) for part in large.parts(rows)
    )
    urls, offsets, sizes = (values(chosen[name]) for name in ("file", "offset", "size"))
    by_file = ([at for at, own in enumerate(urls) if own == url] for url in set(urls))
    spans = [span for places in by_file for span in _neighbours(places, offsets, sizes)]
    return sum(offsets[span[-1]] + sizes[span[-1]] - offsets[span[0]] for span in spans) / sum(sizes)


if __name__ == "__main__":
    print(json.dumps(_plan(sys.argv[1], sys.argv[2], int(sys.argv[3]))))
