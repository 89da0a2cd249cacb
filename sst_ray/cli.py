"""The `sst-ray` command. Each command imports what it needs, so that `--help` is quick."""

import argparse
import contextlib
import gc
import json
import signal
import sys
import time
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NoReturn

import sst_ray
from sst_ray.errors import InputError, RunError, StorageError
from sst_ray.redaction import redacted
from sst_ray.tasks.registry import TASKS

_SKIPPED_SHOWN = 10
_AddArgument = Callable[..., object]


def entry() -> None:
    status = main()
    gc.freeze()  # or the interpreter spends seconds collecting torch's objects on its way out
    sys.exit(status)


def main(arguments: list[str] | None = None) -> int:
    started = time.time()
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        options = vars(_parser().parse_args(arguments))
        command: Callable[..., None] = options.pop("command")
        if getattr(command, "func", None) is _run:
            options["started"] = started
        command(**options)
    except StorageError as error:
        print(f"sst-ray: stopped, as {error}. Once that is mended, the same command resumes a run.", file=sys.stderr)
        return 1
    except (InputError, RunError) as error:
        print(f"sst-ray: {error}", file=sys.stderr)
        return 2 if isinstance(error, InputError) else 1
    except KeyboardInterrupt:
        print("sst-ray: interrupted. The same command resumes a run.", file=sys.stderr)
        return 130
    return 0


@contextlib.contextmanager
def _without_garbage_collection() -> Iterator[None]:
    """Around imports of torch, whose many objects the collector would search again and again."""
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()


def _run(name: str, **options: Any) -> None:
    result = getattr(sst_ray, name)(**options)
    from sst_ray.reporting import comparison, words
    from sst_ray.reporting.stream_use import unused_stream_lines

    if result["status"] == "estimate":
        lines = comparison.of_estimate(result)
    else:
        table = comparison.of_summary(result).lines() if name == "sweep" else []
        lines = [*table, *unused_stream_lines(result), *words.verdict(result)]
    print("\n".join(lines))


def _smoke(set: list[str], **options: Any) -> None:
    from sst_ray.api.smoke import describe, smoke

    print(describe(smoke(**_settings(set, "backend"), **options)))


def _predict(set: list[str], **options: Any) -> None:
    with _without_garbage_collection():
        from sst_ray.api.predict import predict

    result = predict(**_settings(set, "read", "backend"), **options)
    _list_skipped(result["skipped"])
    print(f"{result['images']:,} predictions: {result['out']}")


def _eval(set: list[str], as_json: bool, **options: Any) -> None:
    with _without_garbage_collection():
        from sst_ray.api.predict import evaluate
        from sst_ray.reporting.words import figure

    result = evaluate(**_settings(set, "read", "backend"), **options)
    _list_skipped(result["skipped"])
    scale = next(task.scale for task in TASKS.values() if task.scale.key in result)
    print(json.dumps(result) if as_json else f"{scale.title} {figure(result, scale)} on {result['images']:,} images")


def _check(source: str, set: list[str], as_json: bool, whole: bool) -> None:
    from sst_ray.api.check import check, describe

    read = _settings(set, "read")["read"]
    result = check(source, **read.model_dump(exclude_unset=True), **({"seconds": None} if whole else {}))
    print(json.dumps(result) if as_json else describe(result))


def _pack(set: list[str], **options: Any) -> None:
    from sst_ray.api.pack import pack

    result = pack(read=_settings(set, "read", "backend")["read"], **options)  # on CPUs, any backend does the same
    _list_skipped(result["skipped"])
    print(f"{result['images']:,} images in {result['shards']:,} shards: {result['out']}")


def _report(runs: list[str], **options: Any) -> None:
    from sst_ray.api.report import report

    print(report(*runs, **options))


def _export(**options: Any) -> None:
    from sst_ray.api.export import export

    print(export(**options))


def _settings(assignments: list[str], *names: str) -> dict[str, Any]:
    from sst_ray.config.resolve import assign, command_settings

    return command_settings(assign({}, assignments), *names)


def _list_skipped(skipped: list[dict[str, str]]) -> None:
    for entry in skipped[:_SKIPPED_SHOWN]:
        print(f"skipped {entry['key']}: {entry['cause']}", file=sys.stderr)
    if more := len(skipped[_SKIPPED_SHOWN:]):
        print(f"and {more:,} more; `sst-ray check --all --json` lists them all", file=sys.stderr)


