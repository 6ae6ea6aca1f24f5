"""How many groups each pool gets for the work that there is."""

import math

import pytest
from hypothesis import given
from hypothesis import strategies as st

from dask_rig.demand import Demand
from dask_rig.options import Options
from dask_rig.scaling.division import PoolState, WorkerKind, divide
from dask_rig.scaling.pools import guessed_workers

GIB = 2**30
GPU = {"GPU": 1}
ON_GPUS = WorkerKind(2, GPU, 1, 1, 8 * GIB)
ON_CPUS = WorkerKind(4, {"CPU": 4}, 4, 0, 8 * GIB)


def pool(*workers, least=0, most=10, ready=0):
    return PoolState(workers, least, most, ready, ready)


def usual(gpu=0, cpu=0):
    """Jobs of 2 GPUs, and jobs of 16 threads."""
    return {"gpu": pool(ON_GPUS, most=4, ready=gpu), "cpu": pool(ON_CPUS, ready=cpu)}


def pipeline(model, decoding):
    return [Demand("call", model, GPU, "p"), Demand("task", decoding, {}, "p")]


def sizes(demands, pools):
    return tuple(divide(demands, pools).values())


def settled(demands):
    """Once every job that was asked for has joined, and no more are asked for."""
    now = (0, 0)
    for _ in range(10):
        now, before = sizes(demands, usual(*now)), now
    assert now == before
    return now


@pytest.mark.parametrize(
    ("demands", "expected"),
    [
        ([], (0, 0)),
        ([Demand("task", 0.001)], (0, 1)),
        ([Demand("task", 10**6)], (0, 10)),
        ([Demand("task", 10**6, limit=17)], (0, 2)),
        ([Demand("task", 3, GPU)], (2, 0)),
        ([Demand("task", 3, GPU, is_due=False)], (0, 0)),
        ([Demand("task", 5, {"CPU": 4})], (0, 2)),
        ([Demand("task", 5, {"GPU": 2})], (0, 0)),
        ([Demand("task", 5, {"LICENCE": 1})], (0, 0)),
        ([Demand("call", 20, None)], (0, 2)),
        ([Demand("rank", 3), Demand("rank", 2), Demand("task", 1, GPU)], (3, 0)),
        ([Demand("byte", 40 * GIB)], (0, 2)),
        ([Demand("byte", 10 * GIB), Demand("rank", 1)], (1, 0)),
    ],
)
def test_each_kind_of_work_gets_its_own_pool(demands, expected):
    assert sizes(demands, usual()) == expected


@pytest.mark.parametrize(
    ("model", "decoding", "expected"),
    [(1e3, 1e6, (1, 10)), (1e6, 1e3, (4, 1)), (1e5, 4e5, (4, 3)), (1e4, 4e5, (2, 10))],
)
def test_a_pipeline_grows_where_it_is_held_up(model, decoding, expected):
    assert settled(pipeline(model, decoding)) == expected


def test_gpus_are_not_piled_up_while_the_cpu_jobs_that_would_feed_them_wait():
    assert sizes(pipeline(1e4, 16e4), usual(gpu=1, cpu=0))[0] == 1
    assert sizes(pipeline(1e4, 16e4), usual(gpu=1, cpu=8))[0] == 4


@pytest.mark.parametrize(
    ("demands", "expected"),
    [
        ([Demand("task", 30)], (0, 3)),  # Nearly two jobs' worth, so a third is not let go.
        ([Demand("task", 20)], (0, 2)),
        ([Demand("rank", 4)], (2, 0)),
        ([Demand("task", 1, GPU, is_due=False)], (1, 0)),
        (pipeline(1, 1e6), (1, 10)),
    ],
)
def test_shrinking(demands, expected):
    assert sizes(demands, usual(gpu=4, cpu=3)) == expected


def test_gpu_jobs_stay_for_large_results_until_those_have_somewhere_to_go():
    assert sizes([Demand("byte", GIB / 2)], usual(gpu=4)) == (0, 1)
    assert sizes([Demand("byte", 20 * GIB)], usual(gpu=4)) == (2, 1)
    assert sizes([Demand("byte", 20 * GIB)], usual(gpu=2, cpu=1)) == (0, 1)


def test_like_pools_fill_in_order_but_jobs_that_run_come_first():
    first, second = pool(ON_GPUS, most=2), pool(ON_GPUS)
    assert sizes([Demand("rank", 7)], {"a": first, "b": second}) == (2, 2)
    assert sizes([Demand("rank", 3)], {"a": first, "b": pool(ON_GPUS, ready=1)}) == (1, 1)
    assert sizes([Demand("rank", 2)], {"a": first, "b": pool(ON_GPUS, least=1)}) == (0, 1)
    large = pool(ON_GPUS._replace(resources={"GPU": 1, "VRAM": 80}))
    demands = [Demand("task", 1, GPU), Demand("task", 1, {"VRAM": 40})]
    assert sizes(demands, {"a": first, "large": large}) == (0, 1)


def test_cpu_workers_in_gpu_jobs_are_used_but_are_no_reason_for_one():
    pools = {"gpu": pool(ON_GPUS, ON_CPUS), "cpu": pool(ON_CPUS, most=1)}
    assert sizes([Demand("rank", 1), Demand("task", 16)], pools) == (1, 0)
    assert sizes([Demand("task", 1000)], pools) == (0, 1)


def test_work_goes_to_the_only_kind_of_pool_that_there_is():
    no_cpus = {"gpu": pool(ON_GPUS), "cpu": pool(ON_CPUS, most=0)}
    assert sizes([Demand("task", 3)], no_cpus) == (2, 0)
    assert sizes([Demand("rank", 5)], {"a": pool(ON_CPUS, most=1), "b": pool(ON_CPUS)}) == (1, 1)


def test_shared_gpus_count_once_for_a_gang_that_does_not_share():
    pools = {"gpu": pool(ON_GPUS._replace(number=4, gpus=0.5)), "cpu": pool(ON_CPUS)}
    assert sizes([Demand("rank", 4)], pools) == (2, 0)
    assert sizes([Demand("sharing rank", 4)], pools) == (1, 0)


def test_one_vm_goes_ahead_to_show_what_a_pool_has():
    pools = {name: pool(*guessed_workers(Options(), name == "gpu")) for name in ("gpu", "cpu")}
    assert sizes([Demand("rank", 64), Demand("task", 1), Demand("byte", 1)], pools) == (1, 1)


@given(
    st.lists(
        st.builds(
            Demand,
            st.sampled_from(["task", "call", "rank", "sharing rank", "byte"]),
            st.floats(0, 1e12),
            st.sampled_from([None, {}, GPU, {"GPU": 0}]),
            st.sampled_from([None, "p"]),
            st.none() | st.integers(0, 100),
        ),
        max_size=5,
    ),
    *[st.integers(0, 3)] * 2,
    st.sampled_from([0, 2, math.inf]),
)
def test_limits_always_hold(demands, least, ready, room):
    limits = {"least": least, "most": least + room, "ready": ready}
    for size in sizes(demands, {"gpu": pool(ON_GPUS, **limits), "cpu": pool(ON_CPUS, **limits)}):
        assert least <= size <= least + room
