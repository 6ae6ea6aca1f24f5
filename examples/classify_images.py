"""Classify a folder of images with ResNet-50, and set aside the files that cannot be read.

    python examples/classify_images.py FOLDER [OUTPUT]

It writes each file's path and the model's 1,000 logits as Parquet. The model runs on the GPUs, or
on the CPU if there are none. It needs torch, transformers, Pillow, pandas and PyArrow.
"""

import argparse
from pathlib import Path

import dask.dataframe as dd
import numpy as np
import pandas as pd
import torch
from distributed import Client
from PIL import Image, ImageOps

from dask_rig import LocalRigCluster, bad_rows, map_batches, probe, write

MODEL = "microsoft/resnet-50"
MEAN, STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)


def read_image(path):
    with Image.open(path) as image:
        return np.asarray(ImageOps.fit(image.convert("RGB"), (224, 224)))


def decode(batch):
    return {"pixels": [read_image(path) for path in batch.path]}


class Classify:
    def __init__(self, name):
        from transformers import AutoModelForImageClassification

        self.device = "cuda" if torch.cuda.is_available() else "cpu"
        self.model = AutoModelForImageClassification.from_pretrained(name).to(self.device).eval()
        self.mean, self.std = torch.tensor([MEAN, STD], device=self.device)

    def __call__(self, batch):
        pixels = torch.from_numpy(np.stack(batch.pixels)).to(self.device)
        with torch.inference_mode():
            return self.model(((pixels / 255 - self.mean) / self.std).permute(0, 3, 1, 2))


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("folder", type=Path)
    parser.add_argument("output", nargs="?", default="logits.parquet")
    paths = parser.parse_args()
    files = sorted(str(path) for path in paths.folder.resolve().rglob("*") if path.is_file())
    if not files:
        parser.error(f"{paths.folder} has no files; give a folder of images")

    on = "gpu" if probe().gpus else "cpu"
    workers = {"cpu_workers": 2} if on == "gpu" else {"n_workers": 1, "threads_per_worker": 1}
    with LocalRigCluster(**workers) as cluster, Client(cluster):
        table = dd.from_pandas(pd.DataFrame({"path": files}), chunksize=8)
        images = map_batches(table, decode, on="cpu", keep="path", max_bad_rows=10)
        logits = map_batches(images, Classify, init_args=[MODEL], batch_size=16, on=on, keep="path")
        print(write(logits, paths.output))
    for row in bad_rows(paths.output):
        print("left out", row.input["path"], row.exception)


if __name__ == "__main__":
    main()
