"""What recipes do with a finished labelling stage."""

from collections.abc import Iterator

import pyarrow as pa

from sst_ray.errors import InputError
from sst_ray.recipes.run import Run
from sst_ray.stages.predict import Predict

SOFT_TOP = 10  # the classes that a soft label names


def usable_parts(run: Run, stage: Predict, columns: list[str] | None = None) -> Iterator[pa.Table]:
    """The stage's rows, a piece at a time, without copies of the images that judge the models."""
    for part in stage.parts(columns and [*columns, "signature"]):
        table, copies = run.inputs.unreserved(part)
        run.summary.skip(copies)
        if len(table):
            yield table.drop_columns("signature")


def pseudo_labels(run: Run, stage: Predict) -> pa.Table:
    parts = list(usable_parts(run, stage))
    if not parts:
        raise InputError(f"Every image of {stage.name} is also in --val or --test. Give other images as --unlabeled.")
    return pa.concat_tables(parts).combine_chunks()
