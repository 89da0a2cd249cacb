"""Refuses a sweep whose trials could not run or be ranked, before any of them starts."""

from sst_ray import storage
from sst_ray.config.run import RunSettings
from sst_ray.config.train import TrainSettings
from sst_ray.data.rows import fingerprint
from sst_ray.errors import InputError
from sst_ray.models.spec import ModelSpec
from sst_ray.planning.slices import slices
from sst_ray.recipes.command import metric_of, read_inputs
from sst_ray.reporting.progress import Display
from sst_ray.run.inputs import Inputs, Sources

_SHAPE_THE_DATA = {"read", "shots", "split_classes", "task", "ignore_label", "classes", "hold_out"}


def check_trials(extremes: list[RunSettings], index: str) -> tuple[str, list[str]]:
    """Returns a name for the images that they read, and a few of the files."""
    if len({metric_of(settings) for settings in extremes}) > 1:
        raise InputError("Trials of different tasks cannot be ranked together. Take `task` out of `space`.")
    found: dict[str, Inputs] = {}
    models = set()
    for settings in extremes:
        key = storage.digest(settings.model_dump(mode="json", include=settings.source_keys | _SHAPE_THE_DATA))
        if key not in found:
            found[key] = read_inputs(settings, Sources(settings, settings.index or index), Display())
        inputs, names = found[key], [settings.model]
        if isinstance(settings, TrainSettings):
            if inputs.val is None:
                raise InputError(
                    "Trials are ranked on validation images. Give `val`, or enough labels to hold some out."
                )
            if settings.preset != "auto":
                names += [
                    settings.baseline_model,
                    *(
                        entry.model
                        for _, entry, _ in slices(settings, [[len(segment.rows) for segment in inputs.stream]])
                    ),
                ]
        elif inputs.labeled is None:
            raise InputError("Trials are ranked by a probe, and there is none. Add `probe_train` to `settings`.")
        models |= {(name, settings.init) for name in names}
    for name, init in models:
        ModelSpec.of(name, init)
    sets = [rows for inputs in found.values() for rows in inputs.sets]
    files = [file for inputs in found.values() for file in inputs.some_files]
    return storage.digest(sorted({fingerprint(rows) for rows in sets})), files
