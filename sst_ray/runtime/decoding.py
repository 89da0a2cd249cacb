"""Reading and decoding as Ray Data tasks. They import no torch, so they start in about a second."""

import contextlib
import warnings
from collections.abc import Iterable, Iterator
from functools import partial

import numpy as np
import pyarrow as pa
import ray.data
from ray.exceptions import RayTaskError

from sst_ray.data.images.load import Frame, Loaded, load
from sst_ray.data.large import compact
from sst_ray.errors import InputError, RunError

# Models reserve at most half of a node, so there is room for one task per core. The share is one that no model actor
# asks for, or Ray Data would fuse the two steps and the model would wait while its actor decodes.
DECODE_CPUS = 0.45


def quiet_ray_data() -> None:
    context = ray.data.DataContext.get_current()
    context.enable_progress_bars = False
    context.print_on_execution_start = False
    context.raise_original_map_exception = True
    warnings.filterwarnings("ignore", "`ray_remote_args` is deprecated")  # `max_restarts` has no other way in yet


@contextlib.contextmanager
def unwrapped_errors() -> Iterator[None]:
    """Raises a task's `InputError` or `RunError` without the traceback that Ray adds to its message."""
    try:
        yield
    except RayTaskError as error:
        if isinstance(error.cause, InputError | RunError):
            raise error.cause from None
        raise


def decoded(pieces: Iterable[pa.Table], frame: Frame) -> ray.data.Dataset:
    """A dataset with one row for each piece, so that Ray Data neither splits nor joins pieces.

    Its columns are the piece's `number`, and lists with an entry for each image: `rows`, `pixels`, `causes` and, if the
    frame asks for them, `signatures`.
    """
    quiet_ray_data()
    blocks = [pa.table({"number": [number], "rows": table_as_cell(rows)}) for number, rows in enumerate(pieces)]
    return ray.data.from_blocks(blocks).map_batches(
        partial(_decode, frame=frame), batch_size=None, batch_format="pyarrow", num_cpus=DECODE_CPUS
    )


def loaded_from(block: pa.Table) -> Loaded:
    """The images in a block of `decoded`. The pixels are not copied."""
    causes = {at: cause for at, cause in enumerate(block["causes"][0].as_py()) if cause is not None}
    signatures = _array_from_cell(block["signatures"]) if "signatures" in block.column_names else None
    return Loaded(_array_from_cell(block["pixels"]), causes, signatures)


def load_with_ray_data(pieces: list[pa.Table], frame: Frame) -> Iterator[Loaded]:
    if len(pieces) == 1:  # nothing to run side by side, and done before a task would have started
        yield load(pieces[0], frame)
        return
    dataset = decoded(pieces, frame)
    dataset.context.execution_options.preserve_order = True
    with unwrapped_errors():
        yield from map(loaded_from, dataset.iter_batches(batch_size=None, batch_format="pyarrow"))


def table_as_cell(table: pa.Table) -> pa.Array:
    """A column of one row, which holds the table as a list of structs."""
    columns = [column.chunk(0) for column in compact(table).columns]
    return _as_cell(pa.StructArray.from_arrays(columns, fields=list(table.schema)))


def table_from_cell(column: pa.ChunkedArray) -> pa.Table:
    return pa.Table.from_struct_array(column[0].values)


def _decode(block: pa.Table, frame: Frame) -> pa.Table:
    loaded = load(table_from_cell(block["rows"]), frame)
    causes = pa.array([loaded.causes.get(at) for at in range(len(loaded.pixels))], pa.string())
    block = block.append_column("pixels", _array_as_cell(loaded.pixels)).append_column("causes", _as_cell(causes))
    return block if loaded.signatures is None else block.append_column("signatures", _array_as_cell(loaded.signatures))


def _as_cell(values: pa.Array) -> pa.Array:
    return pa.LargeListArray.from_arrays([0, len(values)], values)


def _array_as_cell(array: np.ndarray) -> pa.Array:
    """Each axis but the first becomes a list of fixed size."""
    values = pa.array(array.reshape(-1))
    for size in reversed(array.shape[1:]):
        values = pa.FixedSizeListArray.from_arrays(values, size)
    return _as_cell(values)


def _array_from_cell(column: pa.ChunkedArray) -> np.ndarray:
    values = column[0].values
    shape = [len(values)]
    while pa.types.is_fixed_size_list(values.type):
        shape.append(values.type.list_size)
        values = values.flatten()
    return np.asarray(values.to_numpy()).reshape(shape)
