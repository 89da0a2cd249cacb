"""summary.json and skipped.csv: what a run has done so far, and what that cost.

The summary on disk always describes the model in `model/`, so it is the summary that delivers one.
"""

import time
from collections.abc import Iterable
from typing import Any

from sst_ray import storage
from sst_ray.data.rows import Skipped
from sst_ray.models.delivery import DESCRIPTION, WEIGHTS, model_file, replace_model, settle
from sst_ray.reporting.cost import CostTracker
from sst_ray.reporting.tables import csv_bytes
from sst_ray.tasks.registry import scale_of

FORMAT = 1
SUMMARY = "summary.json"
# These entries are about the latest command. All others are about the delivered model.
_OF_THE_COMMAND = {"status", "seconds", "device_hours", "cost_usd", "waited_seconds", "stages", "skipped", "trials"}
_KEPT = "The latest command has not replaced the model, so the figures are those of the one delivered before."


class Summary:
    def __init__(self, run: str, started: float, meter: CostTracker, **content: Any) -> None:
        self.run, self.started, self.meter = run, started, meter
        self.skipped: set[Skipped] = set()
        settle(run)
        self._earlier = storage.read_json(f"{run}/{SUMMARY}") or {}
        self.waited = self._earlier.get("waited_seconds", 0.0)  # for another trial's stage
        self.content: dict[str, Any] = {
            "format": FORMAT,
            "status": "running",
            "model": f"{run}/model",
            "final": None,
            "gain": None,
            "judged_on": None,
            "notes": [],
            "models": [],
            "stages": [],
            **content,
        }
        self._blank = dict(self.content)
        self._inherited = bool(self._earlier.get("final")) and storage.exists(f"{run}/model/{DESCRIPTION}")
        self._describes_another = self._inherited  # whether `content` is not about the model in model/
        self._offered: tuple[str, dict[str, Any]] | None = None
        self._delivered: tuple[str, dict[str, Any]] | None = None  # by this command
        self._attached: dict[str, bytes] = {}

    @property
    def worked(self) -> float:
        """The seconds that the stages so far took, whoever computed them."""
        return float(sum(stage["seconds"] for stage in self.content["stages"]))

    def cost(self, seconds: float) -> float | None:
        return self.meter.cost(seconds)

    def skip(self, entries: Iterable[Iterable[str]]) -> None:
        self.skipped.update(Skipped(*entry) for entry in entries)

    def add_stage(self, name: str, key: str, record: dict[str, Any], reused: bool) -> None:
        self.skip(record.get("skipped", []))
        seconds = round(record["seconds"], 2)
        self.content["stages"].append(
            {
                "name": name,
                "key": key,
                "images": record["images"],
                "skipped": len(record.get("skipped", [])),
                "seconds": seconds,
                "device_seconds": round(seconds * record["workers"], 2),
                "cost_usd": self.cost(seconds),
                "reused": reused,
            }
        )

    def offer(self, folder: str, **changes: Any) -> None:
        """Names the stored model that the next `write(final=...)` describes. `changes` are to its description."""
        self._offered = folder, changes

    def attach(self, name: str, content: Any) -> None:
        """A file about the offered model, which is written when that is delivered. All but bytes are saved as JSON."""
        self._attached[name] = content if isinstance(content, bytes) else storage.json_bytes(content)

    def write(self, **changes: Any) -> dict[str, Any]:
        """`seconds` counts every command that has worked on this run, with the time between stages."""
        self._describes_another |= "final" in changes and self._offered != self._delivered
        self.content.update(changes, skipped=len(self.skipped), waited_seconds=round(self.waited, 2))
        self.content.update(self.meter.account(time.time() - self.started, self._earlier))
        stored = self._stored() if self._describes_another else self.content
        storage.write_bytes(f"{self.run}/skipped.csv", csv_bytes([Skipped._fields, *sorted(self.skipped)]))
        is_done = changes.get("status") == "done"
        if self._offered and (is_done or ("final" in changes and self._may_replace(stored["final"]))):
            self._deliver(*self._offered)
        else:
            storage.write_json(f"{self.run}/{SUMMARY}", stored)
        return self.content

    def _stored(self) -> dict[str, Any]:
        """This command's status, time and cost, with the figures of the model that is in model/."""
        settle(self.run)
        stored = storage.read_json(f"{self.run}/{SUMMARY}") or {}
        account = {key: value for key, value in self.content.items() if key in _OF_THE_COMMAND}
        if not (stored.get("final") and storage.exists(f"{self.run}/model/{DESCRIPTION}")):
            return self._blank | account
        return stored | account | {"notes": [*self.content["notes"], _KEPT]}

    def _may_replace(self, delivered: dict[str, Any] | None) -> bool:
        """Before a command ends, an earlier command's model gives way only to a better one, or to one for new labels.

        Their scores can be compared once this command has come to that very model, and has scored it itself.
        """
        final = self.content["final"]
        if not (self._inherited and delivered) or final["key"] == delivered["key"]:
            return True
        if delivered.get("labels") not in (None, final.get("labels")) and final["name"].startswith("round-"):
            return True  # it has the labels as they are now, and the stream too
        if self._delivered is None or final["check"] is None or delivered["check"] is None:
            return False
        return bool(scale_of(self.content["metric"]).sign * (final["check"] - delivered["check"]) > 0)

    def _deliver(self, folder: str, changes: dict[str, Any]) -> None:
        files = {**self._attached, SUMMARY: storage.json_bytes(self.content)}
        if self._delivered == self._offered:
            for name, content in files.items():
                storage.write_bytes(f"{self.run}/{name}", content)
        else:
            self._delivered = None  # if this fails, only the folder can tell which model it holds
            description = storage.read_json(model_file(folder, DESCRIPTION)) | changes
            replace_model(
                self.run, storage.read_bytes(model_file(folder, WEIGHTS)), storage.json_bytes(description), files
            )
        self._delivered, self._describes_another, self._attached = self._offered, False, {}
