"""Waiting for a cluster's workers, and opening the connections between them."""

import os
import time
from collections.abc import Callable
from typing import Any

from distributed import Client, wait

from dask_cuda.utils.devices import get_n_gpus

_POLL_SECONDS = 0.1


def wait_workers(
    client: Client,
    min_timeout: float = 10,
    seconds_per_gpu: float = 2,
    n_gpus: int | None = None,
    timeout_callback: Callable[[], object] | None = None,
) -> bool:
    """Whether the cluster reached `n_gpus` workers, by default this host's GPUs, in time."""
    wanted = n_gpus or get_n_gpus()
    shortest = float(os.environ.get("DASK_CUDA_WAIT_WORKERS_MIN_TIMEOUT", min_timeout))
    deadline = time.monotonic() + max(shortest, seconds_per_gpu * wanted)
    while len(client.scheduler_info(n_workers=-1)["workers"]) != wanted:
        if time.monotonic() > deadline:
            if timeout_callback is not None:
                timeout_callback()
            return False
        time.sleep(_POLL_SECONDS)
    return True


def all_to_all(client: Client) -> Any:
    """Have every worker fetch a value from every other."""

    async def exchange() -> None:
        workers = list(await client.nthreads())
        values = [client.submit(bytes, 1, workers=[w], pure=False) for w in workers]
        await wait([client.submit(len, values, workers=[w], pure=False) for w in workers])

    return client.sync(exchange)
