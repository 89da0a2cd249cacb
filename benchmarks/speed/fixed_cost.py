"""The wall time of a one-round run that has next to nothing to compute."""

import subprocess
import sys
import time
from pathlib import Path


def one_round_seconds(data: Path, scratch: Path) -> float:
    """The whole process: imports, Ray's start and end, the trainer, the labelling pool and the run folder."""
    sets = {"--labeled": "labeled-0", "--unlabeled": "labeled-1", "--test": "labeled-2"}
    command = [sys.executable, "-m", "sst_ray", "train", "--preset", "soft", "--out", str(scratch / "one-round")]
    command += [word for flag, name in sets.items() for word in (flag, str(data / "eurosat" / name))]
    command += ["--set", "supervised.steps=1", "--set", "pretrain.steps=1"]
    start = time.perf_counter()
    ended = subprocess.run(command, capture_output=True, text=True)
    if ended.returncode:
        raise SystemExit(f"The one-round run failed:\n{ended.stderr}")
    return time.perf_counter() - start
