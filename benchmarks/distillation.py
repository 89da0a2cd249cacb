"""Accuracy and time in ONNX Runtime of runs that had a --test: `python -m benchmarks.distillation RUN ...`."""

import json
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import onnxruntime

import sst_ray
from benchmarks.speed.markdown import markdown


def milliseconds(run: Path) -> float:
    """The median for one image."""
    with tempfile.TemporaryDirectory() as folder:
        session = onnxruntime.InferenceSession(sst_ray.export(run, "onnx", f"{folder}/model.onnx"))
    side = json.loads((run / "model/model.json").read_text())["read_size"]
    images, times = np.random.default_rng(0).integers(0, 256, (1, side, side, 3), dtype=np.uint8), []
    for _ in range(50):
        start = time.perf_counter()
        session.run(["scores"], {"images": images})
        times.append(time.perf_counter() - start)
    return 1000 * float(np.median(times))


def main() -> None:
    lines = [["Model", "Accuracy", "One image"]]
    for run in map(Path, sys.argv[1:]):
        final = json.loads((run / "summary.json").read_text())["final"]
        name = f"{final['architecture']} at {final['size']} px"
        lines.append([name, f"{final['metrics']['accuracy']:.1%}", f"{milliseconds(run):.1f} ms"])
    print(markdown(lines))


if __name__ == "__main__":
    main()