def _names(text: str) -> list[str]:
    return [name.strip() for name in text.split(",")]


def _positive(text: str) -> int:
    if not text.isdecimal() or not int(text):
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number above 0")
    return int(text)


class _OneValue(argparse.Action):
    """In place of argparse's default, which keeps the last of a flag's values and drops the others."""

    earlier: tuple[argparse.Namespace, Any] | None = None

    def __call__(self, _: Any, namespace: argparse.Namespace, value: Any, flag: str | None = None) -> None:
        if self.earlier and self.earlier[0] is namespace and self.earlier[1] != value:
            raise InputError(f"{flag} takes one value, but is given both {self.earlier[1]} and {value}. Give it once.")
        self.earlier = namespace, value
        setattr(namespace, self.dest, value)


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        super().error(redacted(message))  # it quotes the arguments, which may be URLs with secrets


def _parser() -> argparse.ArgumentParser:
    parser = _Parser(
        prog="sst-ray", description="The best image model that a few labels, many unlabelled images and a budget buy."
    )
    commands = parser.add_subparsers(required=True, metavar="COMMAND")

    def command(name: str, action: Callable[..., None], summary: str) -> _AddArgument:
        sub = commands.add_parser(name, help=summary, description=summary, allow_abbrev=False)
        sub.register("action", None, _OneValue)
        sub.set_defaults(command=action)
        return sub.add_argument

    def add_set(add: _AddArgument) -> None:
        add("--set", action="append", default=[], metavar="KEY.PATH=VALUE", help="any setting; may be repeated")

    def add_overwrite(add: _AddArgument) -> None:
        add("--overwrite", action="store_true", help="also replace files that were edited, or not written by sst-ray")

    def add_cluster(add: _AddArgument, workers: str) -> None:
        add("--workers", type=_positive, metavar="N", help=workers)
        add("--address", metavar="RAY_ADDRESS", help="the cluster to join")

    def add_model_and_source(add: _AddArgument) -> None:
        add("model", metavar="MODEL", help="a run folder, or the model/ folder in one")
        add("source", metavar="SRC", help="a path, URL, glob or brace range")
        add_cluster(add, "run on Ray Data with this many model actors")
        add("--tile", action="store_true", help="pixel tasks: cover large images with tiles instead of shrinking them")
        add_set(add)

    def add_run(add: _AddArgument, workers: str) -> None:
        add("--out", metavar="RUN", help="the run folder: a path or URL")
        add("--time", metavar="90s|10m|12h", help="wall-clock budget for the whole command")
        add("--max-cost", type=float, metavar="USD", help="budget in dollars; needs --price")
        add("--price", type=float, metavar="USD_PER_HOUR", help="the price of the whole cluster")
        add("--seed", type=int, metavar="N")
        add("--config", metavar="FILE.yaml", help="settings; flags override them")
        add_set(add)
        add_cluster(add, workers)
        add("--dry-run", action="store_true", help="only estimate each stage's time, cost, memory and storage")

    def add_training(add: _AddArgument) -> None:
        add("--init", help="pretrained, scratch, a MODEL or a .safetensors file")
        add("--model", metavar="NAME", help="the timm architecture to deliver")
        add("--size", type=_positive, metavar="PX", help="its input size")
        add("--index", metavar="DIR", help="a folder of shard indexes and embeddings to share (default: in the run)")
        add_run(add, "training workers (default: one per GPU, or else one per node)")
        add("--inline", action="store_true", default=None, help="run in this process, without Ray")

    add = command("demo", partial(_run, "demo"), "Run a small job on Ray, on images that need no download.")
    add("--out", default="runs/demo", metavar="RUN", help="the run folder (default: %(default)s)")

    add = command("smoke", _smoke, "Prove a new cluster's storage, devices and collectives, in about two minutes.")
    add("--out", required=True, metavar="DIR", help="a path or URL that all nodes reach; it is left as it was")
    add_set(add)
    add_cluster(add, "training workers (default: one per GPU, or else one per node)")

    add = command("train", partial(_run, "train"), "Train on labelled and unlabelled images. The same command resumes.")
    add("--labeled", action="append", metavar="SRC", help="labelled images: a path, URL or glob; may be repeated")
    add("--unlabeled", action="append", metavar="SRC", help="the stream; repeat it for several sources, in order")
    add("--val", metavar="SRC", help="labelled images that choose the model")
    add("--test", metavar="SRC", help="labelled images that only score it")
    add("--shots", type=_positive, metavar="N", help="use N labels of each class")
    add("--task", help=f"one of {', '.join(TASKS)} (default: classify)")
    add("--ignore-label", action="append", metavar="N", help="a mask value, or #rrggbb, that is no class")
    add("--classes", type=_names, metavar="a,b,...", help="segment: the name of each mask value, from 0 up")
    add("--preset", help="auto (default), soft, paper or fixmatch")
    add_training(add)

    add = command("distill", partial(_run, "distill"), "Teach a small, fast network from a finished run.")
    add("run", metavar="RUN", help="the teacher's run folder")
    add("--unlabeled", action="append", metavar="SRC", help="the images to teach on (default: those of that run)")
    add("--labeled", action="append", metavar="SRC", help="that run's labelled images, if they have moved")
    add("--val", metavar="SRC", help="labelled images that choose the model (default: those of that run)")
    add("--test", metavar="SRC", help="labelled images that only score it (default: those of that run)")
    add_training(add)

    add = command("continual", partial(_run, "continual"), "Learn a backbone task by task, without the old images.")
    add("--task", action="append", metavar="SRC", help="unlabelled images; repeat it for each task, in order")
    add("--data", metavar="SRC", help="or labelled images, to be cut into tasks by class")
    add("--split-classes", type=_positive, metavar="N", help="the number of those tasks")
    add("--probe-train", metavar="SRC", help="labelled images that a probe learns from after each task")
    add("--probe-val", metavar="SRC", help="labelled images on which the probe stops training")
    add("--probe-test", metavar="SRC", help="labelled images that score it")
    add("--objective", help="barlow (default), simclr or simsiam")
    add("--method", help="pfr (default), ft, fd, ewc, cassle, cj or joint")
    add("--strength", type=float, metavar="X", help="the regularizer's weight")
    add("--preset", help="auto (default) or paper")
    add_training(add)

    add = command("sweep", partial(_run, "sweep"), "Try settings on Ray Tune. The same command resumes.")
    add("sweep", metavar="SWEEP.yaml", help="the command, its settings, and the space to search")
    add_run(add, "training workers of each trial (default: 1)")

    add = command("predict", _predict, "Write a label and a score, a mask or a normal map for each image.")
    add_model_and_source(add)
    add("--out", required=True, metavar="FILE.csv|FILE.parquet|DIR")
    add("--precision", help="fp32, bf16 or fp16 (default: the fastest that gives the same labels)")
    add_overwrite(add)

    add = command("eval", _eval, "Score a model on labelled images.")
    add_model_and_source(add)
    add("--probe-train", metavar="SRC", help="score a linear probe, fitted to these; MODEL may then be a timm name")
    add("--json", dest="as_json", action="store_true")

    add = command("check", _check, "Say what a source holds, and what is wrong with it.")
    add("source", metavar="SRC", help="a path, URL, glob or brace range")
    add("--all", dest="whole", action="store_true", help="decode every image, however long that takes")
    add("--json", dest="as_json", action="store_true")
    add_set(add)

    add = command("pack", _pack, "Write a source as shuffled, resized, indexed shards. The same command resumes.")
    add("source", metavar="SRC", help="a path, URL, glob or brace range")
    add("--out", required=True, metavar="DIR")
    add("--size", type=_positive, default=256, metavar="PX", help="the longest short side (default: %(default)s)")
    add("--address", metavar="RAY_ADDRESS", help="the cluster to join")
    add_set(add)

    add = command("report", _report, "Rebuild a run's report.html and print its table, or compare several runs.")
    add("runs", nargs="+", metavar="RUN", help="a run folder; it may be unfinished")
    add("--out", metavar="FILE.html", help="also write a page that compares the runs")
    add_overwrite(add)

    add = command("export", _export, "Write a model as one file that needs no sst-ray.")
    add("model", metavar="MODEL", help="a run folder, or the model/ folder in one")
    add("--format", required=True, choices=["onnx", "timm"])
    add("--out", required=True, metavar="FILE", help="a .onnx or .safetensors file")
    add_overwrite(add)
    return parser
