"""Embed paragraphs of text with a sentence model, and rerank those that are close to a query.

    python examples/embed.py [SOURCE] [OUTPUT] [--query TEXT]

SOURCE is Parquet with the columns `id` and `text`. If it does not exist, it is filled with 3,000
paragraphs of Python's own documentation strings. The models run on the GPUs, or on the CPU if
there are none. It needs torch, transformers, pandas and PyArrow.
"""

import argparse
import ast
import itertools
import sysconfig
from pathlib import Path

import dask.dataframe as dd
import pandas as pd
import torch
from distributed import Client

from dask_rig import LocalRigCluster, map_batches, probe, write

EMBEDDER = "sentence-transformers/all-MiniLM-L6-v2"
RERANKER = "cross-encoder/ms-marco-MiniLM-L6-v2"
LEAST_SIMILARITY = 0.2
TOKENS = {"padding": True, "truncation": True, "max_length": 128, "return_tensors": "pt"}


class Embed:
    def __init__(self, query=None):
        from transformers import AutoModel, AutoTokenizer

        self.device = "cuda" if torch.cuda.is_available() else "cpu"
        self.tokenizer = AutoTokenizer.from_pretrained(EMBEDDER)
        self.model = AutoModel.from_pretrained(EMBEDDER).to(self.device).eval()
        self.query = self.embed([query])[0] if query else None

    def embed(self, texts):
        tokens = self.tokenizer(texts, **TOKENS).to(self.device)
        with torch.inference_mode():
            states = self.model(**tokens).last_hidden_state
        summed = (states * tokens.attention_mask.unsqueeze(-1)).sum(dim=1)
        return torch.nn.functional.normalize(summed)

    def __call__(self, batch):
        vectors = self.embed(batch.text.tolist())
        if self.query is None:
            return {"embedding": vectors}
        return {"embedding": vectors, "similarity": vectors @ self.query}


class Rerank:
    def __init__(self, query):
        from transformers import AutoModelForSequenceClassification, AutoTokenizer

        self.query, self.device = query, "cuda" if torch.cuda.is_available() else "cpu"
        self.tokenizer = AutoTokenizer.from_pretrained(RERANKER)
        model = AutoModelForSequenceClassification.from_pretrained(RERANKER)
        self.model = model.to(self.device).eval()

    def __call__(self, batch):
        tokens = self.tokenizer([self.query] * len(batch), batch.text.tolist(), **TOKENS)
        with torch.inference_mode():
            return {"score": self.model(**tokens.to(self.device)).logits[:, 0]}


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
    parser.add_argument("--query", help="keep the paragraphs that are like this, and score them")
    given = parser.parse_args()
    if not given.source.exists():
        texts = list(itertools.islice(documentation_paragraphs(), 3000))
        table = pd.DataFrame({"id": range(len(texts)), "text": texts})
        dd.from_pandas(table, chunksize=250).to_parquet(given.source)

    on = "gpu" if probe().gpus else "cpu"
    workers = {"cpu_workers": 1} if on == "gpu" else {"n_workers": 1, "threads_per_worker": 1}
    with LocalRigCluster(**workers) as cluster, Client(cluster):
        usual = {"init_args": [given.query], "batch_size": 16, "on": on}
        result = map_batches(dd.read_parquet(given.source), Embed, keep=["id", "text"], **usual)
        if given.query:
            close = result[result.similarity > LEAST_SIMILARITY]
            result = map_batches(close, Rerank, columns="text", keep=list(close.columns), **usual)
        print(write(result, given.output))
    if given.query:
        print(pd.read_parquet(given.output).nlargest(5, "score")[["score", "text"]])


if __name__ == "__main__":
    main()
