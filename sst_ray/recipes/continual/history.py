"""What a continual run has measured after each task, as the summary gives it."""

from dataclasses import dataclass, field
from typing import Any

from sst_ray.engine.stage import Record
from sst_ray.evaluation.metrics import paired_gain
from sst_ray.evaluation.representations import forgetting
from sst_ray.recipes.continual.inputs import ContinualRun
from sst_ray.recipes.continual.probing import rights


@dataclass
class History:
    run: ContinualRun
    models: list[dict[str, Any]] = field(default_factory=list)  # the start, then one for each task
    probes: list[Record] = field(default_factory=list)
    references: list[float | None] = field(default_factory=list)  # each task's accuracy under joint training

    def add(self, name: str, model: str, scores: dict[str, Record]) -> None:
        run, probe = self.run, scores.get("probe", {})
        description, matrix = (
            run.models.description(model),
            [*(earlier["tasks"] for earlier in self.probes[1:]), probe.get("tasks", [])],
        )
        known = bool(self.models and probe.get("tasks")) and None not in probe["tasks"]
        shortfalls = [
            best - row[task] for task, (best, row) in enumerate(zip(self.references, matrix, strict=False)) if known
        ]
        self.probes += [probe] if probe else []
        self.models.append(
            {
                "name": name,
                "key": probe.get("key", model),
                "architecture": description.architecture,
                "size": description.size,
                "metrics": {
                    **probe.get("metrics", {"accuracy": None, "knn_accuracy": None}),
                    "forgetting": forgetting(matrix) if known else None,
                    "intransigence": sum(shortfalls) / len(shortfalls) if shortfalls else None,
                    "transfer": {
                        title.removeprefix("transfer to "): found["metrics"]["accuracy"]
                        for title, found in scores.items()
                        if title != "probe"
                    },
                },
                "check": probe.get("check"),
                "task_accuracies": probe.get("tasks", []),
                "seconds": round(run.summary.worked, 1),
                "cost_usd": run.summary.cost(run.summary.worked),
            }
        )

    def publish(self, learned: set[str]) -> None:
        """Offers the latest model for delivery. `learned` are the sources of its tasks."""
        run, final, probe = self.run, self.models[-1], self.probes[-1] if self.probes else None
        run.summary.offer(run.models.folder(final["key"]), temperature=probe["temperature"] if probe else 1.0)
        judged_on = gain = None
        if probe and probe["metrics"]["accuracy"] is not None:
            judged_on = "test" if run.inputs.test is not None else "val" if run.inputs.val is not None else "held-out"
            gain = paired_gain(rights(self.probes[0]), rights(probe))
            run.summary.attach("confusions.json", {"classes": run.inputs.classes, "pairs": probe["confusions"]})
        tasks = [source for source in run.settings.task if source in learned]
        run.summary.write(
            start=self.models[0], final=final, models=self.models, tasks=tasks, judged_on=judged_on, gain=gain
        )
