"""The table of a sweep's trials, and the choice of the best."""

from collections import defaultdict
from collections.abc import Callable
from functools import cache
from statistics import fmean
from typing import Any

from sst_ray import storage
from sst_ray.config.resolve import read_settings, yaml_bytes
from sst_ray.config.sweep import Point
from sst_ray.evaluation.metrics import after_choosing
from sst_ray.reporting.summary import Summary
from sst_ray.reporting.tables import csv_bytes
from sst_ray.reporting.words import duration, parameters, setting
from sst_ray.tasks.registry import scale_of

RESULT = "trial.json"  # in a trial's folder, how it ended; in a stage's, which trial computed it
FINISHED = ("done", "stopped")
_BEST = "best.yaml"
_OF_THE_MODEL = ("baseline", "start", "final", "gain", "judged_on", "stream", "has_stream", "class_mix")
_OF_THE_PLACE = ("out", "inline", "address")


def figures(run: dict[str, Any]) -> dict[str, Any]:
    """What a trial's own summary says of its latest model, and of its work without the waits for other trials."""
    final = run.get("final") or {}
    return {
        "metrics": final.get("metrics", {}),
        "judged_on": run.get("judged_on"),
        "check": final.get("check"),
        "seconds": round(max(0, run.get("seconds", 0) - run.get("waited_seconds", 0)), 2),
        "device_hours": run.get("device_hours", 0),
    }


class TrialTable:
    def __init__(self, summary: Summary, at_once: int, say: Callable[[str], None]) -> None:
        self.summary, self._at_once, self._say = summary, at_once, say
        self.scale = scale_of(summary.content["metric"])
        self.trials: dict[str, dict[str, Any]] = {}
        self._stages: dict[str, dict[str, Any]] = {}
        self._computed_by = cache(lambda key: storage.read_json(f"{summary.run}/stages/{key}/{RESULT}"))
        self._offered: str | None = None
        self._final: dict[str, Any] | None = None

    def folder(self, name: str) -> str:
        return f"{self.summary.run}/trials/{name}"

    def cost(self, seconds: float) -> float | None:
        """Of a trial's share of the cluster."""
        return self.summary.cost(seconds / self._at_once)

    def enter(self, name: str, point: Point, status: str, error: str | None = None) -> dict[str, Any]:
        """`status` and `error` hold unless the trial has written its own."""
        run = storage.read_json(f"{self.folder(name)}/summary.json") or {}
        result = storage.read_json(f"{self.folder(name)}/{RESULT}") or {"status": status, "error": error}
        trial = {"name": name, **point._asdict(), "status": result["status"], "error": result["error"], **figures(run)}
        alone = trial["seconds"]
        for key, stage in {stage["key"]: stage for stage in run.get("stages", [])}.items():
            is_own = self._computed_by(key) == name
            alone += 0 if is_own else stage["seconds"]
            if is_own or key not in self._stages:
                self._stages[key] = stage | {"name": f"{name}/{stage['name']}", "cost_usd": self.cost(stage["seconds"])}
        trial["cost_usd"] = self.cost(trial["seconds"])
        self.trials[name] = trial | {"alone_seconds": round(alone, 2), "alone_cost_usd": self.cost(alone)}
        return self.trials[name]

    def conclude(self, name: str, point: Point, status: str, error: str | None = None) -> None:
        trial = self.enter(name, point, status, error)
        score, seconds = self.scale.show(trial["check"]), duration(trial["seconds"])
        outcome = f"{trial['status']}, {score} on validation images, {seconds}. {trial['error'] or ''}"
        self._say(f"{name} ({parameters(point.params)}): {outcome.strip()}")
        self.publish()

    def refresh(self, running: str, **changes: Any) -> None:
        """Reads again the trials that have not written how they ended. Those still at work get the status `running`."""
        for name, trial in list(self.trials.items()):
            if trial["status"] in ("running", "stopped") and not trial["error"]:
                status = running if trial["status"] == "running" else "stopped"
                self.enter(name, Point(trial["params"], trial["seed"]), status)
        self.publish(**changes)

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
            scored = sum(trial["check"] is not None for trial in trials)
            metrics = after_choosing(self._final["metrics"], scale_of(self.summary.content["metric"]), scored)
            changes["final"] = self._final | {"metrics": metrics}
        self._write_table(trials)
        best = best and {**best, "config": f"{out}/{_BEST}"}
        return self.summary.write(trials=trials, best=best, stages=list(self._stages.values()), **changes)

    def _best(self) -> dict[str, Any] | None:
        """By the mean validation score over seeds, among the settings that finished the most of them."""
        sign, groups = self.scale.sign, defaultdict(list)
        for trial in self.trials.values():
            if trial["check"] is not None and trial["status"] in FINISHED:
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
