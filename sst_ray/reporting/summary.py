"""summary.json and skipped.csv: what a run has done so far, and what that cost."""

import time
from collections.abc import Iterable
from typing import Any

from sst_ray import storage
from sst_ray.data.rows import Skipped
from sst_ray.reporting.tables import csv_bytes

FORMAT = 1


class Summary:
    def __init__(self, run: str, started: float, price: float | None) -> None:
        self.run, self.started, self.price = run, started, price
        self.skipped: set[Skipped] = set()
        earlier = storage.read_json(f"{run}/summary.json") or {}
        self._earlier_seconds = earlier.get("seconds", 0.0)
        self.content: dict[str, Any] = {
            "format": FORMAT,
            "command": "train",
            "status": "running",
            "model": f"{run}/model",
            "baseline": None,
            "final": None,
            "gain": None,
            "judged_on": None,
            "notes": [],
            "models": [],
            "stages": [],
        }

    def cost(self, seconds: float) -> float | None:
        return None if self.price is None else round(seconds * self.price / 3600, 6)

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
        seconds = round(self._earlier_seconds + time.time() - self.started, 2)
        self.content.update(changes, seconds=seconds, cost_usd=self.cost(seconds), skipped=len(self.skipped))
        storage.write_bytes(f"{self.run}/skipped.csv", csv_bytes([Skipped._fields, *sorted(self.skipped)]))
        storage.write_json(f"{self.run}/summary.json", self.content)
        return self.content
