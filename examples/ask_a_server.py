"""Send each row of a table to a model server, many at a time, from Parquet to Parquet.

    python examples/ask_a_server.py URL SOURCE [OUTPUT]

SOURCE has the columns `id` and `text`. The server is sent `{"text": ...}` in a POST, and answers
with a JSON object, whose fields become columns. It needs aiohttp, pandas and PyArrow.
"""

import argparse

import aiohttp
import dask.dataframe as dd
from distributed import Client

from dask_rig import LocalRigCluster, map_batches, write


class Ask:
    def __init__(self, url):
        self.url, self.session = url, aiohttp.ClientSession(raise_for_status=True)

    async def __call__(self, batch):
        async with self.session.post(self.url, json={"text": batch.text.item()}) as response:
            return [await response.json()]


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("url")
    parser.add_argument("source")
    parser.add_argument("output", nargs="?", default="answers.parquet")
    given = parser.parse_args()

    with LocalRigCluster(n_workers=1, gpus="none") as cluster, Client(cluster):
        answers = map_batches(
            dd.read_parquet(given.source),
            Ask,
            init_args=[given.url],
            batch_size=1,
            concurrency=32,
            keep="id",
            timeout="30s",
            max_bad_rows=10,
        )
        print(write(answers, given.output))


if __name__ == "__main__":
    main()
