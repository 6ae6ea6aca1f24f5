"""What the store must leave alone: a task's updates in place, and its CUDA graph captures."""

import ctypes
import threading

import numpy
import pytest
from distributed import Event, get_worker, wait
from support.captures import (
    FIRST,
    SECOND,
    TWO_WORKERS,
    by_driver,
    capturing,
    check_capture_survives,
)
from support.clusters import on, running, workers
from support.libraries import full, total
from support.processes import wait_until
from support.shared_machine import machine_fixture
from support.simulator import MiB, checked, use_first_gpu
from support.stores import ask, spill_to_disk

pytestmark = pytest.mark.shared_sim("one")


@machine_fixture
def client():
    use_first_gpu()
    with running(**TWO_WORKERS, shared_filesystem=True) as (_, client):
        client.amm.stop()
        yield client


def fill(array, byte):
    """On a stream of its own. The simulator does it only when something waits for that."""
    from cuda.bindings import driver

    stream, pointer = checked(driver.cuStreamCreate(1)), array.gpu_data.device_pointer_value
    checked(driver.cuMemsetD8Async(pointer, byte, array.size, stream))


def new_state():
    return {"weights": full("numba", 2, 0), "host": numpy.zeros(3), "steps": 0}


def update(state, byte):
    fill(state["weights"], byte)
    state["host"] += byte
    state["steps"] += 1


def summary(state):
    return total("numba", state["weights"]) / (2 * MiB), state["host"][0], state["steps"]


def spill(client, tier):
    leave = spill_to_disk if tier == "disk" else lambda store: store.tiers.spill_from_device()
    ask(client, FIRST, leave)


@pytest.mark.parametrize("before", ["host", "disk"])
@pytest.mark.parametrize("after", ["device", "host", "disk"])
def test_an_update_reaches_every_reader_from_every_tier(client, before, after):
    wait(state := client.submit(new_state, workers=[FIRST], pure=False))
    spill(client, before)
    on(client, FIRST, update, state, 7)
    if after != "device":
        spill(client, after)
    assert summary(state.result(60)) == (7, 7, 1)
    assert on(client, SECOND, summary, state) == on(client, FIRST, summary, state) == (7, 7, 1)


def test_an_update_outlives_its_tasks_error_and_may_come_by_run(client):
    def update_and_fail(state):
        update(state, 3)
        raise KeyError

    wait(state := client.submit(new_state, workers=[FIRST], pure=False))
    spill(client, "disk")
    with pytest.raises(KeyError):
        on(client, FIRST, update_and_fail, state)
    spill(client, "host")
    ask(client, FIRST, lambda store, key: update(store[key], 4), state.key)
    spill(client, "disk")
    assert on(client, FIRST, summary, state) == (4, 7, 2)


class Trainer:
    def __init__(self, state, part):
        self.kept = state if part == "whole" else state["weights"]

    def step(self, byte):
        update(self.kept, byte) if type(self.kept) is dict else fill(self.kept, byte)

    def let_go(self):
        del self.kept

    def capture(self):
        with by_driver(is_blocking=True):
            threading.Event().wait(1.5)  # The context is checked each second.


@pytest.mark.parametrize(("part", "right"), [("whole", (9, 9, 1)), ("array", (9, 0, 0))])
def test_an_actors_update_of_an_evicted_value_is_kept(client, part, right):
    state = client.submit(new_state, workers=[FIRST], pure=False)
    trainer = client.submit(Trainer, state, part, actor=True, workers=[FIRST]).result(60)
    spill(client, "disk")
    trainer.step(9).result(60)
    trainer.let_go().result(60)
    spill(client, "disk")
    assert ask(client, FIRST, lambda store: store.usage()["device"]) == 0
    assert on(client, SECOND, summary, state) == on(client, FIRST, summary, state) == right


def test_a_result_that_its_task_also_kept_follows_that_copy(client):
    def make_and_keep():
        get_worker().kept = new_state()
        return get_worker().kept

    wait(state := client.submit(make_and_keep, workers=[FIRST]))
    spill(client, "host")
    on(client, FIRST, lambda: update(vars(get_worker()).pop("kept"), 5))
    assert summary(state.result(60)) == (5, 5, 1)


@pytest.mark.parametrize("kind", ["driver", "blocking stream"])
def test_a_capture_survives_the_workers_own_threads(client, kind):
    check_capture_survives(client, kind)


def test_the_simulator_would_show_a_spoilt_capture(client):
    def synchronize():
        from cuda.bindings import driver

        driver.cuCtxSynchronize()

    with pytest.raises(RuntimeError, match="CAPTURE_INVALIDATED"), capturing(client, "driver"):
        client.run(synchronize, workers=[workers(client)[FIRST]["address"]])


def test_an_actors_capture_survives_the_checks_of_the_context(client):
    state = client.submit(new_state, workers=[FIRST], pure=False)
    trainer = client.submit(Trainer, state, "array", actor=True, workers=[FIRST]).result(60)
    capture = trainer.capture()
    on(client, FIRST, abs, -1)
    assert capture.result(60) is None


@pytest.mark.sim("one")
def test_captures_survive_without_overlapping_copies():
    use_first_gpu()
    with running(**TWO_WORKERS, overlap_copies=False) as (_, client):
        client.amm.stop()
        check_capture_survives(client, "driver")


def test_a_spill_waits_for_its_values_task_and_for_no_later_kernel(client):
    def filled():
        fill(array := full("numba", 2), 7)
        return array

    def spill_beside_a_long_kernel(key):
        from cuda.bindings import driver

        stream, store = checked(driver.cuStreamCreate(1)), get_worker().data
        assert not ctypes.CDLL("libcuda.so.1").gpusimKernel(3000, ctypes.c_void_p(int(stream)))
        pieces = store.outgoing(key.decode()).copies[0]
        is_running = driver.cuStreamQuery(stream)[0].name == "CUDA_ERROR_NOT_READY"
        return is_running, set(b"".join(piece.view for piece in pieces))

    wait(made := client.submit(filled, workers=[SECOND]))
    assert on(client, SECOND, spill_beside_a_long_kernel, made.key.encode()) == (True, {7})


def test_the_next_tasks_input_is_loaded_while_this_one_runs(client):
    def tiers(futures):
        keys = [future.key for future in futures]
        return ask(client, FIRST, lambda store: [store.tier_of(key) for key in keys])

    def submit(*args, **kwargs):
        return client.submit(*args, workers=[FIRST], pure=False, **kwargs)

    arrays = []
    for byte in range(8):
        wait(arrays.append(submit(full, "numba", 4, byte)) or arrays)
    assert tiers(arrays[:3]) == ["host"] * 3
    first, second = Event(), Event()
    gates = [submit(gate.wait, 60, priority=2 - n) for n, gate in enumerate((first, second))]
    reads = [submit(total, "numba", array, priority=-n) for n, array in enumerate(arrays)]
    wait_until(lambda: 9 in client.run(lambda dask_worker: len(dask_worker.state.ready)).values())
    first.set()
    wait_until(lambda: tiers(arrays[:1]) == ["device"])
    assert not gates[1].done() and not reads[0].done()
    assert ask(client, FIRST, lambda store: store.usage()["device"]) <= 16 * MiB
    second.set()
    assert client.gather(reads) == [byte * 4 * MiB for byte in range(8)]
