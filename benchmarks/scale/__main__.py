"""Prints what long streams and object storage cost."""

import argparse
import tempfile
from pathlib import Path

from benchmarks.scale import growth, indexing, latency, planning, refit, sizing
from benchmarks.speed.markdown import markdown

ROWS = {
    "planning": planning,
    "growth": growth,
    "refit": refit,
    "latency": latency,
    "indexing": indexing,
    "sizing": sizing,
}


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.scale", description=__doc__)
    parser.add_argument("--data", type=Path, default=Path(__file__).resolve().parents[3] / "shared/data")
    parser.add_argument("--rows", nargs="+", choices=ROWS, default=list(ROWS))
    parser.add_argument("--share", type=float, default=1, help="of the usual number of images, for a quick try")
    options = parser.parse_args()
    for name in options.rows:
        with tempfile.TemporaryDirectory() as scratch:
            print(markdown(ROWS[name].measure(options.data.resolve(), Path(scratch), options.share)) + "\n", flush=True)


if __name__ == "__main__":
    main()
