"""The tasks, by their names in settings and in model.json. A new task is one file in this folder and one entry here.

An entry holds what settings and reports need, so that they do not wait for PyTorch to be imported.
"""

from typing import NamedTuple

from sst_ray.evaluation.scales import Scale


class TaskEntry(NamedTuple):
    implementation: str  # a subclass of `Task`, as "module:class"
    scale: Scale  # of its main metric
    dense: bool = False  # it labels every pixel
    single_label: bool = False  # each image has exactly one class, as `auto`, FixMatch and --shots assume of a label


TASKS = {
    "classify": TaskEntry("sst_ray.tasks.classify:Classify", Scale("accuracy", "Accuracy"), single_label=True),
    "segment": TaskEntry("sst_ray.tasks.segment:Segment", Scale("miou", "Mean IoU"), dense=True),
    "normals": TaskEntry(
        "sst_ray.tasks.normals:Normals", Scale("mean_angle", "Mean angle", -1, 1, "°", "degrees", 180), dense=True
    ),
}


def scale_of(metric: str) -> Scale:
    """The scale of a task's main metric, by its key in a summary."""
    return {entry.scale.key: entry.scale for entry in TASKS.values()}[metric]
