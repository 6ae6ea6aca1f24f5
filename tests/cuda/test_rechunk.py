"""A P2P rechunk of CuPy arrays, whose shards rest on the host."""

import dask.array as da
import dask.config
import numpy
import pytest
from support.clusters import running
from support.simulator import MiB

ROWS, WIDTH, INPUTS = 8, MiB, 24


def rows_of(block_id=None):
    import cupy

    values = numpy.arange(ROWS, dtype="u1")[:, None] + numpy.uint8(ROWS * block_id[0])
    return cupy.asarray(values + (numpy.arange(WIDTH) % 3).astype("u1"))


def first_columns(block):
    return block.get()[:, :1].copy()


@pytest.mark.sim("two", "--memory", "128MiB", "--context-memory", "32MiB")
@pytest.mark.parametrize(
    "options", [{"n_workers": 1}, {}, {"shuffle_in_memory": False}], ids=["one", "two", "on disk"]
)
def test_an_array_larger_than_the_cards_is_rechunked(options):
    import cupy

    chunks, meta = ((ROWS,) * INPUTS, (WIDTH,)), cupy.empty((0, 0), "u1")
    rows = da.map_blocks(rows_of, chunks=chunks, dtype="u1", meta=meta)
    with running(**options), dask.config.set({"array.chunk-size": "8MiB"}):
        columns = rows.rechunk((-1, WIDTH // 32), method="p2p")
        on_host = numpy.empty((0, 0), "u1")
        got = columns.map_blocks(first_columns, chunks=(ROWS * INPUTS, 1), meta=on_host).compute()
    wanted = numpy.arange(ROWS * INPUTS)[:, None] + numpy.arange(0, WIDTH, WIDTH // 32) % 3
    numpy.testing.assert_array_equal(got, wanted)
