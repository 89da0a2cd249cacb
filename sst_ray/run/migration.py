"""Opens run folders of earlier formats. A run keeps the defaults that it was started with."""

import posixpath
from typing import Any, TypeVar

from sst_ray import storage
from sst_ray.config.run import RunSettings
from sst_ray.keys import AS_IN_FORMAT_1

S = TypeVar("S", bound=RunSettings)
FORMAT = 2
MARKER = "run.json"  # format 1 has none


def migrated(settings: S, home: str) -> S:
    """The settings, with the defaults of the run or sweep in `home` for those that the user did not give."""
    return settings.but(
        **{key: value for key, value in _defaults(home).items() if key not in settings.model_fields_set}
    )


def mark_format(home: str) -> None:
    if not storage.exists(f"{home}/{MARKER}"):
        storage.write_json(f"{home}/{MARKER}", {"format": FORMAT, "defaults": _defaults(home)})


def began_in_format_1(out: str) -> bool:
    if not (summary := storage.read_json(f"{out}/summary.json")):
        return False
    home = posixpath.join(out.rsplit("/", summary.get("home", ".").count(".."))[0], MARKER)
    return "framing" in (storage.read_json(home) or {"defaults": ["framing"]})["defaults"]


def _defaults(home: str) -> dict[str, Any]:
    if marker := storage.read_json(f"{home}/{MARKER}"):
        return dict(marker["defaults"])
    return AS_IN_FORMAT_1 if storage.exists(f"{home}/config.yaml") else {}
