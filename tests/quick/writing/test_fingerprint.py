"""A script's fingerprint is the same in another process, and changes with what it computes."""

import json
import subprocess
import sys

import pytest

SCRIPT = '''
import argparse, dataclasses, enum, functools, json, pathlib, re, sys, threading
import dask, dask.array as da, dask.bag as db, dask.dataframe as dd
import numpy as np, pandas as pd, xarray as xr
import helpers
from dask_rig import map_batches
from dask_rig.writing.fingerprint import fingerprints_of
from dask_rig.writing.graph import WriteGraph
from dask_rig.writing.sinks.jsonl import JsonLinesSink
#unrelated
args, CONFIG = argparse.Namespace(gain=1, workers=2), {"bias": 1, "queue": "a"}
SCALE, WORDS, PATTERN = 2, {"a", "b", "c", "d"}, re.compile("a+")


class Mode(enum.Enum):
    FAST = "fast"


@dataclasses.dataclass
class Settings:
    depth: int = 3
    mode: Mode = Mode.FAST


@functools.cache
def table(size=4):
    return np.arange(size)


def offset(by):
    return lambda value: value + by


class Model:
    """A model."""

    def __init__(self, settings):
        self.lock = threading.Lock()

    @staticmethod
    def clean(batch):
        return helpers.clean(batch) if "x" in {"x", "y", "z"} else PATTERN

    def __call__(self, batch):
        return self.clean(batch) * SCALE + table()[len(WORDS)] * args.gain + CONFIG["bias"]


def step(data, meta):
    return map_batches(data, Model, init_args=[Settings(depth=5)], meta=meta, batch_size=8)


frame = dd.read_parquet("in").map_partitions(offset(7), meta={"x": int})
array = da.from_array(np.arange(12.0).reshape(6, 2), chunks=2, lock=True)
delayed = dd.from_delayed([dask.delayed(pd.DataFrame)({"x": [n]}) for n in range(3)], {"x": int})
with dask.config.set({"dataframe.shuffle.method": "p2p"}):
    collections = {
        "frame": step(frame, frame).optimize(),
        "shuffled": step(frame.shuffle("x").merge(delayed), frame).optimize(),
        "array": step(array.map_overlap(offset(7), 1) + da.from_zarr("z"), float),
        "xarray": step(xr.open_zarr("x").v.data, float),
        "bag": step(db.from_sequence([{"p": pathlib.Path("a")}] * 4, 2).map(offset(7)), None),
    }
found = {}
for name, collection in collections.items():
    graph = WriteGraph([collection], JsonLinesSink())
    found[name] = next(fingerprints_of(graph.blocks(), {}))[1].parts
print(json.dumps(found))
'''
HELPERS = (
    "LIMIT = 1\n\ndef clean(batch):\n    return batch.clip(LIMIT)\n\ndef unused():\n    return 0\n"
)


@pytest.fixture(scope="module")
def parts_of(tmp_path_factory):
    import dask.array as da
    import dask.dataframe as dd
    import pandas as pd
    import xarray as xr

    folder = tmp_path_factory.mktemp("script")
    dd.from_pandas(pd.DataFrame({"x": range(6)}), 3).to_parquet(folder / "in")
    da.ones((6, 2), chunks=2).to_zarr(folder / "z")
    xr.Dataset({"v": ("t", da.ones(4, chunks=2))}).to_zarr(folder / "x", consolidated=False)

    def run(name, *edits):
        texts = {name: SCRIPT, "helpers.py": HELPERS}
        for old, new in edits:
            assert old in "".join(texts.values())
            texts = {file: text.replace(old, new) for file, text in texts.items()}
        for file, text in texts.items():
            (folder / file).write_text(text)
        command = [sys.executable, "-B", "-W", "ignore", name]
        return json.loads(subprocess.check_output(command, cwd=folder, timeout=120))

    run.first = run("script.py")
    return run


def changed(before, after):
    return {
        name: {p for p in parts if parts[p] != after[name].get(p)} for name, parts in before.items()
    }


def test_unrelated_edits_change_nothing(parts_of):
    edited = parts_of(
        "renamed.py",
        ("#unrelated", "\n\nclean = 'another name'\ndef other():\n    pass\n"),
        ("A model.", "A better description."),
        ("return 0", "return 1"),
        ("workers=2", "workers=9"),
        ('"queue": "a"', '"queue": "b"'),
        ("def clean(batch):\n    return", "def clean(batch):\n    # A comment.\n    return"),
        ("batch_size=8", "batch_size=16, on='cpu', timeout=5"),
    )
    assert changed(parts_of.first, edited) == {name: set() for name in edited}


def test_each_change_is_named(parts_of):
    edits = {
        ("PATTERN = 2,", "PATTERN = 3,"): "the global SCALE",
        ('"c", "d"', '"c", "e"'): "the global WORDS",
        ("gain=1", "gain=2"): "the global args",
        ('"bias": 1', '"bias": 2'): "the global CONFIG",
        ("LIMIT = 1", "LIMIT = 2"): "the global LIMIT",
        ("batch.clip", "batch.round"): "the code of clean",
        ("size=4", "size=5"): "the values that table was defined with",
        ("* SCALE +", "* SCALE -"): "the code of Model.__call__",
        ("depth=5", "depth=6"): "the step Model or its arguments",
        ("offset(7)", "offset(8)"): "the values that offset.<locals>.<lambda> was defined with",
    }
    found = changed(parts_of.first, parts_of("script.py", *edits))
    assert found["frame"] == found["array"] == found["bag"] == set(edits.values())
