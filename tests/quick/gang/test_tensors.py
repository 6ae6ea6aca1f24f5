"""What a shard's loader makes of a batch."""

import collections

import numpy
import pandas
import pyarrow
import pytest
import torch

from dask_rig.gang.loader import as_tensors

IDS = [[1, 2, 3], [4, 5, 6]]
Pair = collections.namedtuple("Pair", "ids label")


@pytest.mark.parametrize("values", [IDS, [[row, row] for row in IDS], [0.5, 1], [True, False]])
@pytest.mark.parametrize(
    "column_of",
    [
        lambda values: as_tensors(values),
        lambda values: as_tensors([numpy.array(v) for v in values]),
        lambda values: as_tensors([{"v": v, "text": "x"} for v in values])["v"],
        lambda values: as_tensors([{"outer": {"v": v}} for v in values])["outer"]["v"],
        lambda values: as_tensors([{"v": v, "ragged": [0] * n} for n, v in enumerate(values)])["v"],
        lambda values: as_tensors([(v, 0) for v in values])[0],
        lambda values: as_tensors([[v, "label"] for v in values])[0],
        lambda values: as_tensors([Pair(v, 0) for v in values]).ids,
        lambda values: as_tensors([{"v": torch.tensor(v).double()} for v in values])["v"],
        lambda values: as_tensors({"v": values})["v"],
        lambda values: as_tensors(pandas.DataFrame({"v": values}))["v"],
        lambda values: as_tensors(pandas.Series([{"v": v} for v in values]))["v"],
        lambda values: as_tensors(pyarrow.table({"v": values}))["v"],
        lambda values: as_tensors(pyarrow.record_batch({"v": values}))["v"],
        lambda values: as_tensors(pyarrow.table({"v": values}).to_pandas())["v"],
    ],
)
def test_numbers_become_one_tensor_with_rows_first(column_of, values):
    column = column_of(values)
    assert isinstance(column, torch.Tensor) and column.tolist() == values


@pytest.mark.parametrize(
    "values",
    [["a", "b"], [["a", "b"], ["c", "d"]], [[1], [2, 3]], [1, None], [1, "1"], [(1,), (2, 3)]],
)
def test_anything_else_stays_a_list_of_rows(values):
    assert as_tensors([{"v": v} for v in values]) == {"v": values}


def test_no_field_is_dropped_because_the_first_record_lacks_it():
    assert as_tensors([{"a": "x"}, {"a": "y", "b": "z"}]) == {"a": ["x", "y"], "b": [None, "z"]}
