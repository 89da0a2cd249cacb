"""`auto` on Ray over a stream whose embeddings are stored, and over one ten times as long.

The long streams are links to EuroSAT's shards. Their embeddings are those of the real images, with noise added.
"""

import contextlib
import json
import sys
import time
from pathlib import Path

import numpy as np
import psutil
import pyarrow as pa

from benchmarks.scale.growth import repeated
from benchmarks.scale.store import running
from sst_ray import storage
from sst_ray.data import large
from sst_ray.data.embedding_index import EmbeddingIndex
from sst_ray.data.sources.source import list_source
from sst_ray.tasks.targets import matrix, matrix_column, with_columns

_NOISE = 0.5  # of each dimension's standard deviation


def measure(data: Path, scratch: Path, share: float) -> list[list[str]]:
    def train(stream: Path, out: Path) -> tuple[float, int, dict]:
        command = [sys.executable, "-m", "sst_ray", "train", "--labeled", data / "eurosat/labeled-0", "--out", out]
        command += ["--unlabeled", stream, "--index", scratch / "index", "--time", "3h"]
        start, peak = time.time(), 0
        with running(*command, "--set=auto.student=none", "--set=auto.teacher_size=56", stdout=sys.stderr) as driver:
            while driver.poll() is None:
                with contextlib.suppress(psutil.Error):
                    peak = max(peak, psutil.Process(driver.pid).memory_info().rss)
                time.sleep(0.2)
        return time.time() - start, peak, json.loads((out / "summary.json").read_text())

    train(data / "eurosat/unlabeled", scratch / "real")
    folder = max((scratch / "index/embeddings").glob("*/*/"), key=lambda each: len(list(each.iterdir())))
    index, random = EmbeddingIndex(str(folder)), np.random.default_rng(0)
    real = pa.concat_tables(storage.read_table(index.url(file)) for file in index.files())
    deviations = _NOISE * matrix(real, "embedding").astype(np.float32).std(0)
    noise = (random.standard_normal((4096, len(deviations)), np.float32) * deviations).astype(np.float16)
    lines = [["Embeddings", "Whole command", "Of which the refit", "Peak memory of the driver"]]
    for images in (round(100_000 * share), round(1_000_000 * share)):
        stream = repeated(data / "eurosat/unlabeled", scratch / f"stream-{images}", images)
        for rows in large.parts(list_source(str(stream), str(scratch / "index")).rows, 1000):
            drawn = real.take(random.integers(len(real), size=len(rows)))
            embeddings = matrix(drawn, "embedding") + noise[random.integers(len(noise), size=len(rows))]
            index.add(with_columns(rows, signature=drawn["signature"], embedding=matrix_column(embeddings)))
        seconds, peak, summary = train(stream, scratch / str(images))
        stages = {stage["name"]: stage for stage in summary["stages"]}
        assert summary["status"] == "done" and stages["round-1/label"]["reused"]
        refit = stages["round-1/refit"]
        lines.append([f"{refit['images']:,}", f"{seconds:.0f} s", f"{refit['seconds']:.0f} s", f"{peak / 1e6:,.0f} MB"])
    return lines
