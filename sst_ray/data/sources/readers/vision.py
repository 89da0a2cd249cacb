"""torchvision's data sets by name: torchvision://Flowers102?split=train.

Each machine that reads one goes through it once and keeps the encoded images, so that later reads need no torch.
"""

import contextlib
import inspect
import io
import json
import numbers
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any
from urllib.parse import parse_qsl, urlencode

import pyarrow as pa

from sst_ray import storage
from sst_ray.data.fetching import scratch
from sst_ray.data.options import Role
from sst_ray.data.rows import Listing, make_rows, values
from sst_ray.data.sources.files import find_files
from sst_ray.errors import InputError

PREFIX = "torchvision://"
_SPLIT_ARGUMENTS = ("split", "image_set", "train")
_TRAINING = ("train", "trainval", "train-standard")
_SPLITS = {"val": ("val", "valid"), "test": ("test", "val"), "unlabeled": ("unlabeled", *_TRAINING)}
_READS_UNCHECKED_PICKLES = ("LSUN", "LSUNClass", "PhotoTour")


def index(source: str, role: Role | None) -> Listing:
    name, arguments = _parse(source)
    if "root" in arguments:
        arguments["root"] = storage.absolute(arguments["root"])
    if _can_choose_split(name, arguments):
        split = _first_split(name, arguments, _SPLITS.get(role or "", _TRAINING))
        if split is None:
            raise InputError(f"{source} has no usual split for {role or 'training'}. Name one by adding ?split=NAME.")
        arguments["split"] = split
    elif role in ("val", "test") and not _split_argument(name) and "root" not in arguments:
        raise InputError(f"{source} has no splits, so it holds no {role} images of its own. Give another source.")
    url = f"{PREFIX}{name}?{urlencode(sorted(arguments.items()))}"
    stamp = "torchvision"
    if "root" in arguments and not _is_true(arguments.get("download", "")):
        stamp = storage.digest([(file.name, file.size) for file in find_files(arguments["root"])])
    labels = json.loads(next(iter(scratch.read_packed(_copy(url, stamp), [-1]))))
    rows = make_rows(
        [f"{name}/{arguments.get('split', 'all')}/{number}" for number in range(len(labels))],
        source=source,
        label=labels,
        container="torchvision",
        file=url,
        offset=list(range(len(labels))),
        size=0,
        stamp=stamp,
    )
    return Listing(f"torchvision's {name}", rows)


def has_split(source: str, role: Role) -> bool:
    name, arguments = _parse(source)
    own = {"val": _SPLITS["val"], "test": ("test",), "unlabeled": ("unlabeled",), "labeled": _TRAINING}[role]
    return _can_choose_split(name, arguments) and _first_split(name, arguments, own) is not None


def fetch(url: str, rows: pa.Table) -> Iterator[tuple[int, bytes | None]]:
    return enumerate(scratch.read_packed(_copy(url, rows["stamp"][0].as_py()), values(rows["offset"])))


def _parse(source: str) -> tuple[str, dict[str, str]]:
    name, _, query = source.removeprefix(PREFIX).partition("?")
    return name, dict(parse_qsl(query.replace("+", "%2B")))


def _class(name: str) -> Any:
    from torchvision import datasets

    found = getattr(datasets, name, None) if name in datasets.__all__ else None
    if not inspect.isclass(found):
        raise InputError(f"torchvision has no data set {name}. Give a class of torchvision.datasets, such as DTD.")
    if name in _READS_UNCHECKED_PICKLES:
        raise InputError(f"{PREFIX}{name} would load pickles, which can run code. Export its images to folders.")
    return found


def _split_argument(name: str) -> str | None:
    parameters = inspect.signature(_class(name)).parameters
    return next((argument for argument in _SPLIT_ARGUMENTS if argument in parameters), None)


def _can_choose_split(name: str, arguments: dict[str, str]) -> bool:
    return _split_argument(name) is not None and not set(arguments) & set(_SPLIT_ARGUMENTS)


def _first_split(name: str, arguments: dict[str, str], splits: tuple[str, ...]) -> str | None:
    """torchvision checks the name of a split before it looks for files, so an empty folder is enough to ask."""
    for split in splits:
        try:
            _construct(name, {**arguments, "split": split, "root": str(scratch.home() / "empty"), "download": "false"})
        except ValueError:
            continue
        except (RuntimeError, OSError, TypeError):
            pass
        return split
    return None


def _construct(name: str, arguments: dict[str, str]) -> Any:
    parameters = inspect.signature(_class(name)).parameters
    given: dict[str, Any] = {"root": str(scratch.home() / "torchvision"), "download": str("root" not in arguments)}
    given |= arguments
    if "download" not in parameters:
        del given["download"]
    if "split" in given and (argument := _split_argument(name)):
        split = given.pop("split")
        if argument == "train" and split not in ("train", "test"):
            raise ValueError("its splits are train and test")
        given[argument] = str(split == "train") if argument == "train" else split
    for key in given.keys() & parameters.keys():
        if isinstance(default := parameters[key].default, int):
            given[key] = _is_true(given[key]) if isinstance(default, bool) else int(given[key])
    if "loader" in parameters:
        given["loader"] = lambda path: Path(path).read_bytes()  # the files as they are, for our own decoder
    with contextlib.redirect_stdout(sys.stderr):
        return _class(name)(**given)


def _is_true(text: str) -> bool:
    return text.lower() in ("true", "1", "yes")


def _copy(url: str, stamp: str) -> str:
    return scratch.copy([url, stamp], lambda: scratch.packed(_items(url)))


def _items(url: str) -> Iterator[bytes]:
    """Each encoded image, and last the labels."""
    labels: list[str | None] = []
    try:
        name, query = url.removeprefix(PREFIX).split("?", 1)
        dataset = _construct(name, dict(parse_qsl(query)))
        classes = getattr(dataset, "classes", None)
        for number in range(len(dataset)):
            image, target = dataset[number]
            if isinstance(target, numbers.Integral) and int(target) >= 0:
                label = classes[target] if classes else target
                labels.append(", ".join(label) if isinstance(label, tuple) else str(label))
            else:
                labels.append(None)
            if not isinstance(image, bytes):
                image.save(encoded := io.BytesIO(), "PNG", compress_level=1)
                image = encoded.getvalue()
            yield image
    except (RuntimeError, OSError, ValueError, TypeError, ImportError) as error:
        raise InputError(
            f"{url} cannot be opened: {str(error).rstrip('.')}. "
            "Check its arguments, or add root=FOLDER for a copy that you have downloaded."
        ) from error
    yield json.dumps(labels).encode()
