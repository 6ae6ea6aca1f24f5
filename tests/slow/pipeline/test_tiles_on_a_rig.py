"""`map_tiles` on simulated GPUs, fed by a CPU worker."""

import collections

import dask.array as da
import numpy as np
import pytest
import zarr
from support.clusters import running

from dask_rig import here, map_tiles, write


class Shift:
    def __init__(self, log):
        self.log = log
        self.note("load")

    def note(self, what):
        with self.log.open("a") as file:
            print(here().name, what, file=file)

    def __call__(self, stack):
        self.note(len(stack))
        return np.roll(stack, (1, -1), axis=(1, 2))


@pytest.mark.sim("two")
def test_all_tiles_run_on_gpu_workers_in_stacks(tmp_path, monkeypatch):
    # So that the chunks are read again for each row, as those of a large image are.
    monkeypatch.setattr("dask_rig.pipeline.tiles.rereading._MOST_BYTES", 0)
    image = np.arange(48 * 99, dtype="f4").reshape(48, 99)
    da.from_array(image, 8).to_zarr(tmp_path / "in")
    with running(cpu_workers=1):
        for name, save in {"write": write, "to_zarr": da.to_zarr}.items():
            log, source = tmp_path / f"{name}.log", da.from_zarr(tmp_path / "in") * 2
            options = {"depth": 1, "boundary": "periodic", "batch_size": 4, "init_args": [log]}
            save(map_tiles(source, Shift, **options), tmp_path / name)
            np.testing.assert_array_equal(
                zarr.open_array(tmp_path / name), np.roll(image * 2, (1, -1), axis=(0, 1))
            )
            notes = collections.Counter(map(tuple, map(str.split, log.read_text().splitlines())))
            assert {worker for worker, _ in notes} == {"gpu0", "gpu1"}
            assert notes.pop(("gpu0", "load")) == notes.pop(("gpu1", "load")) == 1
            sizes = [int(size) for _, size in notes.elements()]
            # One more shows what the step returns.
            assert sum(sizes) == 6 * 13 + 1 and 4 * sizes.count(4) > sum(sizes) / 2, sizes
