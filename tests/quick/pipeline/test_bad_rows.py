"""Bad rows, time limits and crashes, with no cluster. Each computation starts a process."""

import ctypes
import os
import signal

import dask
import dask.array as da
import dask.bag as db
import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest
import xarray as xr

from dask_rig import (
    OptionError,
    RigError,
    RigWarning,
    StepTimeoutError,
    TooManyBadRowsError,
    bad_rows,
    map_batches,
    write,
)
from dask_rig.pipeline.bad_rows import BadRow
from dask_rig.pipeline.placement import StepPlacement
from dask_rig.pipeline.tally import Tally

pytestmark = pytest.mark.filterwarnings("ignore:the step .* has set aside")


@pytest.fixture(autouse=True)
def _in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with dask.config.set(scheduler="sync"):
        yield


def decode(batch):
    return {"n": [int(text) for text in batch.text]}


def test_bad_rows_are_left_out_and_recorded():
    texts = [str(n) if n % 7 != 3 else f"bad {n}" for n in range(20)]
    frame = dd.from_pandas(pd.DataFrame({"text": texts}, index=range(100, 120)), 2)
    result = map_batches(frame, decode, batch_size=4, meta={"n": int}, max_bad_rows=3)
    with pytest.warns(RigWarning, match="set aside 3 bad rows; dask_rig.bad_rows"):
        assert result.n.compute().to_dict() == {100 + n: n for n in range(20) if n % 7 != 3}
    found = [row for row in bad_rows() if row.step == "decode"]
    assert [(r.partition, r.row, r.index, r.input) for r in found] == [
        (n // 10, n % 10, 100 + n, {"text": f"bad {n}"}) for n in (3, 10, 17)
    ]
    assert found[0].exception.startswith("ValueError") and "int(text)" in found[0].traceback


def test_past_the_limit_the_run_fails_with_examples():
    result = map_batches(db.range(40, 1), lambda b: [1 / (n % 4) for n in b], max_bad_rows=2)
    with pytest.raises(TooManyBadRowsError, match=r"(?s)failed on 3 rows.*row 4, 4: ZeroDivision"):
        result.compute()


def hostile(batch):
    if 2 in batch:
        ctypes.PyDLL(None).sleep(600)  # It holds the GIL.
    if 5 in batch:
        ctypes.string_at(0)
    if 6 in batch and not os.path.exists("killed"):
        open("killed", "w").close()
        os.kill(os.getpid(), signal.SIGKILL)
    return batch


def test_a_call_that_hangs_or_crashes_costs_only_its_row():
    result = map_batches(db.range(7, 1), hostile, batch_size=2, timeout="2s", max_bad_rows=2)
    report = write(result, "out")
    assert (report.rows, report.bad_rows) == (5, 2)
    assert db.read_text("out/*.jsonl").map(int).compute() == [0, 1, 3, 4, 6]
    hung, crashed = bad_rows("out")
    assert (hung.input, crashed.input) == (2, 5)
    assert "timeout=2 s" in hung.exception and "in hostile" in hung.traceback
    assert "SIGSEGV" in crashed.exception and "in string_at" in crashed.traceback


def test_a_time_limit_alone_fails_the_run():
    with pytest.raises(StepTimeoutError, match="partition 0, rows 2 to 3"):
        map_batches(db.range(4, 1), hostile, batch_size=2, timeout=1).compute()


class Broken:
    def __init__(self, when):
        assert when != "load", "no weights"
        self.when = when

    def __call__(self, batch):
        with open("calls", "a") as log:
            log.write(".")
        return None if self.when == "result" else self.typo


@pytest.mark.parametrize(
    ("when", "error", "said", "most_calls"),
    [
        ("load", AssertionError, "while making the step", 0),
        ("call", TooManyBadRowsError, "failed on every row so far", 220),
        ("result", RigError, "returned a NoneType", 1),
    ],
)
def test_a_broken_step_is_not_blamed_on_its_rows(when, error, said, most_calls):
    open("calls", "w").close()
    result = map_batches(db.range(10_000, 2), Broken, init_args=[when], max_bad_rows=0.99)
    with pytest.raises(error, match=said):
        result.compute()
    assert os.path.getsize("calls") <= most_calls


def positive(batch):
    assert (np.asarray(batch) > 0).all()
    return batch


@pytest.mark.parametrize("wrap", [lambda array: array, xr.DataArray])
def test_an_array_gets_the_fill_value(wrap):
    data = wrap(da.from_array(np.array([[1.0, 2], [3, -4], [5, 6]])))
    result = map_batches(data, positive, meta=data, max_bad_rows=1, fill_value=np.nan)
    np.testing.assert_array_equal(result.compute(), [[1, 2], [np.nan] * 2, [5, 6]])
    assert bad_rows()[-1].input == [3, -4]


def picky(batch):
    if 3 in batch or (os.path.exists("strict") and {6, 7} & set(batch)):
        raise ValueError("not this one")
    return batch


def test_a_resumed_run_neither_loses_nor_repeats_bad_rows():
    def pipeline(limit):
        return map_batches(db.range(8, 2), picky, max_bad_rows=limit)

    open("strict", "w").close()
    assert write(pipeline(3), "out").bad_rows == 3
    os.remove("out/part-00001.jsonl")
    with pytest.raises(TooManyBadRowsError, match="failed on 3 rows"):
        write(pipeline(2), "out")
    os.remove("strict")
    report = write(pipeline(2), "out")
    assert (report.resumed, report.rows, [row.input for row in bad_rows("out")]) == (1, 7, [3])


def verdicts(limit, partitions):
    """Of partitions given as (rows, bad rows), in turn."""
    placement = StepPlacement("f", "", "", len(partitions), None, False, limit, None)
    tally, record = Tally(placement), BadRow("f", 0, 0, None, 0, "", "").to_json()
    same = {"is_slow": False, "has_good_rows": True, "is_finished": True}
    same.update(expected=len(partitions), earlier_bad_rows=0, earlier_rows=0)
    notes = (
        {"partition": at, "rows": rows, "new": [record] * bad, "count": bad, **same}
        for at, (rows, bad) in enumerate(partitions)
    )
    return [tally.add(note) is not None for note in notes]


def test_a_fraction_is_of_all_rows():
    assert verdicts(0.01, [(100, 3), (100, 0), (100, 0)]) == [False] * 3
    assert verdicts(0.01, [(1, 1), (1000, 0)]) == [False] * 2
    assert verdicts(0.01, [(100, 3), (100, 0), (100, 1)]) == [False, False, True]
    assert verdicts(0.01, [(100, 21), *[(100, 0)] * 9])[0]


@pytest.mark.parametrize(
    ("arguments", "said"),
    [
        *(({"max_bad_rows": n}, "bad max_bad_rows") for n in (-1, 1.0, 2.5, True, "3", None)),
        *(({"timeout": t}, "bad timeout") for t in (0, -1, "soon", True, [], float("nan"))),
        ({"fill_value": 0, "max_bad_rows": 1}, "no fill_value with"),
        ({"data": da.ones(2), "max_bad_rows": 1}, "give fill_value"),
        ({"data": da.ones(2), "fill_value": 0}, "give max_bad_rows"),
        ({"data": da.ones(2), "max_bad_rows": 1, "fill_value": np.nan}, "does not fit"),
    ],
)
def test_bad_arguments(arguments, said):
    with pytest.raises(OptionError, match=said):
        map_batches(**{"data": db.range(4, 2), "step": picky, "meta": int, **arguments})
