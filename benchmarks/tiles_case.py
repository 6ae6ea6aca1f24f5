"""One run for tiles.py."""

import json
import sys
import tempfile

import dask.array as da
import numpy as np
import zarr
from measuring import metered_cluster

from dask_rig import map_tiles, write

DEPTH = 16


def differences(tile):
    result = tile.copy()
    result[DEPTH:, DEPTH:] -= tile[:-DEPTH, :-DEPTH]
    return result


def run(way, source, output):
    image = da.from_zarr(source)
    if way.startswith("map_overlap"):
        result = image.map_overlap(differences, depth=DEPTH, boundary="none", meta=image)
    else:
        result = map_tiles(image, differences, depth=DEPTH, on="cpu")
    if way.endswith("write"):
        write(result, output, progress=False)
    else:
        result.to_zarr(output)


def main(case):
    with tempfile.TemporaryDirectory() as output, metered_cluster(case) as meter:
        meter.client.run(exec, "import zarr", {})
        rest = meter.memory()
        meter.time("time", lambda: run(case["way"], case["source"], output))
        figures = {**meter.figures, "peak": meter.peak, "rest": rest}
        source, found = zarr.open_array(case["source"]), zarr.open_array(output)
        corner = tuple(slice(-2 * each, None) for each in source.chunks)
        expected = differences(source[corner])[DEPTH:, DEPTH:]
        np.testing.assert_array_equal(found[corner][DEPTH:, DEPTH:], expected)
    print(json.dumps(figures))


if __name__ == "__main__":
    main(json.loads(sys.argv[1]))
