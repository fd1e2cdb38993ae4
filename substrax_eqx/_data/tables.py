"""Tables of any library, as dicts of their columns."""

import collections
import sys
from typing import Any

import numpy as np

from .._core.errors import SetupError


def columns_of(node: Any, name: str) -> dict[Any, Any] | None:
    """A table's columns, each in its library's own type. `None` for what is no table.

    Args:
        node: An entry of a batch.
        name: What errors call it.

    Raises:
        SetupError: If two columns share a name.
    """
    if isinstance(node, np.ndarray | np.void):
        if node.dtype.names is None:
            return None
        return {field: node[field] for field in node.dtype.names}
    datasets = sys.modules.get("datasets")
    if isinstance(node, getattr(datasets, "Dataset", ())):
        return _dataset_columns(node, name)
    if hasattr(type(node), "columns"):
        return _frame_columns(node, name)
    return None


def _dataset_columns(dataset: Any, name: str) -> dict[Any, Any] | None:
    """Slicing a Hugging Face dataset applies `select` and `shuffle`; its `.data` does not."""
    chosen = dataset.format
    if chosen["type"] == "custom":  # Only the transform knows what the columns are.
        return dict(dataset[:])
    shown = chosen["columns"]
    if chosen["output_all_columns"]:
        shown = None
    return _frame_columns(dataset.with_format("arrow", columns=shown)[:], name)


def _frame_columns(node: Any, name: str) -> dict[Any, Any] | None:
    import narwhals

    try:
        frame = narwhals.from_native(node, eager_only=True, pass_through=True)
        if frame is node and hasattr(node, "__arrow_c_stream__"):  # Such as a RecordBatch.
            frame = narwhals.from_arrow(node, backend="pyarrow")
    except narwhals.exceptions.DuplicateError as error:
        raise SetupError(f"{name} has two columns of one name. Rename one. {error}") from None
    if not isinstance(frame, narwhals.DataFrame):
        return None
    columns = {column: frame.get_column(column).to_native() for column in frame.columns}
    if len(set(map(type, columns))) > 1:  # JAX sorts a dict's keys, and cannot sort 0 and "y".
        return collections.OrderedDict(columns)
    return columns
