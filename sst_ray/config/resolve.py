"""Preset, then settings file, then flags, then --set: each overrides the one before."""

import difflib
import os
import re
import reprlib
from collections.abc import Callable, Iterable, Mapping
from functools import reduce
from typing import Any, TypeVar

import pydantic
import yaml

from sst_ray import storage
from sst_ray.config.continual import ContinualSettings
from sst_ray.config.distill import DistillSettings
from sst_ray.config.presets import CONTINUAL_PRESETS, train_preset
from sst_ray.config.run import Backend, RunSettings
from sst_ray.config.schedule import Strict
from sst_ray.config.strict_yaml import load_yaml
from sst_ray.config.train import ROUND_KEYS, TrainSettings
from sst_ray.data.options import ReadOptions
from sst_ray.errors import InputError
from sst_ray.stores.addresses import without_secrets

S = TypeVar("S", bound=Strict)
Assignments = Iterable[str] | Mapping[str, Any]
_SHORT = reprlib.Repr()
_SHORT.maxstring, _SHORT.maxlevel = 200, 2


def gather(flags: Mapping[str, Any], config: str | os.PathLike[str] | None, assignments: Assignments) -> dict[str, Any]:
    """The settings file, the flags and --set as one tree, not yet validated."""
    given = merge(read_settings(config) if config else {}, {key: v for key, v in flags.items() if v is not None})
    return assign(given, assignments)


def assign(given: dict[str, Any], assignments: Assignments) -> dict[str, Any]:
    pairs = list(assignments.items() if isinstance(assignments, Mapping) else map(_parse_assignment, assignments))
    for path, value in pairs:
        given = _assign(given, path.split("."), value, path)
    for path, value in pairs:
        if not _holds(given, path.split("."), value):
            raise InputError(f"--set {path} is undone by a later --set. Give it once, and several values as [a, b].")
    return given


def train_settings(given: dict[str, Any]) -> TrainSettings:
    explicit = sorted(ROUND_KEYS & given.keys())
    preset = str(given.get("preset", "soft" if explicit else "auto"))
    if preset == "auto" and explicit:
        raise InputError(f"The auto preset plans its own rounds, so `{explicit[0]}` has no effect. Use --preset soft.")
    values = merge({**train_preset(str(given.get("task")), preset), "preset": preset}, given)
    if isinstance(values.get("rounds"), list):
        values["rounds"] = [inherit_schedules(entry, values) for entry in values["rounds"]]
    return validated(TrainSettings, values)


def continual_settings(given: dict[str, Any]) -> ContinualSettings:
    return validated(ContinualSettings, merge(CONTINUAL_PRESETS.get(str(given.get("preset", "auto")), {}), given))


SETTINGS_OF: dict[str, Callable[[dict[str, Any]], RunSettings]] = {
    "train": train_settings,
    "distill": lambda given: validated(DistillSettings, given),
    "continual": continual_settings,
}


class _OfOtherCommands(Strict):
    read: ReadOptions = ReadOptions()
    backend: Backend = "auto"


def command_settings(given: dict[str, Any], *names: str) -> dict[str, Any]:
    """For a command that is not a run. `names` are the settings that it takes, of `read` and `backend`."""
    if others := [key for key in given if key not in names]:
        raise InputError(f"Unknown setting `{others[0]}`. This command's --set takes only {' and '.join(names)}.")
    settings = validated(_OfOtherCommands, given)
    return {name: getattr(settings, name) for name in names}


def validated(kind: type[S], values: dict[str, Any]) -> S:
    try:
        return kind.model_validate(without_secrets(values))
    except pydantic.ValidationError as error:
        raise InputError(" ".join(_explain(problem, kind) for problem in error.errors()[:3])) from error


def as_yaml(settings: RunSettings) -> bytes:
    """A file that --config accepts."""
    content = settings.model_dump(mode="json", exclude={"estimate"})
    for *parents, key in (path.split(".") for path in settings.unused):
        reduce(lambda tree, step: tree.get(step, {}), parents, content).pop(key, None)
    return yaml_bytes(content)


