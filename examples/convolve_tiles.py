"""Run a small convolutional network over an image of any size, from Zarr to Zarr.

    python examples/convolve_tiles.py [SOURCE] [OUTPUT]

SOURCE is an array of three channels, then rows, then columns. If it does not exist, it is filled
with noise. The network has random weights, and stands in for a segmentation model. It runs on the
GPUs, or on the CPU if there are none. It needs torch and Zarr.
"""

import argparse
from pathlib import Path

import dask.array as da
import torch
from distributed import Client
from torch import nn

from dask_rig import LocalRigCluster, map_tiles, probe, write

# How far a pixel of the result looks to each side: 2 in the first layer, and 1 in the second.
DEPTH = 3


class Segment:
    def __init__(self):
        torch.manual_seed(0)
        layers = nn.Conv2d(3, 8, 5, padding=2), nn.ReLU(), nn.Conv2d(8, 2, 3, padding=1)
        self.device = "cuda" if torch.cuda.is_available() else "cpu"
        self.model = nn.Sequential(*layers).to(self.device).eval()

    def __call__(self, tiles):
        with torch.inference_mode():
            return self.model(torch.from_numpy(tiles).to(self.device) / 255)


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("source", nargs="?", type=Path, default="image.zarr")
    parser.add_argument("output", nargs="?", type=Path, default="scores.zarr")
    paths = parser.parse_args()
    if not paths.source.exists():
        random = da.random.default_rng(0)
        noise = random.integers(256, size=(3, 1000, 1282), dtype="uint8", chunks=(3, 256, 256))
        noise.to_zarr(paths.source)

    on = "gpu" if probe().gpus else "cpu"
    workers = {"cpu_workers": 2} if on == "gpu" else {"n_workers": 1, "threads_per_worker": 1}
    with LocalRigCluster(**workers) as cluster, Client(cluster):
        image = da.from_zarr(paths.source)
        scores = map_tiles(image, Segment, depth={1: DEPTH, 2: DEPTH}, batch_size=4, on=on)
        print(write(scores, paths.output))


if __name__ == "__main__":
    main()
