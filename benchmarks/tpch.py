"""The 22 TPC-H queries on Dask dataframes beside LocalCluster, with answers from DuckDB."""

import contextlib
import subprocess
import sys
import tempfile
from pathlib import Path

import duckdb
from harness import BESIDE_LOCAL_CLUSTER, HERE, compare_with_local_cluster, parse_arguments, sized

# pandas would hold these as Python objects.
PLAIN_TYPES = {"DECIMAL(15,2)": "DOUBLE", "DATE": "TIMESTAMP"}


def generate(folder):
    """Each table as a folder of Parquet files, and each query's answer as one file."""
    database = duckdb.connect()
    with tempfile.TemporaryDirectory() as raw:
        generator = Path(sys.executable).with_name("tpchgen-cli")
        size = "--scale-factor", sized("1", "0.01"), "--parts", sized("8", "2")
        subprocess.run([generator, "parquet", "--quiet", "--output-dir", raw, *size], check=True)
        for file in Path(raw).glob("*/*.parquet"):
            (table := folder / file.parent.name).mkdir(parents=True, exist_ok=True)
            rows = database.read_parquet(str(file))
            types = (PLAIN_TYPES.get(str(kind), kind) for kind in rows.types)
            casts = map("{0}::{1} as {0}".format, rows.columns, types)
            rows.project(", ".join(casts)).write_parquet(str(table / file.name))
    for table in filter(Path.is_dir, folder.iterdir()):
        database.read_parquet(str(table / "*.parquet")).create_view(table.name)
    for number, query in enumerate((HERE / "tpch_queries.sql").read_text().split(";")[:-1], 1):
        database.sql(query).write_parquet(str(folder / f"q{number}.parquet"))


def main():
    arguments = parse_arguments(
        __doc__, data={"help": "a folder to keep the data in between runs"}, **BESIDE_LOCAL_CLUSTER
    )
    kept = arguments.data and contextlib.nullcontext(arguments.data)
    with kept or tempfile.TemporaryDirectory() as folder:
        if not Path(folder, "q22.parquet").exists():
            generate(Path(folder))
        names = [f"q{number}" for number in sized(range(1, 23), (3, 6, 13))]
        compare_with_local_cluster("TPC-H", "tpch_case.py", names, arguments, folder=folder)


if __name__ == "__main__":
    main()
