"""The TPC-H queries on one cluster, in a fresh process. tpch.py runs it for each side."""

import json
import sys
from pathlib import Path

import dask.dataframe as dd
import pandas
from measuring import metered_cluster
from tpch_queries import QUERIES

case = json.loads(sys.argv[1])


class Tables:
    def __getattr__(self, name):
        return dd.read_parquet(Path(case["folder"], name))


def check(name, answer):
    right = pandas.read_parquet(Path(case["folder"], f"{name}.parquet"))
    if not isinstance(answer, pandas.DataFrame):
        answer = pandas.DataFrame([[answer]])
    answer = answer.reset_index(drop=True).set_axis(right.columns, axis=1)
    pandas.testing.assert_frame_equal(answer, right, check_dtype=False, rtol=1e-9, obj=name)


def main():
    with metered_cluster(case) as meter:
        for name in case["only"]:
            check(name, meter.time(name, lambda query=QUERIES[name]: query(Tables()).compute()))
            meter.wait_until_empty()
        return {**meter.figures, "peak": meter.peak}


if __name__ == "__main__":
    print(json.dumps(main()))
