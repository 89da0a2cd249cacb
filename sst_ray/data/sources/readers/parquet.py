"""Parquet files with a column of encoded images. A row's `block` is its row group, and `offset` its place there."""

import contextlib
import functools
import json
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from sst_ray import storage
from sst_ray.data.fetching import scratch
from sst_ray.data.fetching.ranges import SMALL_BLOCK_BYTES, open_range
from sst_ray.data.fetching.unpack import ByteRange
from sst_ray.data.options import ReadOptions
from sst_ray.data.rows import make_rows, values
from sst_ray.data.sources.lists.columns import image_columns, label_columns, part_columns, which_label
from sst_ray.data.sources.names import some
from sst_ray.data.sources.parts import part_named
from sst_ray.data.sources.readers.member import DOCUMENT, Contents
from sst_ray.errors import InputError, UnreadableImage
from sst_ray.retries import retried

_BATCH_ROWS = 64


def index(source: str, name: str, place: ByteRange, options: ReadOptions) -> Contents:
    contents = Contents(source)
    rows_here = functools.partial(make_rows, source=source, file=place.url, stamp=place.stamp, unpack=place.unpack)
    try:
        with place.open(lambda _: SMALL_BLOCK_BYTES) as stream, _damage():
            parquet = pq.ParquetFile(stream)
            column = _image_column(name, parquet.schema_arrow, options)
            if column is None:  # a list, or the metadata that img2dataset writes beside each shard
                contents.tables.append(rows_here([name], container="file", member=DOCUMENT, size=place.size))
                return contents
            labels, parts = _labels(name, parquet, options, contents), _parts(parquet)
    except UnreadableImage as error:
        contents.skip(name, str(error))
        return contents
    lengths = np.array([parquet.metadata.row_group(group).num_rows for group in range(parquet.num_row_groups)], int)
    rows = rows_here(
        [f"{name}/{row}" for row in range(lengths.sum())],
        label=labels,
        part=parts,
        container="parquet",
        member=column,
        block=np.repeat(np.arange(len(lengths)), lengths),
        offset=np.arange(lengths.sum()) - np.repeat(lengths.cumsum() - lengths, lengths),
        size=0,
    )
    contents.tables.append(rows)
    contents.kinds.add("Parquet")
    return contents


def fetch(url: str, rows: pa.Table) -> Iterator[tuple[int, bytes | None]]:
    """A row group can only be read from its start. One that is wanted a little at a time is therefore copied."""
    column, stamp = rows["member"][0].as_py(), rows["stamp"][0].as_py()
    wanted: dict[int, dict[int, list[int]]] = defaultdict(lambda: defaultdict(list))
    for at, (block, offset) in enumerate(zip(values(rows["block"]), values(rows["offset"]), strict=True)):
        wanted[block][offset].append(at)
    opened = functools.cache(lambda: _open(url))
    with _damage():
        for block, places in wanted.items():
            found = _read_group(opened, [url, stamp, column, block], column, block, list(places))
            yield from ((at, image) for offset, image in found for at in places.get(offset, ()))


def _read_group(
    opened: Callable[[], pq.ParquetFile], name: object, column: str, group: int, offsets: list[int]
) -> Iterable[tuple[int, bytes | None]]:
    if not scratch.existing(name) and 2 * len(offsets) >= opened().metadata.row_group(group).num_rows:
        return enumerate(_images(opened(), group, column))
    path = scratch.copy(name, lambda: scratch.packed(_images(opened(), group, column)))
    return zip(offsets, scratch.read_packed(path, offsets), strict=True)


def _open(url: str) -> pq.ParquetFile:
    fs, path = storage.filesystem(url)
    stream = open_range(url, 0, retried(lambda: fs.size(path), url))
    return pq.ParquetFile(stream, buffer_size=1 << 22, pre_buffer=False)


def _images(parquet: pq.ParquetFile, group: int, column: str) -> Iterator[bytes | None]:
    for batch in parquet.iter_batches(_BATCH_ROWS, [group], [column], use_threads=False):
        images = batch.column(0)
        yield from (images.flatten()[0] if pa.types.is_struct(images.type) else images).to_pylist()


@contextlib.contextmanager
def _damage() -> Iterator[None]:
    """Arrow reports a broken page as a bare OSError, without the number that the system's own errors have."""
    try:
        yield
    except (pa.ArrowInvalid, IndexError, OSError) as error:
        if isinstance(error, OSError) and (type(error) is not OSError or error.errno):
            raise
        raise UnreadableImage(f"the shard is truncated or damaged: {error}") from error


def _image_column(name: str, schema: pa.Schema, options: ReadOptions) -> str | None:
    paths = {}
    for column in schema:
        if column.type in (pa.binary(), pa.large_binary(), pa.binary_view()):
            paths[column.name] = column.name
        elif pa.types.is_struct(column.type) and column.type.get_field_index("bytes") >= 0:
            paths[column.name] = f"{column.name}.bytes"
    if len(paths) <= 1:
        return next(iter(paths.values()), None)
    if usual := image_columns(list(paths), options):
        return str(paths[usual[0]])
    raise InputError(f"{name} may have images in {some(paths)}. Choose with --set read.image_column=NAME.")


def _labels(name: str, parquet: pq.ParquetFile, options: ReadOptions, contents: Contents) -> list[str | None] | None:
    schema = parquet.schema_arrow
    features = json.loads((schema.metadata or {}).get(b"huggingface", "{}")).get("info", {}).get("features") or {}
    named = {column: kind["names"] for column, kind in features.items() if isinstance(kind, dict) and "names" in kind}
    columns = label_columns(schema.names, options) or ([] if options.label_column else list(named))
    if len(columns) != 1:
        if columns or options.label_column:
            contents.problems.append(which_label(name, schema.names, options))
        return None
    if pa.types.is_nested(schema.field(columns[0]).type):
        contents.problems.append(
            f"The column {columns[0]} of {name} is not one class for each image. "
            "Choose another with --set read.label_column=NAME."
        )
        return None
    column = parquet.read([columns[0]], use_threads=False).column(0)
    labels = column.to_pylist()
    if (names := named.get(columns[0])) and pa.types.is_integer(column.type):  # -1 marks a label that is withheld
        return [names[label] if label is not None and 0 <= label < len(names) else None for label in labels]
    return [text or None for text in column.cast(pa.string()).to_pylist()]


def _parts(parquet: pq.ParquetFile) -> list[str | None] | None:
    for column in part_columns(parquet.schema_arrow.names):
        parts = [part_named(str(cell)) for cell in parquet.read([column], use_threads=False).column(0).to_pylist()]
        if any(parts):
            return parts
    return None
