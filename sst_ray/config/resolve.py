"""Preset, then settings file, then flags, then --set: each overrides the one before."""

import difflib
import re
from collections.abc import Iterable, Mapping
from typing import Any, TypeVar

import pydantic
import yaml

from sst_ray import storage
from sst_ray.config.presets import PRESETS
from sst_ray.config.schedule import Augment, Schedule, Strict
from sst_ray.config.train import Auto, Round, TrainSettings
from sst_ray.data.options import ReadOptions
from sst_ray.errors import InputError

S = TypeVar("S", bound=Strict)
_ROUND_KEYS = {"baseline_model", "supervised", "pretrain", "rounds", "pseudo_labels", "crop"}


def resolve(
    flags: Mapping[str, Any], config: str | None, assignments: Iterable[str] | Mapping[str, Any]
) -> TrainSettings:
    given = merge(read_settings(config) if config else {}, {key: v for key, v in flags.items() if v is not None})
    pairs = assignments.items() if isinstance(assignments, Mapping) else map(_parse_assignment, assignments)
    for path, value in pairs:
        given = _assign(given, path.split("."), value, path)

    explicit = sorted(_ROUND_KEYS & given.keys())
    preset = given.setdefault("preset", "soft" if explicit else "auto")
    if preset == "auto" and explicit:
        raise InputError(f"The auto preset plans its own rounds, so `{explicit[0]}` has no effect. Use --preset soft.")
    values = merge(PRESETS.get(str(preset), {}), given)
    if isinstance(values.get("rounds"), list):
        values["rounds"] = [inherit_schedules(entry, values) for entry in values["rounds"]]
    return _validated(TrainSettings, values)


def read_options(assignments: Iterable[str]) -> ReadOptions:
    """The `data.*` settings of commands that take no others."""
    given: dict[str, Any] = {}
    for path, value in map(_parse_assignment, assignments):
        given = _assign(given, path.split("."), value, path)
    return _validated(_DataOnly, given).data


class _DataOnly(Strict):
    data: ReadOptions = ReadOptions()


def _validated(kind: type[S], values: dict[str, Any]) -> S:
    try:
        return kind.model_validate(values)
    except pydantic.ValidationError as error:
        raise InputError(" ".join(map(_explain, error.errors()[:3]))) from error


def as_yaml(settings: TrainSettings) -> str:
    """A file that --config accepts."""
    unused = _ROUND_KEYS if settings.preset == "auto" else {"auto"}
    return yaml.safe_dump(settings.model_dump(mode="json", exclude=unused), sort_keys=False, allow_unicode=True)


def read_settings(location: str) -> dict[str, Any]:
    try:
        content = yaml.safe_load(storage.read_bytes(storage.absolute(location))) or {}
    except (OSError, yaml.YAMLError) as error:
        raise InputError(f"{location} cannot be read as YAML: {' '.join(str(error).split())}") from error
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
        return path.strip(), yaml.safe_load(value)
    except yaml.YAMLError as error:
        raise InputError(f"The value in --set {text} is not valid YAML. Check its brackets and quotes.") from error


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


def _explain(problem: Mapping[str, Any]) -> str:
    path = ".".join(map(str, problem["loc"]))
    if problem["type"] == "extra_forbidden":
        known = {
            name for kind in (TrainSettings, Round, Schedule, Augment, Auto, ReadOptions) for name in kind.model_fields
        }
        near = difflib.get_close_matches(str(problem["loc"][-1]), known - {problem["loc"][-1]}, 1)
        return f"Unknown setting `{path}`. " + (f"Did you mean `{near[0]}`?" if near else "See docs/settings.md.")
    if problem["type"] == "missing":
        return f"--{path} is required."
    message = problem["msg"].removeprefix("Value error, ")
    return f"Setting `{path}` = {problem['input']!r}: {message}." if path else f"{message}."