def yaml_bytes(content: dict[str, Any]) -> bytes:
    return yaml.safe_dump(content, sort_keys=False, allow_unicode=True).encode()


def read_settings(location: str | os.PathLike[str]) -> dict[str, Any]:
    try:
        content = load_yaml(storage.read_bytes(storage.absolute(location))) or {}
    except (OSError, yaml.YAMLError) as error:
        raise InputError(
            f"{location} cannot be read as YAML: {_in_one_line(error)}. Correct it or name another file."
        ) from error
    if not isinstance(content, dict):
        raise InputError(f"{location} must hold lines of the form `key: value`.")
    return content


def merge(base: Any, changes: Any) -> Any:
    if not (isinstance(base, dict) and isinstance(changes, dict)):
        return changes
    return {**base, **{key: merge(base.get(key), value) for key, value in changes.items()}}


def inherit_schedules(entry: Any, values: dict[str, Any]) -> Any:
    """A round's schedules change the run's own."""
    return merge({"pretrain": values.get("pretrain", {}), "finetune": values.get("supervised", {})}, entry)


def _parse_assignment(text: str) -> tuple[str, Any]:
    path, equals, value = text.partition("=")
    if not equals:
        raise InputError(f"--set {text} has no value. Write --set key.path=value.")
    try:
        return path.strip(), load_yaml(value)
    except yaml.YAMLError as error:
        raise InputError(
            f"The value of --set {path} is not valid YAML: {_in_one_line(error)}. Check its brackets and quotes."
        ) from error


def _in_one_line(error: Exception) -> str:
    return " ".join(str(error).split())


def _holds(tree: Any, steps: list[str], value: Any) -> bool:
    """Whether all of the value is at that path. There may be more beside it."""
    if steps:
        branches = _branches(tree) or {}
        return steps[0] in branches and _holds(branches[steps[0]], steps[1:], value)
    if (parts := _branches(value)) is not None:
        return _branches(tree) is not None and all(_holds(tree, [step], part) for step, part in parts.items())
    return bool(tree is value or tree == value)


def _branches(tree: Any) -> dict[str, Any] | None:
    pairs = tree.items() if isinstance(tree, dict) else enumerate(tree) if isinstance(tree, list) else None
    return None if pairs is None else {str(step): branch for step, branch in pairs}


def _assign(tree: Any, steps: list[str], value: Any, path: str) -> Any:
    if not steps:
        return merge(tree, value)
    step, rest = steps[0], steps[1:]
    if re.fullmatch(r"[0-9]+", step) and isinstance(tree, list | None):
        entries, at = tree or [], int(step)
        if at > len(entries):
            raise InputError(f"--set {path}: that list has {len(entries)} entries, numbered from 0. Add them in order.")
        return [*entries[:at], _assign((*entries, None)[at], rest, value, path), *entries[at + 1 :]]
    branch = tree if isinstance(tree, dict) else {}
    return {**branch, step: _assign(branch.get(step), rest, value, path)}


def _explain(problem: Mapping[str, Any], kind: type[Strict]) -> str:
    path = ".".join(map(str, problem["loc"]))
    if problem["type"] == "extra_forbidden":
        schema = kind.model_json_schema()
        parts = schema.get("$defs", {}).values() if len(problem["loc"]) > 1 else [schema]
        known = {name for part in parts for name in part.get("properties", ())}
        near = difflib.get_close_matches(str(problem["loc"][-1]), known - {problem["loc"][-1]}, 1)
        return f"Unknown setting `{path}`. " + (f"Did you mean `{near[0]}`?" if near else "See docs/settings.md.")
    if problem["type"] == "missing":
        return f"--{path} is required."
    message = problem["msg"].removeprefix("Value error, ")
    return f"Setting `{path}` = {_SHORT.repr(problem['input'])}: {message}." if path else f"{message}."
