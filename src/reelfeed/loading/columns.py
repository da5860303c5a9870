"""What a batch says of its samples beside their tensors: their keys, and the user's columns."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import torch
from numpy.typing import NDArray

from reelfeed.datasets.settings import refuse_batch_key
from reelfeed.errors import SettingsError
from reelfeed.loading.reader import Batch
from reelfeed.planning import BaseDataset
from reelfeed.scheduling import Visits
from reelfeed.settings import warn_on_rank0


class _Form(NamedTuple):
    dtype: np.dtype[Any] | None
    """None for text."""
    shape: tuple[int, ...] | None
    """Of one sample's value, if the values are stacked. Otherwise a batch has a list."""
    missing: float = math.nan


class Columns:
    """A column has one form in all batches, whichever datasets of a mix they draw on."""

    def __init__(self, datasets: Sequence[BaseDataset]) -> None:
        self._datasets, self._keys = datasets, [dataset.sample_keys for dataset in datasets]
        self._own = [{name: _form_of(kind) for name, kind in each.column_types.items()} for each in datasets]
        names = dict.fromkeys(name for own in self._own for name in own)
        self._forms = {name: self._agree(name) for name in names}

    def add(self, batch: Batch, visits: Visits) -> None:
        """`batch` has its `sample_id` already. A filler keeps the columns of the sample that it borrows."""
        is_filler = batch["sample_id"].numpy() < 0
        places = np.minimum(np.arange(len(is_filler)), len(visits) - 1)  # Padding borrows the last.
        owners, ids = visits.dataset_ids[places], visits.sample_ids[places]
        keys, columns = np.empty(len(ids), np.int64), self._blank(len(ids))
        for owner in set(owners.tolist()):
            (rows,) = (owners == owner).nonzero()
            keys[rows] = self._keys[owner][ids[rows]]
            if own := self._own[owner]:
                table = self._datasets[owner].read_columns(ids[rows])
                for (name, form), column in zip(own.items(), table.columns, strict=True):
                    _fill(columns[name], rows, _to_numpy(column.combine_chunks(), form), self._forms[name])
        keys[is_filler] = -1
        batch["sample_key"] = torch.from_numpy(keys)
        for name, column in columns.items():
            if name in batch and name != "label":  # That column is the plan's own labels, or replaces them.
                raise refuse_batch_key(name)
            batch[name] = column if isinstance(column, list) else torch.from_numpy(column)

    def _blank(self, num_rows: int) -> dict[str, Any]:
        return {
            name: [None] * num_rows if shape is None else np.full((num_rows, *shape), missing, dtype)
            for name, (dtype, shape, missing) in self._forms.items()
        }

    def _agree(self, name: str) -> _Form:
        forms = [own[name] for own in self._own if name in own]
        if len({form.dtype is None for form in forms}) > 1:
            raise SettingsError(
                f"The column {name!r} holds text in some datasets of the mix, and numbers in others. Mend "
                f"it, or give it two names, as with `columns='other_{name}={name}'`."
            )
        dtype = None if forms[0].dtype is None else np.result_type(*(form.dtype for form in forms))
        shape = forms[0].shape if len({form.shape for form in forms}) == 1 else None
        missing = math.nan if dtype is None or dtype.kind == "f" else -1 if name == "label" else 0
        if lacking := [number for number, own in enumerate(self._own) if name not in own]:
            if shape is not None and not missing:
                dtype, missing = np.dtype(np.float64), math.nan
            stand_in = "None" if shape is None else "-1" if missing == -1 else "NaN"
            warn_on_rank0(
                f"These datasets of the mix have no column {name!r}, so their samples get {stand_in} for it: "
                f"{', '.join(map(str, lacking))}."
            )
        return _Form(dtype, shape, missing)


def _form_of(kind: pa.DataType) -> _Form:
    if pa.types.is_struct(kind):
        return _Form(np.dtype(kind.field("values").type.value_type.to_pandas_dtype()), None)
    shape = []
    while pa.types.is_fixed_size_list(kind):
        shape.append(kind.list_size)
        kind = kind.value_type
    if not pa.types.is_primitive(kind):
        return _Form(None, None)
    return _Form(np.dtype(kind.to_pandas_dtype()), tuple(shape))


def _to_numpy(column: pa.Array, form: _Form) -> Any:
    """An array (B, ...), or a list of texts or of arrays."""
    if form.dtype is None:
        return column.to_pylist()
    if form.shape is None:
        return [
            each["values"].values.to_numpy(zero_copy_only=False).reshape(each["shape"].as_py())
            if each.is_valid
            else None
            for each in column
        ]
    for _ in form.shape:
        column = column.flatten()
    return column.to_numpy(zero_copy_only=False).reshape(-1, *form.shape)


def _fill(column: Any, rows: NDArray[np.intp], values: Any, form: _Form) -> None:
    if form.shape is not None:
        column[rows] = values
        return
    for row, value in zip(rows.tolist(), values, strict=True):
        is_array = form.dtype is not None and value is not None
        column[row] = torch.from_numpy(np.array(value, form.dtype)) if is_array else value
