"""Class scores as table columns: `top` holds the likeliest classes' numbers, best first, and `top_scores` theirs."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc


def matrix_column(values: np.ndarray) -> pa.Array:
    return pa.FixedSizeListArray.from_arrays(pa.array(values.reshape(-1)), values.shape[1])


def matrix(table: pa.Table, name: str) -> np.ndarray:
    column = table[name]
    chunks = column.chunks or [column.combine_chunks()]
    return np.concatenate([chunk.flatten() for chunk in chunks]).reshape(len(table), column.type.list_size)


def with_columns(table: pa.Table, **columns: pa.Array) -> pa.Table:
    table = table.drop_columns([name for name in columns if name in table.column_names])
    for name, column in columns.items():
        table = table.append_column(name, column)
    return table


def with_top_scores(table: pa.Table, scores: np.ndarray, top: int) -> pa.Table:
    order = np.argsort(-scores, 1, kind="stable")[:, :top]
    best = np.take_along_axis(scores, order, 1).astype(np.float32)
    return with_columns(table, top=matrix_column(order.astype(np.int32)), top_scores=matrix_column(best))


def class_numbers(table: pa.Table, classes: list[str]) -> np.ndarray:
    return np.array(pc.index_in(table["label"], pa.array(classes, pa.string())), np.int64)


def with_hard_targets(table: pa.Table, classes: list[str]) -> pa.Table:
    numbers = class_numbers(table, classes).astype(np.int32)[:, None]
    return with_columns(table, top=matrix_column(numbers), top_scores=matrix_column(np.ones_like(numbers, np.float32)))


def top_arrays(table: pa.Table) -> tuple[np.ndarray, np.ndarray]:
    return matrix(table, "top"), matrix(table, "top_scores")


def scattered(top: np.ndarray, top_scores: np.ndarray, class_count: int) -> np.ndarray:
    """Scores (images, classes), which are 0 for a class that is not among an image's `top`."""
    scores = np.zeros((len(top), class_count), np.float32)
    np.put_along_axis(scores, top, top_scores, 1)
    return scores


def dense_scores(table: pa.Table, class_count: int) -> np.ndarray:
    return scattered(*top_arrays(table), class_count)
