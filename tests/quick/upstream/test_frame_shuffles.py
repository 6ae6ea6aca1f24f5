"""The shuffle that sorts once gives exactly what Dask's gives, at either end of a message."""

import asyncio
import decimal
from concurrent.futures import ThreadPoolExecutor

import numpy
import pandas
import pyarrow
import pytest
from distributed.shuffle._limiter import ResourceLimiter
from distributed.shuffle._shuffle import DataFrameShuffleRun
from tornado.ioloop import IOLoop

from dask_rig._upstream.frame_shuffles import PandasShuffleRun

ROWS = 240


def frame_of_many_types():
    n = numpy.arange(ROWS)
    words = [None if i % 7 == 0 else f"wörd {i % 13}" for i in n]
    columns = {
        "int": n.astype("int16"),
        "float": numpy.where(n % 5, n / 3, numpy.nan),
        "flag": n % 2 == 0,
        "nullable": pandas.array([i if i % 3 else None for i in n], "Int64"),
        "text": words,
        "arrow text": pandas.array(words, "string[pyarrow]"),
        "python text": pandas.array(words, "string[python]"),
        "objects": pandas.Series(words, dtype=object),
        "at first missing": pandas.Series([None] * 100 + [b"x"] * (ROWS - 100), dtype=object),
        "decimal": [decimal.Decimal(int(i)) for i in n],
        "category": pandas.Categorical(words),
        "time": pandas.date_range("2020", periods=ROWS, tz="Europe/Oslo"),
        "period": pandas.period_range("2020", periods=ROWS, freq="D"),
        "arrow": pandas.array(n, pandas.ArrowDtype(pyarrow.int32())),
        "to": (n * n // 7 % 6).astype("uint8"),
    }
    return pandas.DataFrame(columns)


def shuffle(sender, receiver, folder, frame, worker_for, disk=False, drop_column=True):
    """Each output, with the inputs arriving last first. One is empty, and one has a single row."""
    inputs = [frame[:90], frame[:0], frame[90:91], frame[91:]]

    def make(cls, name, threads):
        return cls(
            **dict.fromkeys(("span_id", "rpc", "scheduler")),
            worker_for=worker_for,
            column="to",
            meta=frame[:0],
            id="shuffle",
            run_id=1,
            local_address=name,
            directory=folder / name,
            executor=threads,
            digest_metric=lambda *_: None,
            memory_limiter_disk=ResourceLimiter(None),
            memory_limiter_comms=ResourceLimiter(None),
            disk=disk,
            drop_column=drop_column,
            loop=IOLoop.current(),
        )

    async def run(threads):
        source = make(sender, "source", threads)
        runs = {name: make(receiver, name, threads) for name in set(worker_for.values())}
        messages = {name: [] for name in runs}
        for number, part in reversed(list(enumerate(inputs))):
            for name, shard in source._shard_partition(part, number).items():
                messages[name].append(shard)
        for name, each in runs.items():
            await each.receive(messages[name][:1])
            await each.receive(messages[name][1:])
            await each.flush_receive()
        outputs = [runs[name]._get_output_partition(n, "key") for n, name in worker_for.items()]
        for each in (source, *runs.values()):
            await each.close()
        return outputs

    with ThreadPoolExecutor(1) as threads:
        return asyncio.run(run(threads))


FRAME = frame_of_many_types()
EVERY = {n: "ab"[n // 4] for n in range(7)}
CASES = {
    "in memory": (FRAME, EVERY),
    "on disk": (FRAME, EVERY, True),
    "keeping the column": (FRAME, EVERY, False, False),
    "only some outputs": (FRAME, {3: "a", 0: "b", 2: "a"}),
    "255 outputs": (FRAME[["int"]].assign(to=FRAME.int * 7 % 300), dict.fromkeys(range(255), "a")),
    "a negative output": (FRAME.assign(to=FRAME.to.astype(int) - 1), EVERY),
    "a named index": (FRAME.set_index("time"), EVERY),
    "two levels": (FRAME.set_index(["text", "int"]), EVERY, True),
    "no other column": (FRAME[["to"]], EVERY),
}


@pytest.mark.parametrize("case", CASES)
def test_the_outputs_are_dasks(tmp_path, case):
    ours, dasks = PandasShuffleRun, DataFrameShuffleRun
    right = shuffle(dasks, dasks, tmp_path, *CASES[case])
    assert sum(map(len, right)) > ROWS / 3
    for ends in (ours, ours), (ours, dasks), (dasks, ours):
        for found, wanted in zip(shuffle(*ends, tmp_path, *CASES[case]), right, strict=True):
            pandas.testing.assert_frame_equal(found, wanted, check_exact=True)


@pytest.mark.parametrize("disk", [False, True])
@pytest.mark.parametrize("outputs", [6, ROWS], ids=["joined", "of one shard"])
def test_an_output_holds_only_its_own_rows(tmp_path, disk, outputs):
    frame = FRAME[["float", "text"]].assign(to=numpy.arange(ROWS) % outputs)
    workers = dict.fromkeys(range(6), "a")
    *_, last = shuffle(PandasShuffleRun, PandasShuffleRun, tmp_path, frame, workers, disk)
    (text,) = last.text.array.__arrow_array__().chunks
    assert all(buffer.parent is None for buffer in text.buffers() if buffer)
    last.loc[last.index[0], "float"] = 1
