from hypothesis import given, settings
from hypothesis import strategies as st

from dask_rig.gang.placement import Seat, choose, deal_partitions, seats_of


def worker(node, *indices, is_slice=False):
    gpus = [
        {"index": i, "uuid": f"GPU-{i}", "is_slice": is_slice, "is_locked": False} for i in indices
    ]
    return {"hostname": node, "launcher": node, "gpus": gpus}


def test_one_seat_per_physical_gpu():
    workers = {"a": worker("x", 0), "b": worker("x", 0), "c": worker("x", 1, 2), "d": worker("x")}
    workers.update(e=worker("y", 0, is_slice=True), f=worker("y", 1, is_slice=True))
    seats = seats_of(workers)
    assert [seat.workers for seat in seats] == [("a", "b"), ("c",), ("c",), ("e",)]
    assert [seat.node for seat in choose(seats, [], 4)] == ["x", "x", "x", "y"]
    assert choose(seats, [], 1) == seats[3:]
    assert choose(seats, ["b"], 4) is None


@settings(max_examples=300, derandomize=True, deadline=None, database=None)
@given(st.integers(1, 6), st.lists(st.lists(st.integers(0, 7), max_size=2), min_size=6))
def test_partitions_are_dealt_once_and_evenly(size, holders):
    seats = [Seat(f"node{n // 2}", "host", (str(n),)) for n in range(size)]
    nodes = {str(n): f"node{n // 2}" for n in range(8)}
    hands = deal_partitions(seats, [list(map(str, at)) for at in holders], nodes)
    assert sorted(n for hand in hands for n in hand) == list(range(len(holders)))
    assert max(map(len, hands)) - min(map(len, hands)) <= 1


def test_a_ranks_own_worker_comes_first_and_then_its_host():
    seats = [Seat("x", "x", ("a",)), Seat("y", "y", ("b",))]
    holders = [["near b"], ["b"], ["elsewhere"], ["a"]]
    assert deal_partitions(seats, holders, {"near b": "y"}) == [[2, 3], [0, 1]]
