"""How near two kinds of step come to their ideal rate: an async client, and chained GPU steps.

The GPUs are simulated. A rate is from the first call to the end of the last.
"""

import asyncio
import functools
import os
import subprocess
import sys
import tempfile
import time

import dask.dataframe as dd
import numpy as np
import pandas as pd
from harness import environment, medians, parse_arguments, print_table, sized

from dask_rig import LocalRigCluster, map_batches, write

LATENCY, CONCURRENCY, CALLS = 0.2, 32, sized(3200, 32)
GPUS, COSTS, LOAD_SECONDS, PARTITIONS = 4, (0.1, 0.3), sized(0.5, 0), sized(300, 4)
UNITS = {"rate": "% of ideal", "most in flight": "calls", "first on": "GPUs", "second on": "GPUs"}


def serve():
    """Each answer says when its request came and went, and how many were in flight."""
    from aiohttp import web

    in_flight = set()

    async def answer(request):
        in_flight.add(own := object())
        found = {"began": time.time(), "in_flight": len(in_flight)}
        await asyncio.sleep(LATENCY)
        in_flight.remove(own)
        return web.json_response({**found, "x": int(await request.text()), "ended": time.time()})

    async def main():
        (application := web.Application()).router.add_post("/", answer)
        await (runner := web.AppRunner(application)).setup()
        await web.TCPSite(runner, "127.0.0.1", 0).start()
        print(runner.addresses[0][1], flush=True)
        await asyncio.to_thread(sys.stdin.read)

    asyncio.run(main())


class Ask:
    def __init__(self, port):
        import aiohttp

        self.session = aiohttp.ClientSession(f"http://127.0.0.1:{port}")

    async def __call__(self, batch):
        async with self.session.post("/", data=str(batch.x.item())) as response:
            return [await response.json()]


class Wait:
    def __init__(self, name, seconds):
        time.sleep(LOAD_SECONDS)
        self.name, self.seconds = name, seconds

    def __call__(self, batch):
        began = time.time()
        time.sleep(self.seconds)
        times = {"began": batch.began.fillna(began), "ended": time.time()}
        return batch.assign(**times, **{self.name: os.getpid()})


def result_of(frame, rows, how):
    if how == "compute":
        found = frame.compute()
    else:
        with tempfile.TemporaryDirectory() as folder:
            write(frame, folder, progress=False)
            found = pd.read_parquet(folder)
    assert found.x.tolist() == list(range(rows))
    return found, found.ended.max() - found.began.min()


def ask_server(port, partitions, how):
    frame = dd.from_pandas(pd.DataFrame({"x": range(CALLS)}), partitions)
    meta = {"began": float, "in_flight": int, "x": int, "ended": float}
    settings = {"init_args": [port], "batch_size": 1, "concurrency": CONCURRENCY, "meta": meta}
    found, seconds = result_of(map_batches(frame, Ask, **settings), CALLS, how)
    ideal = CALLS / CONCURRENCY * LATENCY
    return {"rate": 100 * ideal / seconds, "most in flight": found.in_flight.max()}


def chain(how):
    table = pd.DataFrame({"x": range(PARTITIONS), "began": np.nan, "ended": np.nan, "a": 0, "b": 0})
    frame = dd.from_pandas(table, PARTITIONS)
    for name, seconds in zip("ab", COSTS, strict=True):
        frame = map_batches(frame, Wait, init_args=[name, seconds], meta=table)
    found, seconds = result_of(frame, PARTITIONS, how)
    rate = 100 * PARTITIONS * sum(COSTS) / GPUS / seconds
    return {"rate": rate, "first on": found.a.nunique(), "second on": found.b.nunique()}


def async_calls(repeat):
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    layouts = sized([(1, "write"), (800, "write"), (800, "compute")], [(4, "write")])
    with subprocess.Popen([*sys.orig_argv, "serve"], **pipes) as server:
        port = int(server.stdout.readline())
        cases = {
            f"{n} partitions, {how}": functools.partial(ask_server, port, n, how)
            for n, how in layouts
        }
        title = f"{CALLS} async calls of {LATENCY} s, {CONCURRENCY} at once"
        show(title, cases, repeat, gpus="none", n_workers=2)


def chained_steps(repeat):
    cases = {how: functools.partial(chain, how) for how in ("write", "compute")}
    title = f"Chained steps of {COSTS[0]} and {COSTS[1]} s, on {GPUS} GPUs"
    show(title, cases, repeat, n_workers=GPUS, cpu_workers=1)


def show(title, cases, repeat, **workers):
    with LocalRigCluster(**workers, dashboard_address=None) as cluster, cluster.get_client():
        print_table(title, medians(cases, repeat, warm_up=False), UNITS, higher_is_better=["rate"])


def main():
    arguments = parse_arguments(__doc__)
    for section in async_calls, chained_steps:
        if arguments.only in section.__name__:
            section(arguments.repeat)


if __name__ == "__main__":
    if "serve" in sys.argv:
        serve()
    elif "simulated" in sys.argv:
        main()
    else:
        sys.exit(subprocess.call([*sys.orig_argv, "simulated"], env=environment("eight")))
