"""Reading and decoding as Ray Data tasks. They import no torch, so they start in about a second."""

import contextlib
import pickle
import warnings
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import Any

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
def own_errors() -> Iterator[None]:
    """Raises what a task raised, without the traceback that Ray adds to its message."""
    try:
        yield
    except RayTaskError as error:
        if isinstance(error.cause, InputError | RunError):
            raise error.cause from None
        raise


def decoded(pieces: Iterable[tuple[pa.Table, bytes]], frame: Frame) -> ray.data.Dataset:
    """One row for each piece of rows: its pixels, with the rows and their `note` passed along."""
    quiet_ray_data()
    items = [{"rows": pickle.dumps(compact(rows)), "note": note} for rows, note in pieces]
    dataset = ray.data.from_items(items, override_num_blocks=len(items))
    return dataset.map_batches(
        partial(_decode, frame=frame), batch_size=None, batch_format="pyarrow", num_cpus=DECODE_CPUS
    )


def unpack(block: pa.Table) -> Iterator[tuple[Loaded, pa.Table, bytes]]:
    for pixels, facts, rows, note in zip(*block.select(["pixels", "facts", "rows", "note"]).columns, strict=True):
        shape, causes, signatures = pickle.loads(facts.as_py())
        loaded = Loaded(np.frombuffer(pixels.as_buffer(), np.uint8).reshape(shape), causes, signatures)
        yield loaded, pickle.loads(rows.as_py()), note.as_py()


def load_with_ray_data(pieces: list[pa.Table], frame: Frame) -> Iterator[Loaded]:
    if len(pieces) == 1:  # nothing to run side by side, and done before a task would have started
        yield load(pieces[0], frame)
        return
    dataset = decoded([(piece, b"") for piece in pieces], frame)
    dataset.context.execution_options.preserve_order = True
    with own_errors():
        for block in dataset.iter_batches(batch_size=None, batch_format="pyarrow"):
            yield from (loaded for loaded, _, _ in unpack(block))


def call_each(calls: list[Callable[[], int]]) -> Iterator[int]:
    """Each call's result as it ends, from one task for each."""
    quiet_ray_data()
    dataset = ray.data.from_items([{"call": pickle.dumps(call)} for call in calls], override_num_blocks=len(calls))
    with own_errors():
        for row in dataset.map(_call).iter_rows():
            yield row["result"]


def _call(row: dict[str, Any]) -> dict[str, int]:
    """No lambda: a worker must import this package, to find the secrets of addresses."""
    return {"result": pickle.loads(row["call"])()}


def _decode(block: pa.Table, frame: Frame) -> Any:
    for item in block.to_pylist():
        loaded = load(pickle.loads(item["rows"]), frame)
        pixels, facts = loaded.pixels, (loaded.pixels.shape, loaded.causes, loaded.signatures)
        buffers = [None, pa.py_buffer(np.array([0, pixels.nbytes], np.int64)), pa.py_buffer(pixels)]
        column = pa.Array.from_buffers(pa.large_binary(), 1, buffers)
        passed = {name: [item[name]] for name in ("rows", "note")}
        yield pa.table({"pixels": column, "facts": [pickle.dumps(facts)], **passed})
