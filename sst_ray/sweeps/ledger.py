"""What a sweep's trials have come to, and which is the best."""

from collections import defaultdict
from dataclasses import dataclass, field
from statistics import fmean
from typing import Any

from sst_ray import storage
from sst_ray.config.resolve import read_settings, yaml_bytes
from sst_ray.config.sweep import Point
from sst_ray.evaluation.metrics import after_choosing
from sst_ray.evaluation.scales import SCALES
from sst_ray.reporting.summary import Summary
from sst_ray.reporting.tables import csv_bytes
from sst_ray.reporting.words import setting
from sst_ray.sweeps.trial import RESULT

_BEST = "best.yaml"
_OF_THE_MODEL = ("baseline", "start", "final", "gain", "judged_on", "stream", "has_stream", "class_mix")
_OF_THE_PLACE = ("out", "inline", "address")


@dataclass
class Ledger:
    summary: Summary
    slots: int = 1  # a trial holds this share of the cluster
    trials: dict[str, dict[str, Any]] = field(default_factory=dict)
    _stages: dict[str, dict[str, Any]] = field(default_factory=dict)
    _offered: str | None = None
    _final: dict[str, Any] | None = None

    def folder(self, name: str) -> str:
        return f"{self.summary.run}/trials/{name}"

    def enter(self, name: str, point: Point, status: str, error: str | None = None) -> dict[str, Any]:
        """`status` and `error` hold unless the trial has written its own."""
        run = storage.read_json(f"{self.folder(name)}/summary.json") or {}
        result = storage.read_json(f"{self.folder(name)}/{RESULT}") or {"status": status, "error": error}
        final = run.get("final") or {}
        seconds = round(max(0, run.get("seconds", 0) - run.get("waited_seconds", 0)), 2)
        alone = round(seconds + result.get("borrowed_seconds", 0), 2)
        for stage in run.get("stages", []):
            if not stage["reused"] or stage["key"] not in self._stages:
                cost = self.summary.cost(stage["seconds"] / self.slots)
                self._stages[stage["key"]] = {**stage, "name": f"{name}/{stage['name']}", "cost_usd": cost}
        self.trials[name] = {
            "name": name,
            "params": point.params,
            "seed": point.seed,
            "status": result["status"],
            "error": result["error"],
            "metrics": final.get("metrics", {}),
            "judged_on": run.get("judged_on"),
            "check": final.get("check"),
            "seconds": seconds,
            "device_hours": run.get("device_hours", 0),
            "cost_usd": self.summary.cost(seconds / self.slots),
            "alone_seconds": alone,
            "alone_cost_usd": self.summary.cost(alone / self.slots),
        }
        return self.trials[name]

    def publish(self, **changes: Any) -> dict[str, Any]:
        out, trials, best = self.summary.run, list(self.trials.values()), self._best()
        if best and best["name"] != self._offered:
            folder = self.folder(best["name"])
            self.summary.offer(f"{folder}/model")
            settings = {key: v for key, v in read_settings(f"{folder}/config.yaml").items() if key not in _OF_THE_PLACE}
            self.summary.attach(_BEST, yaml_bytes(settings))
            run = storage.read_json(f"{folder}/summary.json")
            changes |= {key: run[key] for key in _OF_THE_MODEL if key in run}
            self._offered, self._final = best["name"], run["final"] if run["judged_on"] != "test" else None
        if self._final:  # the images that give its figure also chose it among the trials
            figures = after_choosing(self._final["metrics"], self.summary.content["metric"], len(trials))
            changes["final"] = self._final | {"metrics": figures}
        self._write_table(trials)
        best = best and {**best, "config": f"{out}/{_BEST}"}
        return self.summary.write(trials=trials, best=best, stages=list(self._stages.values()), **changes)

    def _best(self) -> dict[str, Any] | None:
        """By the mean validation score over seeds, among the settings that finished the most of them."""
        sign, groups = SCALES[self.summary.content["metric"]].sign, defaultdict(list)
        for trial in self.trials.values():
            if trial["check"] is not None and trial["status"] in ("done", "stopped"):
                groups[storage.digest(trial["params"])].append(trial)

        def standing(group: list[dict[str, Any]]) -> tuple[int, float]:
            return sum(trial["status"] == "done" for trial in group), sign * fmean(trial["check"] for trial in group)

        group = max(groups.values(), key=standing, default=[])
        best = max(group, key=lambda trial: standing([trial]), default=None)
        return best and {**best, "check": sign * standing(group)[1], "seeds": len(group)}

    def _write_table(self, trials: list[dict[str, Any]]) -> None:
        keys = ("seed", "status", "check", "seconds", "cost_usd", "alone_seconds", "alone_cost_usd", "error")
        rows = [
            {"trial": trial["name"]}
            | {
                key: setting(value) if isinstance(value, list | dict) else value
                for key, value in trial["params"].items()
            }
            | {key: trial[key] for key in keys}
            | {key: value for key, value in trial["metrics"].items() if isinstance(value, float)}
            for trial in trials
        ]
        header = list(dict.fromkeys(key for row in rows for key in row))
        storage.write_bytes(
            f"{self.summary.run}/trials.csv", csv_bytes([header, *(list(map(row.get, header)) for row in rows)])
        )
