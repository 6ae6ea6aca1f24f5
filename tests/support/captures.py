"""Capturing CUDA graphs, and keeping a worker's own threads busy meanwhile."""

import contextlib

from distributed import Event, wait

from support.clusters import on
from support.libraries import full, total
from support.processes import wait_until
from support.simulator import MiB, checked
from support.stores import ask, moves

#: Workers that share a card, so that values also go by CUDA IPC.
TWO_WORKERS = {"gpus": [0], "workers_per_gpu": 2, "device_memory_limit": "16MiB"}
FIRST, SECOND = "gpu0-0", "gpu0-1"


@contextlib.contextmanager
def by_driver(is_blocking=False):
    """In the global mode, which is the strictest, and torch's default."""
    from cuda.bindings import driver

    stream = checked(driver.cuStreamCreate(0 if is_blocking else 1))
    checked(driver.cuStreamBeginCapture(stream, driver.CUstreamCaptureMode(0)))
    try:
        yield
    finally:
        checked(driver.cuStreamEndCapture(stream))


@contextlib.contextmanager
def by_cupy():
    import cupy

    with cupy.cuda.Stream(non_blocking=True) as stream:
        stream.begin_capture(cupy.cuda.runtime.streamCaptureModeGlobal)
        try:
            yield
        finally:
            stream.end_capture()


@contextlib.contextmanager
def by_torch():
    import torch

    counter = torch.zeros(1, device="cuda")
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        counter += 1
        yield
    graph.replay()
    assert counter.item() == 1


CAPTURES = {
    "driver": by_driver,
    "blocking stream": lambda: by_driver(is_blocking=True),
    "cupy": by_cupy,
    "torch": by_torch,
}


def capture_between(kind, begun, may_end, *_):
    with CAPTURES[kind]():
        begun.set()
        assert may_end.wait(90)
    return "captured"


@contextlib.contextmanager
def capturing(client, kind, *inputs):
    """A task of the first worker captures throughout the block, and must succeed."""
    begun, may_end = Event(), Event()
    task = client.submit(capture_between, kind, begun, may_end, *inputs, workers=[FIRST])
    wait_until(lambda: begun.is_set() or task.done(), 90)
    try:
        yield
    finally:
        may_end.set()
    assert task.result(90) == "captured"


def _reload(store, key):
    entry = store._entries[key]
    store.tiers.load(entry)
    return entry.is_on_device


def check_capture_survives(client, kind, library="numba"):
    """On a cluster of `TWO_WORKERS`."""

    def make(name, byte):
        return client.submit(full, library, 2, byte, workers=[name], pure=False)

    for name in (FIRST, SECOND):  # Only a value that has room goes by IPC.
        ask(client, name, lambda store: store.tiers.spill_from_device())
    own, doomed, held = (make(FIRST, byte) for byte in (1, 2, 3))
    arriving = make(SECOND, 4)
    wait([own, doomed, held, arriving])
    spills = ask(client, FIRST, moves, "device-to-host")
    with capturing(client, kind, held):
        # Sent by IPC and through the host, though the task has it; then received, and freed.
        assert on(client, SECOND, total, library, own) == 2 * MiB
        assert total(library, held.result(60)) == 6 * MiB
        later = client.submit(total, library, arriving, workers=[FIRST], pure=False)
        wait_until(lambda: ask(client, FIRST, lambda store, key: key in store, arriving.key))
        doomed.release()
        wait_until(lambda: not ask(client, FIRST, lambda store, key: key in store, doomed.key))
        assert ask(client, FIRST, lambda store: store.tiers.spill_from_device())
        assert ask(client, FIRST, _reload, own.key)
    assert later.result(60) == 8 * MiB and on(client, FIRST, total, library, own) == 2 * MiB
    assert ask(client, FIRST, moves, "device-to-host") >= spills + 3
