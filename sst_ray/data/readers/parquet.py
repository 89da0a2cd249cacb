"""Parquet files with a column of encoded images. A row's `block` is its row group, and `offset` its place there."""

import json

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from sst_ray import storage
from sst_ray.data.rows import File, Listing, Skipped, make_rows

_LABEL_COLUMNS = ("label", "labels", "fine_label", "class", "cls", "category", "target")


def index(source: str, file: File) -> Listing:
    fs, path = storage.filesystem(file.url)
    try:
        with fs.open(path) as stream:
            parquet = pq.ParquetFile(stream)
            column = _image_column(parquet.schema_arrow)
            if column is None:  # such as the metadata that img2dataset writes beside each tar
                return Listing("", make_rows([]))
            labels = _labels(parquet)
    except pa.ArrowInvalid as error:
        return Listing("", make_rows([]), [Skipped(source, file.name, f"the shard is truncated or damaged: {error}")])
    counts = [parquet.metadata.row_group(group).num_rows for group in range(parquet.num_row_groups)]
    rows = make_rows(
        [f"{file.name}/{row}" for row in range(sum(counts))],
        source=source,
        label=labels,
        container="parquet",
        file=file.url,
        member=column,
        block=np.repeat(np.arange(len(counts)), counts),
        offset=[row for count in counts for row in range(count)],
        size=0,
        stamp=file.stamp,
    )
    return Listing("Parquet", rows)


def fetch(url: str, rows: pa.Table) -> list[bytes | None]:
    """Reads each row group that is needed a batch at a time, so that memory does not grow with its size."""
    blocks, offsets = rows["block"].to_numpy(), rows["offset"].to_numpy()
    found: list[bytes | None] = [None] * len(rows)
    fs, path = storage.filesystem(url)
    with fs.open(path) as stream:
        parquet = pq.ParquetFile(stream, buffer_size=1 << 22, pre_buffer=False)
        for block in np.unique(blocks):
            wanted, start = np.flatnonzero(blocks == block), 0
            for batch in parquet.iter_batches(256, [int(block)], [rows["member"][0].as_py()], use_threads=False):
                images = batch.column(0)
                if pa.types.is_struct(images.type):
                    images = images.flatten()[0]
                here = wanted[(offsets[wanted] >= start) & (offsets[wanted] < start + len(batch))]
                for at, image in zip(here, images.take(offsets[here] - start).to_pylist(), strict=True):
                    found[at] = image
                start += len(batch)
                if start > offsets[wanted].max():
                    break
    return found


def _image_column(schema: pa.Schema) -> str | None:
    for column in schema:
        if pa.types.is_binary(column.type) or pa.types.is_large_binary(column.type):
            return str(column.name)
        if pa.types.is_struct(column.type) and column.type.get_field_index("bytes") >= 0:
            return f"{column.name}.bytes"
    return None


def _labels(parquet: pq.ParquetFile) -> list[str | None] | None:
    schema = parquet.schema_arrow
    column = next((name for usual in _LABEL_COLUMNS for name in schema.names if name.lower() == usual), None)
    if column is None:
        return None
    values = parquet.read([column]).column(0).to_pylist()
    described = json.loads((schema.metadata or {}).get(b"huggingface", "{}"))
    if names := described.get("info", {}).get("features", {}).get(column, {}).get("names"):
        return [names[value] if value is not None and 0 <= value < len(names) else None for value in values]
    return [None if value is None else str(value) for value in values]
