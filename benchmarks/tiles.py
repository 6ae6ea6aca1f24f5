"""A filter over a Zarr image, to Zarr: the workers' peak memory as the image grows ten times."""

import itertools
import os
import sys
import tempfile
from pathlib import Path

import numpy as np
import zarr
from harness import contender, environment, medians, parse_arguments, print_table, sized

TILE = sized(1024, 32)
#: In tiles. A wide image is the worst case for work that goes row by row.
SHAPES = sized({"small": (6, 7), "larger": (20, 21), "wider": (6, 70)}, {"small": (2, 3)})
WAYS = "map_overlap, to_zarr", "map_tiles, to_zarr", "map_tiles, write"


def make_image(path, rows, columns):
    """Every chunk is a link to the first."""
    shape = rows * TILE, columns * TILE
    image = zarr.create_array(path, shape=shape, chunks=(TILE, TILE), dtype="float32")
    image[:TILE, :TILE] = np.add.outer(np.arange(TILE), np.arange(TILE)) % 251
    for row, column in list(itertools.product(range(rows), range(columns)))[1:]:
        (path / f"c/{row}").mkdir(exist_ok=True)
        os.link(path / "c/0/0", path / f"c/{row}/{column}")


def main(folder):
    arguments = parse_arguments(__doc__)
    env = {**environment(), "CUDA_VISIBLE_DEVICES": ""}
    for name, (rows, columns) in SHAPES.items():
        if arguments.only not in name:
            continue
        make_image(source := folder / name, rows, columns)
        case = {"tool": "dask-rig", "options": {}, "source": str(source)}
        ways = {
            way: contender("tiles_case.py", sys.executable, {**case, "way": way}, env)
            for way in WAYS
        }
        print_table(
            f"The {name} image: {rows} by {columns} tiles of {TILE} by {TILE} float32",
            medians(ways, arguments.repeat, warm_up=False),
            {"time": "s", "cpu": "s", "peak": "MiB", "rest": "MiB"},
        )


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(scratch))
