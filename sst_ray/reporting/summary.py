"""summary.json and skipped.csv: what a run has done so far, and what that cost."""

import time
from collections.abc import Iterable
from typing import Any

from sst_ray import storage
from sst_ray.data.rows import Skipped
from sst_ray.reporting.meter import Meter
from sst_ray.reporting.tables import csv_bytes

FORMAT = 1


class Summary:
    def __init__(self, run: str, started: float, meter: Meter, **content: Any) -> None:
        self.run, self.started, self.meter = run, started, meter
        self.skipped: set[Skipped] = set()
        self._earlier = storage.read_json(f"{run}/summary.json") or {}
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
                "seconds": seconds,
                "device_seconds": round(seconds * record["workers"], 2),
                "cost_usd": self.cost(seconds),
                "reused": reused,
            }
        )

    def write(self, **changes: Any) -> dict[str, Any]:
        """`seconds` counts every command that has worked on this run, with the time between stages."""
        self.content.update(changes, skipped=len(self.skipped), waited_seconds=round(self.waited, 2))
        self.content.update(self.meter.account(time.time() - self.started, self._earlier))
        storage.write_bytes(f"{self.run}/skipped.csv", csv_bytes([Skipped._fields, *sorted(self.skipped)]))
        storage.write_json(f"{self.run}/summary.json", self.content)
        return self.content
