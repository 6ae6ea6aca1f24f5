"""Embed paragraphs of text with a sentence model, from Parquet to Parquet.

    python examples/embed.py [SOURCE] [OUTPUT]

SOURCE has the columns `id` and `text`. If it does not exist, it is filled with 3,000 paragraphs of
Python's own documentation strings. The model runs on the GPUs, or on the CPU if there are none.
It needs torch, transformers, pandas and PyArrow.
"""

import argparse
import ast
import itertools
import sysconfig
from pathlib import Path

import dask.dataframe as dd
import pandas as pd
import pyarrow as pa
import torch
from distributed import Client

from dask_rig import LocalRigCluster, map_batches, probe

MODEL = "sentence-transformers/all-MiniLM-L6-v2"
META = {"id": "int64", "embedding": pd.ArrowDtype(pa.list_(pa.float32()))}


class Embed:
    def __init__(self, name):
        from transformers import AutoModel, AutoTokenizer

        self.device = "cuda" if torch.cuda.is_available() else "cpu"
        self.tokenizer = AutoTokenizer.from_pretrained(name)
        self.model = AutoModel.from_pretrained(name).to(self.device).eval()

    def __call__(self, batch):
        tokens = self.tokenizer(
            batch.text.tolist(), padding=True, truncation=True, max_length=128, return_tensors="pt"
        ).to(self.device)
        with torch.inference_mode():
            states = self.model(**tokens).last_hidden_state
        summed = (states * tokens.attention_mask.unsqueeze(-1)).sum(dim=1)
        return {"id": batch.id, "embedding": torch.nn.functional.normalize(summed)}


def documentation_paragraphs():
    for path in sorted(Path(sysconfig.get_path("stdlib")).glob("*.py")):
        for node in ast.walk(ast.parse(path.read_bytes())):
            if isinstance(node, ast.Module | ast.ClassDef | ast.FunctionDef):
                paragraphs = (ast.get_docstring(node) or "").split("\n\n")
                yield from (" ".join(each.split()) for each in paragraphs if len(each) > 40)


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("source", nargs="?", type=Path, default="paragraphs.parquet")
    parser.add_argument("output", nargs="?", type=Path, default="embeddings.parquet")
    paths = parser.parse_args()
    if not paths.source.exists():
        texts = list(itertools.islice(documentation_paragraphs(), 3000))
        table = pd.DataFrame({"id": range(len(texts)), "text": texts})
        dd.from_pandas(table, chunksize=250).to_parquet(paths.source)

    on = "gpu" if probe().gpus else "cpu"
    workers = {"cpu_workers": 1} if on == "gpu" else {"n_workers": 1, "threads_per_worker": 2}
    with LocalRigCluster(**workers) as cluster, Client(cluster):
        paragraphs = dd.read_parquet(paths.source)
        vectors = map_batches(paragraphs, Embed, init_args=[MODEL], batch_size=16, on=on, meta=META)
        vectors.to_parquet(paths.output)
    print(f"wrote {len(pd.read_parquet(paths.output)):,} embeddings to {paths.output}")


if __name__ == "__main__":
    main()
