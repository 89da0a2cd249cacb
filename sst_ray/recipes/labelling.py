"""What recipes do with a finished labelling stage."""

import pyarrow as pa

from sst_ray.errors import InputError
from sst_ray.recipes.run import Run
from sst_ray.stages.predict import Predict


def pseudo_labels(run: Run, stage: Predict) -> pa.Table:
    """The stage's rows, without copies of the images that judge the models."""
    kept = []
    for part in stage.parts():
        table, copies = run.inputs.unreserved(part)
        run.summary.skip(copies)
        kept.append(table.drop_columns("signature"))
    labels = pa.concat_tables(kept).combine_chunks()
    if not len(labels):
        raise InputError(f"Every image of {stage.name} is also in --val or --test. Give other images as --unlabeled.")
    return labels
