"""Prints sst-ray's speed as ratios to stock Ray, plain PyTorch and the model alone, on this machine's CPU."""

import argparse
import contextlib
import os
import sys
import tempfile
from pathlib import Path

from benchmarks.speed.workloads import ROWS, Workload
from sst_ray.runtime.environment import configure_ray

_ROOT = Path(__file__).resolve().parents[2]
_COMMANDS = ["8-bits", "one-image", "many-files", "fixed-cost"]


def main() -> None:
    options = _options()
    # Ray reads these when it is imported, and its workers import this package.
    os.environ.pop("RAY_ADDRESS", None)
    configure_ray(None)
    os.environ["CUDA_VISIBLE_DEVICES"] = ""
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [str(_ROOT), os.environ.get("PYTHONPATH")]))
    from benchmarks.speed import contest, table
    from sst_ray import devices

    if devices.best_device().type != "cpu":
        raise SystemExit("sst-ray would use this machine's accelerator and the peers its CPU. Use another machine.")
    data, rows = options.data.resolve(), [row for row in ROWS if row in options.rows]
    print(table.hardware() + " A smoke run: the figures mean nothing." * options.smoke, flush=True)
    with tempfile.TemporaryDirectory() as scratch:
        if rows:
            with contextlib.redirect_stdout(sys.stderr):  # Ray prints its warnings
                results = contest.measure_rows(rows, data, Path(scratch), options.repeats, options.smoke)
            print(f"\n{table.rate_tables(results)}", flush=True)
        if set(_COMMANDS) & set(options.rows):
            print(f"\n{_commands(options, data, Path(scratch))}")


def _commands(options: argparse.Namespace, data: Path, scratch: Path) -> str:
    from benchmarks.speed import table, trained, whole_commands

    tiles, rows, notes = Workload.named("label-64", scratch, os.cpu_count(), options.smoke), [], []
    tiles.write_files(data)
    if "8-bits" in options.rows:
        notes.append(trained.cost_of_8_bits(data, scratch))
    if "one-image" in options.rows:
        extra = whole_commands.one_image(trained.eurosat_model(data, scratch), tiles, scratch, options.repeats)
        rows.append(("`predict` on one image, over importing torch and timm", extra, "s", 1))
    if "many-files" in options.rows:
        count = whole_commands.MANY_FILES // (100 if options.smoke else 1)
        took = whole_commands.many_files(trained.eurosat_model(data, scratch), tiles, scratch, count)
        title = f"`predict --workers 1` on {count:,} files, in {took['ours']:.0f} s"
        rows.append((title, [took["stock"] / took["ours"]], "times stock Ray", 3))
    if "fixed-cost" in options.rows:
        costs = whole_commands.fixed_costs(data, scratch, options.repeats)
        rows += [("A round on Ray", costs["one"], "s", 30), ("Each further round", costs["further"], "s", 20)]
    return "\n\n".join([table.command_table(rows), *notes])


def _options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.speed", description=__doc__)
    add, rows = parser.add_argument, [*ROWS, *_COMMANDS]
    add("--data", type=Path, default=_ROOT.parent / "shared/data", help="holds eurosat/ and imagenet-photos/")
    add("--rows", nargs="+", choices=rows, default=rows, metavar="ROW", help=f"any of {', '.join(rows)}")
    add("--repeats", type=int, metavar="N", help="passes of each contender (default: 3, or 1 with --smoke)")
    add("--smoke", action="store_true", help="a few images only, to see that everything runs")
    options = parser.parse_args()
    if options.repeats is None:
        options.repeats = 1 if options.smoke else 3
    if options.repeats < 1:
        parser.error("--repeats must be at least 1")
    return options


if __name__ == "__main__":
    main()
